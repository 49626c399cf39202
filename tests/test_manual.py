"""The manual's commands parse, its snippets run, and its keys and links are the real ones.

tests/training/test_own_parts.py runs the example of docs/own_parts.md.
"""

import argparse
import ast
import importlib.util
import re
import shlex
import sys
import tomllib
from dataclasses import asdict
from itertools import product
from pathlib import Path

import pytest
import yaml

import recognition
from recognition.backbones import PIXEL_KEYS
from recognition.benchmark.__main__ import _parser as benchmark_parser
from recognition.cli.arguments import make_parser
from recognition.config import as_yaml, flattened, must_match
from recognition.jobs.command import _parse as parse_training
from recognition.jobs.composition import Composer, compose_config
from recognition.jobs.job import run_job as train
from tests.cli.commands import succeed
from tests.marked_faces import MarkFinder, marked_face, write_album, write_marks_model
from tests.training.runs import ROOT, TINY_NET, metrics, torchrun

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}
MANUAL = "\n".join(PAGES.values())
TRAINERS = ("train.py", "recognition.train", "scripts/slurm.sbatch")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def prose(text):
    return re.sub(r"```.*?```", "", text, flags=re.S)


def shell_commands():
    """(page, words) for each command in a code block."""
    for name, text in sorted(PAGES.items()):
        for block in blocks(text, "sh"):
            # $DETECTOR is empty unless the reader works offline.
            block = block.replace("\\\n", "").replace("$DETECTOR", "")
            for line in re.split(r"\n|&&", block):
                if words := shlex.split(line, comments=True):
                    yield name, words


def arguments_of(*programs):
    """A test case for each command that runs one of these."""
    cases = [
        pytest.param(words[at + 1 :], id=f"{page}: {' '.join(words[at + 1 : at + 4])}")
        for page, words in shell_commands()
        for at, word in enumerate(words)
        if word in programs and words[0] != "docker"
    ]
    assert cases, programs  # pytest would only skip.
    return cases


def subcommands(parser):
    """A parser, and all those below it."""
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for below in action.choices.values():
                yield from subcommands(below)


def options(group):
    return [file.stem for file in (ROOT / "configs" / group).glob("*.yaml")]


LIBRARY = PAGES["library.md"]
LOOP, MARGIN = blocks(LIBRARY, "python")


@pytest.fixture(scope="module")
def keys():
    """Those of the typed sections, and those that the backbones' and margins' files add."""
    choices = (["optimizer=muon"], ["optimizer=lamb", "schedule=step"])
    found = {key for choice in choices for key in flattened(asdict(compose_config(choice)))}
    for group in ("backbone", "margin"):
        for file in (ROOT / "configs" / group).glob("*.yaml"):
            found |= {f"{group}.{key}" for key in yaml.safe_load(file.read_text())}
    found |= {f"backbone.{key}" for key in PIXEL_KEYS}
    return found | {"backbone.type"}  # It stands in place of backbone.name.


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The current folder, with the files of settings that the manual's earlier steps leave."""
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "my_configs/margin/proportional.yaml": blocks(LIBRARY, "yaml")[0],
        "runs/grid/optimizer-sgd_seed-0/config.yaml": as_yaml(compose_config([])),
    }.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("words", arguments_of("recognition"))
def test_a_command_is_accepted(words):
    make_parser().parse_args(words)


def test_the_benchmarks_are_accepted():
    page = PAGES["measurements.md"]
    commands = re.findall(r"(?:^python -m recognition\.|`)benchmark ([^`\n]+)", page, re.M)
    for table in re.findall(r"^\| `benchmark` \|.*?\n\n", page, re.S | re.M):
        commands += re.findall(r"^\| `(.*?)`", table, re.M)[1:]
    parsed = [benchmark_parser().parse_args(shlex.split(command)) for command in commands]
    for arguments in parsed:
        if overrides := getattr(arguments, "overrides", None):
            compose_config(["data=synthetic", *overrides])
    offered = {parser.prog.split()[-1] for parser in list(subcommands(benchmark_parser()))[1:]}
    assert {arguments.command for arguments in parsed} == offered


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("words", arguments_of(*TRAINERS))
def test_a_training_command_gives_settings_that_can_train(words):
    arguments = parse_training(words)
    composer = Composer.find(arguments.config_name, arguments.config_dir, arguments.config_path)
    # Of a sweep, the first job and the last.
    for pick in (r",.*", r"(?<==).*,") if arguments.multirun else ("^$",):
        config, _ = composer.single_run([re.sub(pick, "", word) for word in arguments.overrides])
        config.check_can_train()


def test_the_wandb_sweep_sets_real_keys():
    (sweep,) = map(yaml.safe_load, blocks(PAGES["experiments.md"], "yaml"))
    values = {key: next(iter(given.values())) for key, given in sweep["parameters"].items()}
    config = compose_config([f"{key}={value}" for key, value in values.items()])
    assert config.eval.sets == [values["eval.sets"]]


def test_every_option_of_the_commands_is_documented():
    flags = {
        action.option_strings[0]
        for parser in subcommands(make_parser())
        for action in parser._actions
        if action.option_strings
    }
    assert flags - set(re.findall(r"--[a-z][\w-]*", MANUAL)) == {"-h"}


def test_every_key_in_the_prose_exists(keys):
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    code = " ".join(re.findall(r"`([^`]+)`", prose(MANUAL)))
    shown = set(re.findall(rf"(?<![\w./])(?:{sections})\.\w+\b(?![(./])", code))
    files = {"train.py", "train.rec"}
    attributes = {"head.centers", "head.shard"}  # of a PartialFC named head
    assert shown - keys == files | attributes


