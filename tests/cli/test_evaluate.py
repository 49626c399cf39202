import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from recognition.data import open_pair_set
from recognition.evaluation import verification_metrics
from recognition.models import open_model
from recognition.models.recommended import find_model_folder
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import naive_features, unit, write_model, write_people

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    write_model(folder / "run" / "model")
    write_model(folder / "other", seed=1)
    write_people(folder / "people", range(12), range(4), noise=1.0)
    write_people(folder / "probes", range(6, 30), [7], noise=1.0)
    return folder


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def expected_metrics(model, flip=True):
    pair_set = open_pair_set("people")
    pictures = map(pair_set.images.picture, range(len(pair_set.images)))
    embeddings = unit(naive_features(model, pictures, flip))
    return verification_metrics(embeddings[pair_set.pairs].prod(axis=1).sum(axis=1), pair_set.same)


def test_help_imports_nothing_heavy():
    started = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "recognition", "--help"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in started.stderr.splitlines()}
    assert "recognition.cli.arguments" in imported
    assert not imported & {"torch", "numpy", "PIL"}
    assert "evaluate" in started.stdout


@pytest.mark.parametrize("flip", [True, False])
def test_figures_are_printed_and_saved(tmp_path, flip):
    options = ["--json", tmp_path / "new" / "out.json", *["--no-flip"] * (not flip)]
    printed = succeed("evaluate", "run", *options, "mine=people")
    saved = json.loads((tmp_path / "new" / "out.json").read_text())["mine"]
    expected = expected_metrics("run", flip)
    assert {key: saved[key] for key in expected.summary()} == pytest.approx(expected.summary())
    assert saved["thresholds"]["tar_at_far_1e-1"] == pytest.approx(
        expected.threshold_at(0.1), abs=1e-5
    )
    assert saved["tar_at_far_1e-3"] is None
    assert saved["format_version"] == 1
    assert f"Mirror images: {'added' if flip else 'no'}" in saved["protocol"]
    words = " ".join(printed.split())
    assert f"Accuracy {100 * expected.accuracy:.2f} [" in words
    assert "TAR at FAR 1e-3 set too small" in words
    assert re.findall(r"scores ([\d.]+%)", words) == [f"{expected.accuracy:.2%}"]


def test_models_of_every_kind_share_one_table(tmp_path, fixtures):
    spec = {"name": "mobilefacenet", "blocks": [1, 1, 1, 1], "scale": 1, "embedding_dim": 16}
    write_model(tmp_path / "mobile", spec, images=4)
    succeed("export", tmp_path / "mobile", "--out", tmp_path / "model.pth")
    assert "conv_sep.layers.0.weight" in torch.load(tmp_path / "model.pth", weights_only=True)
    others = ["other", tmp_path / "model.pth", f"onnx={fixtures}/models/version_1.onnx"]
    compared = [word for model in others for word in ("--compare", model)]
    printed = succeed("evaluate", "run", "people", *compared, "--json", tmp_path / "out.json")
    models = json.loads((tmp_path / "out.json").read_text())["people"]["models"]
    assert list(models) == ["run", "other", "model.pth", "onnx"]
    gain = expected_metrics("other").auc - expected_metrics("run").auc
    assert models["other"]["differences"]["auc"]["value"] == pytest.approx(gain)
    assert "Gain over other Gain over model.pth Gain over onnx" in " ".join(printed.split())


def test_a_list_with_groups_and_its_images_elsewhere(tmp_path):
    rows = [
        f"p{n:03}/0.png,p{(n + step) % 12:03}/1.png,{1 - step},{'old' if n < 4 else 'young'}\n"
        for n in range(12)
        for step in (0, 1)
    ]
    (tmp_path / "pairs.csv").write_text("path1,path2,same,group\n" + "".join(rows))
    options = ["--images", "people", "--json", tmp_path / "out.json"]
    assert "Error rates by group" in succeed("evaluate", "run", tmp_path / "pairs.csv", *options)
    groups = json.loads((tmp_path / "out.json").read_text())["pairs"]["groups"]["tar_at_far_1e-1"]
    assert {name: group["impostor_pairs"] for name, group in groups.items()} == {
        "old": 4,
        "young": 8,
    }
    assert sum(group["false_accepts"] for group in groups.values()) == 1


