"""A run that a release stopped goes on by the same command, whatever keys are added."""

import shutil
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from recognition import config, load_model
from recognition.jobs import schemas
from recognition.runs.migration import KEYS_ADDED_LATER, UNTIL_A_RUN_IS_FOUND, as_first_read
from recognition.train import main
from recognition.training.batches import build_dataset
from tests.data.makers import write_files
from tests.drawn_faces import draw, write_bitmaps
from tests.training.runs import TINY_NET, checkpoint_steps, metrics, refusal

# That release ran this with train.stop_after_steps=3, and then to the end for final.safetensors.
COMMAND = [
    *TINY_NET,
    *("backbone.width=2", "backbone.image_size=16", "backbone.embedding_dim=4", "data.root=faces"),
    *("optimizer.lr=0.002", "train.batch_size=8", "train.max_steps=6", "log.every_steps=2"),
]


@pytest.fixture
def stopped(fixtures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_bitmaps(tmp_path / "faces")
    (folder,) = shutil.copytree(fixtures / "run_0d1e592" / "stopped", tmp_path / "runs").iterdir()
    return folder


@dataclass(frozen=True)
class LaterHead(config.HeadConfig):
    later: float | None = 1.0


@dataclass(frozen=True)
class LaterConfig(config.Config):
    head: LaterHead = field(default_factory=LaterHead)


@pytest.fixture
def later_key(monkeypatch):
    monkeypatch.setattr(schemas, "Config", LaterConfig)
    monkeypatch.setitem(schemas.BASES, (None, "schema"), schemas.defaults_of(LaterConfig))
    monkeypatch.setitem(KEYS_ADDED_LATER, "head.later", 1.0)


@pytest.mark.usefixtures("later_key")
def test_it_resumes_in_its_default_folder_and_ends_as_it_would_have(stopped, fixtures, capsys):
    assert main(COMMAND) == 0
    assert "Resuming from step 3." in capsys.readouterr().out
    assert list(stopped.parent.iterdir()) == [stopped]
    assert "later: 1.0" in (stopped / "config.yaml").read_text()
    assert checkpoint_steps(stopped) == [3, 6]
    assert [line["step"] for line in metrics(stopped)] == [2, 4, 6]
    expected = load_file(fixtures / "run_0d1e592" / "final.safetensors")
    # Another CPU rounds otherwise.
    torch.testing.assert_close(
        dict(load_model(stopped).state_dict()), expected, rtol=1e-3, atol=1e-5
    )


@pytest.mark.usefixtures("later_key")
@pytest.mark.parametrize("value", ["2.0", "null"])
def test_another_value_of_a_later_key_is_another_run(stopped, value):
    message = refusal([*COMMAND, f"head.later={value}", f"output_dir={stopped}"])
    assert f"head.later: 1.0 in the checkpoint, {value} now" in message
    assert main([*COMMAND, f"head.later={value}"]) == 0
    assert len(list(stopped.parent.iterdir())) == 2
    assert checkpoint_steps(stopped) == [3]


def test_it_goes_on_without_the_tiff_files_that_it_passed_over(stopped, capsys):
    draw(0, 5, size=16).save("faces/p0/scan.tif")
    assert main(COMMAND) == 0
    assert "Resuming from step 3." in capsys.readouterr().out
    assert main([*COMMAND, "seed=1"]) == 0
    assert "on 11 images" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "extra", "tolerance"),
    [
        ("adapter", "init_from=start adapter=lora adapter.rank=1", 1e-5),
        ("teacher", None, 1e-5),  # Its recipe has changed.
        ("jitter", "augmentation=jitter", 0.05),  # Its pixels were rounded after each operation.
    ],
)
def test_the_runs_of_3ec713f_end_as_they_would_have(
    stopped, fixtures, capsys, kind, extra, tolerance
):
    shutil.copytree(stopped / "checkpoints" / "step-00000003", "start")
    shutil.rmtree("runs")
    stored = fixtures / "run_3ec713f" / kind
    (folder,) = shutil.copytree(stored / "stopped", stopped.parent).iterdir()
    own_settings = f"--config-name={folder}/config.yaml"
    assert main([own_settings, "--cfg"]) == 0
    assert (
        main([*COMMAND, *extra.split()] if extra else [own_settings, "train.stop_after_steps=null"])
        == 0
    )
    assert "Resuming from step 3." in capsys.readouterr().out
    found, expected = dict(load_model(folder).state_dict()), load_file(stored / "final.safetensors")
    torch.testing.assert_close(found, expected, rtol=max(1e-3, tolerance), atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("averaged", "margin=sphereface train.average=0.9"),
        ("continued", "continue_from=start optimizer.lr=0.001"),
        ("onnx", "init_from=net.onnx margin=magface"),
    ],
)
def test_the_runs_of_ee93380_end_with_the_gradient_that_they_began_with(
    fixtures, tmp_path, monkeypatch, kind, extra
):
    monkeypatch.chdir(tmp_path)
    write_bitmaps(tmp_path / "faces")
    stored = fixtures / "run_ee93380" / kind
    (folder,) = shutil.copytree(stored / "stopped", tmp_path / "runs").iterdir()
    command = [key for key in COMMAND if kind != "onnx" or not key.startswith("backbone")]
    assert main([*command, *extra.split(), "train.stop_after_steps=5"]) == 0
    assert main([*command, *extra.split()]) == 0
    assert list(folder.parent.iterdir()) == [folder]
    found, expected = (
        load_file(folder / "model/model.safetensors"),
        load_file(stored / "final.safetensors"),
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("straight_through", [False, True])
def test_the_small_recipe_resumes_with_the_scale_that_it_began_with(
    faces, tmp_path, monkeypatch, capsys, straight_through
):
    monkeypatch.chdir(tmp_path)
    command = [*TINY_NET, "experiment=small", "backbone=small", f"data.root={faces}"]
    command += ["train.max_steps=3", "train.batch_size=8"]
    command += ["margin.straight_through=true"] if straight_through else []
    as_it_was = ["head.scale=32", f"margin.straight_through={straight_through}"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("recognition.training.run.EARLIER_DEFAULTS", "absent")
        assert main([*command, *as_it_was, "train.stop_after_steps=1"]) == 0
    assert main([*command, "train.stop_after_steps=2"]) == main(command) == 0
    assert "Resuming from step 2." in capsys.readouterr().out
    assert main([*command, "seed=1"]) == 0
    written = [path.read_text() for path in Path("runs").glob("*/config.yaml")]
    assert sorted("scale: 20.0" in text for text in written) == [False, True]


def test_a_new_run_with_the_exact_gradient_is_not_the_default_one(stopped):
    shutil.rmtree(stopped)
    assert main([*COMMAND, "margin.straight_through=false"]) == main(COMMAND) == 0
    written = [(folder / "config.yaml").read_text() for folder in stopped.parent.iterdir()]
    assert sorted("straight_through: true" in text for text in written) == [False, True]


def test_it_goes_on_by_its_folders_though_a_table_now_makes_them_unclear(stopped, capsys):
    rows = [f"{path.parent.name}/{path.name} {path.stem}\n" for path in Path("faces").glob("*/*")]
    Path("faces/labels.txt").write_text("".join(rows))
    assert main(COMMAND) == 0
    assert "Resuming from step 3." in capsys.readouterr().out
    assert "--labels-from labels.txt" in refusal([*COMMAND, "seed=1"])
    assert main([*COMMAND, "seed=1", "data.labels_from=1"]) == 0
    assert "The labels come from its folders." in capsys.readouterr().out


# The fingerprints are those that ee93380 gave. Each file holds its own path.
EARLIER_SETS = [
    (["a/1.jpg", "a/2.TIF", "b/1.heic", "b/2.HIF"], True, "564ee021ad60c554c53e05b57f9d8ddb"),
    (["10/1.jpg", "9/1.jpg", "docs/notes.md"], True, "54fae024ecf32655bf94d77da4799edd"),
    (
        ["a/x/1.jpg", "a/y/1.jpg", "b/v/1.jpg", "b/w/1.jpg"],
        True,
        "2cc2cd1217e2ad40a4d5a09efeae319a",
    ),
    (["a/1.jpg", "b/1.jpg", "b/2.hif"], False, "520638f2a6c5d9e96a7935fc18892afb"),
]


@pytest.mark.parametrize(("paths", "labelled", "fingerprint"), EARLIER_SETS)
def test_a_stored_run_gets_the_set_that_it_began_with(tmp_path, paths, labelled, fingerprint):
    data = config.DataConfig(root=str(write_files(tmp_path, {path: path for path in paths})))
    reopen = partial(build_dataset, data, 16, labelled)
    found = as_first_read(
        reopen(UNTIL_A_RUN_IS_FOUND), reopen, lambda dataset: dataset.fingerprint == fingerprint
    )
    assert found.fingerprint == fingerprint


def test_a_stored_mix_keeps_apart_the_spellings_that_are_now_joined(tmp_path):
    write_files(
        tmp_path, dict.fromkeys(["a/Ann/1.jpg", "a/cy/1.jpg", "b/ann/1.jpg", "b/cy/1.jpg"], "")
    )
    data = config.DataConfig(root=[str(tmp_path / name) for name in "ab"], same_names="join")
    reopen = partial(build_dataset, data, 16, True)
    assert (today := reopen(UNTIL_A_RUN_IS_FOUND)).num_classes == 2
    assert as_first_read(today, reopen, lambda dataset: dataset.num_classes == 3).num_classes == 3