def test_every_key_and_option_is_documented(keys):
    page = PAGES["configuration.md"]
    for key in keys:
        section, _, name = key.partition(".")
        if section == "augmentation" and name != "type":
            assert f"`{name}`" in PAGES["data.md"], key
        elif section not in ("backbone", "margin"):  # The page leaves each network's to --cfg.
            assert f"`{key}`" in page, key
    for group in (ROOT / "configs").glob("*/"):
        for option in options(group.name):
            assert re.search(rf"`({group.name}=)?{option}`", MANUAL), f"{group.name}={option}"


def test_the_keys_marked_as_free_may_change_on_resuming(keys):
    rows = re.findall(r"^\| (`.*?) \|", PAGES["configuration.md"], re.M)
    marks = dict(re.findall(r"`([\w.]+)`( ↻)?", " ".join(rows)))
    free = {key for key, mark in marks.items() if mark}
    fixed = must_match(dict.fromkeys(keys)).keys()
    # These are compared with the data that they select.
    by_content = {
        "data.weights",
        "data.balance",
        "data.same_names",
        "data.synthetic_classes",
        "data.synthetic_images",
    }
    assert free == keys - fixed - by_content


def test_every_import_and_script_exists():
    for node in (node for code in blocks(MANUAL, "python") for node in ast.parse(code).body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            exec(ast.unparse(node), {})
    for path in re.findall(r"\b(?:scripts|tests)/[\w./]+\w", MANUAL):
        assert (ROOT / path).exists(), path
    for module in re.findall(r"-m ((?:recognition|tests)\.[\w.]+)", MANUAL):
        assert importlib.util.find_spec(module), module


def test_the_picture_of_the_rooms_shows_the_layers_that_are_enforced():
    page = PAGES["architecture.md"]
    (picture,) = blocks(page, "text")
    rooms = [re.findall(r"(\w+)(?:/|\.py)", line) for line in re.findall(r"^\w.*", picture, re.M)]
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    assert rooms == [layer.split(" | ") for layer in contracts["contracts"][0]["layers"][1:]]
    for path in re.findall(r"`((?!tests|scripts)\w+/[\w/]+\.py)`", page):
        assert (ROOT / "recognition" / path).exists(), path


def test_the_snippets_embed_and_compare_with_an_exported_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("recognition.inference.detector.YuNet", MarkFinder)
    write_marks_model(Path("runs/demo/model"))
    write_album(tmp_path, {"one.jpg": [(0, 0)], "other.jpg": [(0, 1)]})
    for person, shot in product(range(1, 31), range(2)):
        Path(f"people/{person}").mkdir(parents=True, exist_ok=True)
        marked_face(person, shot).save(f"people/{person}/{shot}.png")
    Path("data").mkdir()
    marked_face(0, 0).save("data/aligned.jpg", "PNG")
    succeed("export", "runs/demo", "--out", "face.onnx", "--calibrate", "people")

    names = {}
    for code in blocks(PAGES["export.md"] + PAGES["photographs.md"], "python"):
        exec(code, names)
    assert names["embeddings"].shape == (1, len(names["embedding"]))
    assert names["pixels"].shape == (3, 112, 112)
    assert names["same"]
    # One face: aligned for onnxruntime alone, and found in a photograph by Recognizer.
    assert names["rows"][0].numpy() @ names["embedding"] > 0.95


def test_the_snippet_scores_pairs(capsys):
    (code,) = blocks(PAGES["evaluation.md"], "python")
    exec(code, {})
    *figures, threshold = map(float, capsys.readouterr().out.split())
    assert figures == [1, 1, 1]
    assert 0.3 <= threshold < 0.6


def test_the_plain_loop_learns_alone_and_on_two_ranks(tmp_path, capsys):
    script, log = tmp_path / "loop.py", tmp_path / "log"
    late = "from tests.slow_gloo import *\nleave_a_tensor_to_gloo()\n" * (sys.platform == "linux")
    script.write_text(LOOP.replace("print(", f"{late}print("))
    with torchrun([], log, script=script) as job:
        exec(LOOP, {})
        assert job.wait(200) == 0, log.read_text()
    accuracies = re.findall(r"accuracy (\d\.\d\d)", capsys.readouterr().out + log.read_text())
    assert len(accuracies) == 3
    assert min(map(float, accuracies)) > 0.9


def test_a_new_margin_takes_one_class_and_one_file(tmp_path, monkeypatch):
    (tmp_path / "my_margin.py").write_text(MARGIN)
    (tmp_path / "margin").mkdir()
    (settings,) = blocks(LIBRARY, "yaml")
    (tmp_path / "margin" / "proportional.yaml").write_text(settings)
    monkeypatch.syspath_prepend(tmp_path)
    losses = []
    for number, margin in enumerate([["margin=proportional"], ["margin=cosface", "margin.m=0"]]):
        folder = tmp_path / f"run{number}"
        overrides = [*TINY_NET, "data=synthetic", "train.max_steps=1", f"output_dir={folder}"]
        train(compose_config([*overrides, *margin], tmp_path))
        losses.append(metrics(folder)[-1]["train/loss"])
    # An untrained model's target cosines are about 0, where this margin is m / 2.
    assert losses[0] - losses[1] == pytest.approx(64 * 0.4 / 2, rel=0.15)


def test_every_public_name_is_documented():
    assert not set(recognition.__all__) - set(re.findall(r"`(\w+)[`(]", prose(LIBRARY)))


def test_links_lead_to_pages_and_headings():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [
                    re.sub(r"[^\w -]", "", name.lower()).replace(" ", "-") for name in headings
                ], page.name
