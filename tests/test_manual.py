"""The manual's commands parse, its snippets run, and its keys and links are the real ones.

tests/training/test_own_parts.py runs `my_parts.py` of docs/own_parts.md, and
tests/test_manual_programs.py checks the commands that start other programs.
"""

import argparse
import ast
import importlib.util
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import nullcontext
from dataclasses import asdict
from itertools import product
from pathlib import Path

import pytest
import yaml
from torch.distributed.run import get_args_parser as torchrun_parser

import recognition
from recognition.backbones import PIXEL_KEYS
from recognition.benchmark.__main__ import _parser as benchmark_parser
from recognition.cli.arguments import make_parser
from recognition.cli.main import _parse as parse_command
from recognition.config import as_yaml, flattened
from recognition.jobs.command import _parse as parse_training
from recognition.jobs.command import main as train_command
from recognition.jobs.composition import Composer, compose_config
from recognition.jobs.job import run_job as train
from scripts.write_reference import brought_up_to_date
from tests.cli.commands import succeed
from tests.drawn_faces import write_people
from tests.manual import (
    FILES,
    MANUAL,
    PAGES,
    TRAINERS,
    arguments_after,
    arguments_of,
    blocks,
    commands_in,
    prose,
    section,
)
from tests.marked_faces import MarkFinder, marked_face, write_album, write_marks_model
from tests.training.runs import ROOT, TINY_NET, metrics, torchrun

QUICK = [*TINY_NET, "train.max_steps=10", "train.batch_size=16"]


def files_in(text):
    """The code blocks that the reader is told to save, by the files' names."""
    return dict(re.findall(r"`([\w/]+\.(?:py|yaml))`:\s+```\w+\n(.*?)```", text, re.S))


def follow(text, *overrides):
    """Save its files and run its commands, in this process. Each run gets the overrides too."""
    for name, content in files_in(text).items():
        Path(name).write_text(content)
    importlib.invalidate_caches()
    for words in commands_in(text):
        if (arguments := arguments_after(TRAINERS, words)) is not None:
            assert train_command([*arguments, *overrides]) == 0, words
        elif (arguments := arguments_after(["recognition"], words)) is not None:
            succeed(*arguments)


def subcommands(parser):
    """A parser, and all those below it."""
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for below in action.choices.values():
                yield from subcommands(below)


LIBRARY = PAGES["library.md"]
FIT, EVALUATE, LOOP, MARGIN = blocks(LIBRARY, "python")