def test_torchrun_prints_and_saves_what_one_process_does(tmp_path):
    arguments = ["run", "people", "--gallery", "people", "--probes", "probes", "--batch-size", "5"]
    printed = succeed("evaluate", *arguments, "--json", tmp_path / "one.json")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    script = [ROOT / "scripts" / "evaluate.py", *arguments, "--device", "cpu"]
    shared = subprocess.run(
        [*torchrun, *script, "--json", tmp_path / "two.json"],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert shared.returncode == 0, shared.stderr
    # Under PyTorch 2.9, gloo greets from every rank first, and the lines may interleave.
    assert shared.stdout.endswith(printed)
    greeting = (
        r"\[Gloo\] Rank| is connected to| peer ranks\.|Expected number of connected peer ranks is :"
    )
    assert re.fullmatch(rf"({greeting}|[\d\s])*", shared.stdout.removesuffix(printed))
    one, two = (json.loads((tmp_path / f"{n}.json").read_text()) for n in ("one", "two"))
    assert one["people"] == two["people"]
    assert one["probes"]["thresholds"] == pytest.approx(two["probes"]["thresholds"], abs=1e-6)
    assert (two["probes"]["mated_probes"], two["probes"]["non_mated_probes"]) == (6, 18)


def test_an_unreadable_image_ends_every_rank_and_writes_nothing(ranks, folder, tmp_path):
    people = shutil.copytree("people", tmp_path / "people")
    (people / "p007" / "2.png").write_bytes(b"not an image")
    arguments = [folder / "run", people, "--batch-size", 3, "--json", tmp_path / "out.json"]
    for message in ranks(2, refusal, "evaluate", *arguments):
        assert "p007/2.png cannot be read" in message
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate run", "Name a SET"),
        ("evaluate absent people", "absent does not exist"),
        ("evaluate run absent.bin", "absent.bin does not exist"),
        ("evaluate run other people", "If other is a model, write --compare"),
        ("evaluate run r50.onnx people", "write --compare"),
        ("evaluate run people people", "Two sets are named"),
        ("evaluate run people --compare run", "Two models are named"),
        ("evaluate run --gallery people", "both --gallery and --probes"),
        ("evaluate run people --jsn out.json", "unrecognized arguments: --jsn"),
        ("evaluate run people --batch-size 0", "whole number from 1"),
        ("evaluate run people --batch-size 99999999999999999999", "whole number from 1"),
        ("evaluate run people --json people", "is a folder"),
        ("evaluate run people --json a --report a", "another argument"),
        ("evaluate run people --json run/model/model.json", "belongs to a run or a model"),
        ("evaluate run people --report people/p000/0.png/a.html", "Cannot write"),
        ("export run --out model", "must end in .onnx"),
        ("export run --out model.onnx --format arcface-torch", "End its name in .pt"),
        ("export run --out model.onnx extra", "unrecognized arguments: extra"),
    ],
)
def test_bad_arguments_get_a_message(arguments, message):
    assert message in refusal(*arguments.split())


def test_an_unfinished_run_is_said_to_be_one(tmp_path, capsys):
    checkpoint = tmp_path / "paused" / "checkpoints" / "step-00000005"
    shutil.copytree(find_model_folder("run"), checkpoint)
    (checkpoint / "manifest.json").write_text('{"step": 5}')
    open_model(checkpoint)
    assert not capsys.readouterr().err
    open_model(tmp_path / "paused")
    assert capsys.readouterr().err == f"Using {checkpoint}, as the run has not finished.\n"
