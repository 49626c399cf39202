"""The example in docs/own_parts.md, and what users' classes may get wrong."""

import json
import re
import shlex
import shutil
import sys
from dataclasses import asdict

import pytest
import torch

from recognition import InputError, Recognizer, load_model
from recognition.config import must_match
from recognition.jobs.composition import compose_config
from recognition.jobs.job import run_job
from recognition.train import main
from recognition.training.batches import build_batches, build_dataset
from tests.cli.commands import refusal, succeed
from tests.training.runs import (
    ROOT,
    TINY_NET,
    assert_identical,
    checkpoint,
    metrics,
    saved_tensors,
)

MANUAL = (ROOT / "docs" / "own_parts.md").read_text()
((EXAMPLE, SHELL),) = re.findall(
    r"`my_parts.py`:\s+```python\n(.*?)```\s+```sh\n(.*?)```", MANUAL, re.S
)
_, TRAIN, EVALUATE, EXPORT = map(shlex.split, SHELL.replace("\\\n", "").splitlines())
ODD = """
import random
import torch
from torch import nn

class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, 4, 8, 8), nn.Linear(64, 16)
        self.register_buffer("gain", torch.full((16,), 2.0), persistent=False)

    def forward(self, images):
        return self.gain * self.linear(self.convolution(images).view(len(images), -1))

class Unseeded:
    def __call__(self, picture, generator):
        return picture.rotate(90 * random.random())

class Grey:
    def __call__(self, picture, generator):
        return picture.convert("L")

class Blurring:
    def __init__(self, blur=1):
        pass

class WithoutLabels:
    def __call__(self, images, embeddings, labels):
        return embeddings.sum() * 0 + (labels is None)

class Unreduced:
    def __call__(self, images, embeddings, labels):
        return embeddings.norm(dim=1)
"""
QUICK = ["backbone.image_size=32", "backbone.embedding_dim=16", "train.device=cpu"]
QUICK += ["wandb.mode=disabled", "train.batch_size=16", "train.max_steps=12", "log.every_steps=2"]


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    (folder / "my_parts.py").write_text(EXAMPLE)
    (folder / "odd_parts.py").write_text(ODD)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


def example(faces, folder, *more):
    return [*TRAIN[2:-1], *QUICK, f"data.root={faces}", f"output_dir={folder}", *more]


def plain(faces, folder, *more):
    return [*QUICK, f"data.root={faces}", f"output_dir={folder}", "train.max_steps=2", *more]


def run(overrides, code=None):
    if code and str(code) not in sys.path:  # On a rank of the pool.
        sys.path.append(str(code))
    assert run_job(compose_config(overrides, code)) == 0