@pytest.fixture(scope="module")
def keys():
    """Those of the typed sections, and those that the backbones' and margins' files add."""
    choices = (["optimizer=muon"], ["optimizer=lamb", "schedule=step"])
    found = {key for choice in choices for key in flattened(asdict(compose_config(choice)))}
    for group in ("backbone", "margin"):
        for file in (ROOT / "configs" / group).glob("*.yaml"):
            found |= {f"{group}.{key}" for key in yaml.safe_load(file.read_text())}
    found |= {f"backbone.{key}" for key in PIXEL_KEYS}
    # These are empty sections, or absent, until they are set.
    found |= {"backbone.type", "optimizer.lr_factors", "optimizer.arguments", "optimizer.KEY"}
    return found | {"data.sampler", "head.sampler"}


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """The current folder, with the files of settings that the manual's earlier steps leave."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    stored = as_yaml(compose_config([]))
    for name, text in {
        **files_in(MANUAL),
        "runs/grid/optimizer-sgd_seed-0/config.yaml": stored,
        "runs/first/config.yaml": stored,
    }.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_the_generated_reference_is_current():
    stale = [name for name, text in PAGES.items() if brought_up_to_date(text) != text]
    assert not stale, "Run: python scripts/write_reference.py"
    assert "| `head.sample_rate` | `1.0` | fixed | The share" in PAGES["configuration.md"]
    assert "| `--contact-sheet FILE` |" in PAGES["commands.md"]


def test_the_shell_blocks_are_valid_shell():
    subprocess.run(["bash", "-n"], input="\n".join(blocks(MANUAL, "sh")), text=True, check=True)


def test_the_extras_exist_and_the_readme_lists_them():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = set(project["optional-dependencies"])
    installed = ",".join(re.findall(r'pip install -e "\.\[(.*?)\]"', MANUAL)).split(",")
    assert {*installed, *re.findall(r"`(\w+)` extra", MANUAL)} <= extras
    assert extras - set(re.findall(r"`(\w+)`", PAGES["README.md"])) == {"test", "lint"}


@pytest.mark.parametrize("words", arguments_of("torchrun"))
def test_torchrun_accepts_its_options(words):
    parsed = torchrun_parser().parse_args(words)
    assert parsed.module or (ROOT / parsed.training_script).is_file()


@pytest.mark.parametrize("words", arguments_of("scripts/evaluate.py"))
def test_the_script_that_evaluates_accepts_its_arguments(words):
    make_parser().parse_args(["evaluate", *words])


@pytest.mark.parametrize("words", arguments_of("recognition"))
def test_a_command_is_accepted(words):
    with pytest.raises(SystemExit, match="0") if "--help" in words else nullcontext():
        parse_command(words)


def test_the_benchmarks_are_accepted():
    pattern = r"(?:python -m recognition\.|`)benchmark ([^`\n]+)"
    commands = re.findall(pattern, MANUAL.replace("\\\n", ""))
    for table in re.findall(r"^\| `benchmark` \|.*?\n\n", MANUAL, re.S | re.M):
        commands += re.findall(r"^\| `(.*?)`", table, re.M)[1:]
    # Prose may name a benchmark without its arguments.
    named = {command for command in commands if " " not in command}
    commands = [command for command in commands if command not in named]
    parsed = [benchmark_parser().parse_args(shlex.split(line, comments=True)) for line in commands]
    for arguments in parsed:
        if overrides := getattr(arguments, "overrides", None):
            compose_config(["data=synthetic", *overrides])
    offered = {parser.prog.split()[-1] for parser in list(subcommands(benchmark_parser()))[1:]}
    assert named | {arguments.command for arguments in parsed} == offered


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("words", arguments_of(*TRAINERS))
def test_a_training_command_gives_settings_that_can_train(words):
    arguments = parse_training(words)
    composer = Composer.find(arguments.config_name, arguments.config_dir, arguments.config_path)
    # Of a sweep, the first job and the last.
    for pick in (r",.*", r"(?<==).*,") if arguments.multirun else ("^$",):
        picked = [word if "[" in word else re.sub(pick, "", word) for word in arguments.overrides]
        config, _ = composer.single_run(picked)
        config.check_can_train()


def test_the_wandb_sweep_sets_real_keys():
    (sweep,) = map(yaml.safe_load, blocks(section("experiments.md", "Weights and Biases"), "yaml"))
    values = {key: next(iter(given.values())) for key, given in sweep["parameters"].items()}
    config = compose_config([f"{key}={value}" for key, value in values.items()])
    assert config.eval.sets == [values["eval.sets"]]


def test_every_option_in_the_prose_exists():
    parsers = [*subcommands(make_parser()), *subcommands(benchmark_parser()), torchrun_parser()]
    flags = {flag for parser in parsers for flag in parser._option_string_actions}
    flags |= set(re.findall(r"--[a-z][\w-]*", PAGES["commands.md"]))
    of_docker = {"--shm-size", "--user", "--device", "--ulimit"}
    of_launchers = {"--saved-status", "--signals-to-handle", "--signal"}
    for script in ROOT.glob("scripts/**/*.py"):
        flags |= set(re.findall(r'add(?:_argument)?\(\s*"(--[\w-]+)"', script.read_text()))
    of_others = {"--allow-delete", *of_launchers, *of_docker}
    code = " ".join(re.findall(r"`([^`]+)`", prose(MANUAL)))
    assert set(re.findall(r"--[a-z][\w-]*", code)) - flags <= of_others


def test_every_key_in_the_prose_exists(keys):
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    code = " ".join(re.findall(r"`([^`]+)`", prose(MANUAL)))
    shown = set(re.findall(rf"(?<![\w./])(?:{sections})\.\w+\b(?![(./])", code))
    files = {"train.py", "train.rec"}
    attributes = {"head.centers", "head.shard"}  # of a PartialFC named head
    assert shown - keys - files - attributes == set()


def test_every_import_and_script_exists():
    for node in (node for code in blocks(MANUAL, "python") for node in ast.parse(code).body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            exec(ast.unparse(node), {})
    for path in re.findall(r"\b(?:scripts|tests)/[\w./]+\w", MANUAL):
        assert (ROOT / path).exists(), path
    for module in re.findall(r"-m ((?:recognition|scripts|tests)\.[\w.]+)", MANUAL):
        assert importlib.util.find_spec(module), module


def test_the_picture_of_the_packages_shows_the_layers_that_are_enforced():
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
    write_album(
        tmp_path, {"one.jpg": [(0, 0)], "other.jpg": [(0, 1)], "party.jpg": [(1, 0), (2, 0)]}
    )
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
    assert names["answer"].nearest == "2"
    # One face: aligned for onnxruntime alone, and found in a photograph by Recognizer.
    assert names["rows"][0].numpy() @ names["embedding"] > 0.95


def test_each_snippet_is_on_a_page_whose_snippets_are_run():
    counts = {name: len(blocks(text, "python")) for name, text in PAGES.items()}
    assert {name: count for name, count in counts.items() if count} == {
        "evaluation.md": 1,
        "export.md": 2,
        "guide.md": 1,
        "library.md": 4,
        "own_parts.md": 3,
        "photographs.md": 1,
    }


@pytest.mark.usefixtures("readers_folder")
def test_the_guide_leads_from_folders_to_a_table(capsys):
    Path("runs/first/config.yaml").unlink()  # The guide itself makes that run.
    write_people(Path("data/faces"), range(40), range(4))
    follow(section("guide.md", "2. Your own data").partition("Next, check")[2], *QUICK)
    follow(section("guide.md", "3. Change a part").partition("To compare settings")[0], *QUICK)
    assert metrics(Path("runs/watched"))[-1]["mine/largest_norm"] > 0
    succeed("data", "pairs", "sets/validation", "data/lfw.bin")
    follow(section("guide.md", "5. The paper's table").partition("To use the model")[0])
    assert re.findall("ours|baseline", Path("results.tex").read_text()) == ["ours", "baseline"]

    names = {}
    exec(FIT.replace('"train.max_steps=10"', f"*{QUICK}") + EVALUATE, names)
    assert "Trained for 10 steps." in capsys.readouterr().out
    assert 0.5 < names["figures"]["test"].accuracy <= 1


@pytest.mark.usefixtures("readers_folder")
def test_the_callback_stops_a_run_that_does_not_improve():
    still = ["optimizer.lr=0", "train.frozen=[batchnorm]"]
    follow(section("own_parts.md", "Callbacks"), *QUICK, *still, "eval.every_steps=1")
    assert [line["mine/stale"] for line in metrics(Path("runs/stale"))] == [0, 1, 2]
    assert Path("runs/stale/best").exists()


@pytest.mark.usefixtures("readers_folder")
def test_the_samplers_and_the_optimizer_train(faces):
    quick = [*TINY_NET, f"data.root={faces}", "train.max_steps=2"]
    follow(section("own_parts.md", "Samplers"), *quick)
    optimizer, by_layer = section("own_parts.md", "Optimizer").split("###")
    follow(optimizer, *quick)
    follow(by_layer, *quick, "backbone.blocks=[1,1,1,1]", "train.batch_size=4")
    assert len(list(Path("runs").glob("*/model"))) == 4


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


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose(page.read_text()), re.M)
    return [re.sub(r"[^\w -]", "", name.lower()).replace(" ", "-") for name in headings]


def test_links_lead_to_pages_and_headings():
    broken = []
    for page in [*FILES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken, "\n".join(broken)


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(re.findall(r"docs/(\w+\.md)", PAGES["README.md"])) == {"README.md"}