@pytest.fixture(scope="module")
def own(code, faces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own") / "runs" / "own"
    assert main(example(faces, folder)) == 0
    return folder


def final(folder):
    return saved_tensors(checkpoint(folder, 12))


def test_the_example_learns_with_its_own_term(own):
    first, *_, last = metrics(own)
    assert last["train/loss"] < first["train/loss"]
    parts = last["train/loss_head"] + 0.01 * last["train/loss_own"]
    assert last["train/loss_own"] > 1
    assert last["train/loss"] == pytest.approx(parts)
    assert final(own)["network.features.0.weight"].shape == (8, 3, 3, 3)


def test_it_resumes_exactly_and_its_config_runs_again(own, faces, tmp_path):
    run(example(faces, tmp_path, "train.stop_after_steps=5", "data.workers=1"))
    with pytest.raises(InputError, match=r"augmentation\.share"):
        run(example(faces, tmp_path, "augmentation.share=0.9"))
    assert main([f"--config-name={own}/config.yaml", f"output_dir={tmp_path}"]) == 0
    assert_identical(final(tmp_path), final(own))


def test_two_ranks_resume_exactly(code, faces, tmp_path, ranks):
    for name, more in (("a", []), ("b", ["train.stop_after_steps=5"]), ("b", [])):
        ranks(2, run, example(faces, tmp_path / name, *more), code)
    assert_identical(final(tmp_path / "a"), final(tmp_path / "b"))


def test_files_give_the_settings_of_the_command_line(code, faces, tmp_path):
    files = {
        "backbone": "type: my_parts.Net\nwidth: 8\nembedding_dim: 128",
        "augmentation": "type: my_parts.Mask\nshare: 0.1",
        "loss": "type: my_parts.Ring\nweight: 0.01",
    }
    for group, text in files.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(text)
    from_files = compose_config([f"{group}=mine" for group in files], tmp_path)
    assert must_match(asdict(from_files)) == must_match(asdict(compose_config(TRAIN[2:])))


def test_the_augmentation_changes_its_share_of_the_samples(code, faces):
    def images(*more):
        config = compose_config([*QUICK, f"data.root={faces}", "train.batch_size=400", *more])
        batches = build_batches(config, build_dataset(config.data, 32), torch.device("cpu"))
        return next(batches.starting_at(3)).on(torch.device("cpu")).images

    changed = images() != images("augmentation.type=my_parts.Mask")
    assert not changed[:, :, :19].any()
    assert changed.flatten(1).any(1).float().mean() == pytest.approx(0.2, abs=0.05)


def test_a_stored_model_imports_nothing_unless_its_class_is_allowed(own, faces, tmp_path, code):
    (code / "planted.py").write_text("raise SystemExit('It was imported.')")
    model = shutil.copytree(own / "model", tmp_path / "model")
    description = json.loads((model / "model.json").read_text())
    description["backbone"]["type"] = "planted.Net"
    (model / "model.json").write_text(json.dumps(description))
    refused = r"--allow-code planted\.Net"
    for allowed in ([], ["my_parts.Net"], ["planted"], "planted.Network"):
        with pytest.raises(InputError, match=refused):
            load_model(model, allow_code=allowed)
    for key in ("init_from", "teacher.model"):
        with pytest.raises(InputError, match=refused):
            run(plain(faces, tmp_path / key, f"{key}={model}", "allow_code=my_parts.Net"))
    assert load_model(own, allow_code=["my_parts.Net"]).embedding_dim == 16
    with pytest.raises(InputError, match="--allow-code"):
        load_model(own)


def test_the_examples_commands_evaluate_and_export_it(own, faces, monkeypatch):
    monkeypatch.chdir(own.parents[1])
    evaluate = [faces if word == "demo:test" else word for word in EVALUATE[1:]]
    for command in (evaluate, EXPORT[1:]):
        assert "--allow-code my_parts.Net" in refusal(*command[:-2])
        succeed(*command)
    photos = sorted(faces.glob("*/*"))[:3]
    monkeypatch.setitem(sys.modules, "my_parts", None)
    found = Recognizer("own.onnx").embed(photos)
    monkeypatch.undo()
    expected = Recognizer(own, allow_code=["my_parts.Net"]).embed(photos)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "command",
    [
        "embed {model} {faces} --out out.npz",
        "import {model} out",
        "compare {model} {photo} {photo} --aligned --threshold 0.5",
        "identify {model} {photo} --gallery {faces} --aligned --threshold 0.5",
        "data cluster {model} {faces} --out out.csv --threshold 0.9",
        "data audit {model} {faces} --out out",
        "data align {faces} out --aligned --model {model}",
    ],
)
def test_every_command_asks_for_the_permission(own, faces, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    words = command.format(model=own, faces=faces, photo=next(faces.glob("*/*"))).split()
    assert "--allow-code my_parts.Net" in refusal(*words)
    succeed(*words, "--allow-code", "my_parts.Net")


def test_it_is_fine_tuned_and_its_checkpoint_needs_the_permission_too(own, faces, tmp_path):
    overrides = plain(faces, tmp_path / "run", f"init_from={own}", f"teacher.model={own}")
    assert main([*overrides, "train.stop_after_steps=1", "--allow-code", "my_parts.Net"]) == 0
    run([*overrides, "allow_code=my_parts.Net"])
    assert metrics(tmp_path / "run")[-1]["step"] == 2
    with pytest.raises(InputError, match="checkpoint is built by the class"):
        run(plain(faces, tmp_path / "run", f"init_from={own}"))
    run(plain(faces, tmp_path / "named", f"init_from={own}", "backbone.type=my_parts.Net"))


@pytest.mark.parametrize(("weight", "has_none"), [(0, 1), (1, 0)])
def test_a_term_gets_no_labels_where_none_were_read(
    code, faces, trained, tmp_path, weight, has_none
):
    parts = ["loss.type=odd_parts.WithoutLabels", f"teacher.model={trained}"]
    run(plain(faces, tmp_path, *TINY_NET, *parts, f"head.weight={weight}"))
    assert metrics(tmp_path)[-1]["train/loss_own"] == has_none


def test_a_backbone_may_view_its_features_and_have_unsaved_buffers(code, faces, tmp_path):
    run(plain(faces, tmp_path / "run", "backbone.type=odd_parts.Viewing"))
    assert (load_model(tmp_path / "run", allow_code=["odd_parts.Viewing"]).network.gain == 2).all()
    teacher = [f"teacher.model={tmp_path}/run", "allow_code=odd_parts.Viewing"]
    run(plain(faces, tmp_path / "student", *TINY_NET, *teacher))


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("backbone.type=Net", "Give module.Class"),
        ("backbone.type=nowhere.Net", "PYTHONPATH"),
        ("backbone.type=my_parts.Mask", "subclass of torch.nn.Module"),
        ("backbone.type=my_parts.Net backbone.depth=3", "backbone.depth is not a setting"),
        ("backbone.type=my_parts.Net backbone.width={a:1}", "a list of these"),
        ("backbone.type=odd_parts.Viewing backbone.embedding_dim=8", "embedding_dim=16"),
        ("backbone.type=odd_parts.Viewing backbone.image_size=64", "backbone.image_size"),
        ("augmentation.type=odd_parts.Unseeded", "two results"),
        ("augmentation.type=odd_parts.Grey", "in RGB"),
        ("augmentation.type=odd_parts.Blurring", "another name"),
        ("augmentation.type=my_parts.Mask augmentation.shar=1", "which takes: share"),
        ("augmentation.blurr=1", "Did you mean augmentation.blur?"),
        ("augmentation.blur=much", "augmentation.blur is 'much'"),
        ("+loss.radius=1", "set loss.type"),
        ("loss.type=odd_parts.Unreduced", ".mean()"),
        ("loss.type=my_parts.Ring loss.weight=-1", "loss.weight"),
    ],
)
def test_mistakes_are_named(code, faces, tmp_path, overrides, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        run(plain(faces, tmp_path, *overrides.split()))
