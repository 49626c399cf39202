"""`recognition plan`, against what the trainer then does."""

import json
from unittest import mock

import pytest

from recognition.cli.main import main
from recognition.jobs.command import main as train
from recognition.tasks.planning import smallest_changes
from recognition.training import memory
from tests.training.runs import checkpoint, checkpoint_steps, run, settings

LARGE_SET = ["--images", "40000000", "--identities", "2000000"]
SHALLOW = ["backbone=shallow", "backbone.embedding_dim=512", "train.batch_size=4096"]


@pytest.fixture
def plan(tmp_path):
    def planned(*words):
        assert main(["plan", *map(str, words), "--json", str(tmp_path / "plan.json")]) == 0
        return json.loads((tmp_path / "plan.json").read_text())

    return planned


@pytest.mark.parametrize(
    "more",
    [
        ["train.average=0.9", "head.sub_centers=3", "train.accumulate=2"],
        ["optimizer=adamw", "pace=fast", "head.state_dtype=bf16", "train.epochs=2"],
        ["optimizer=lamb", "train.frozen=[projection]", "backbone.activation_checkpointing=true"],
    ],
    ids=str,
)
def test_it_gives_the_trainers_steps_memory_and_checkpoint(plan, faces, tmp_path, more):
    sizes = ["backbone.width=16", "backbone.embedding_dim=256"]
    length = ["train.max_steps=null", "train.epochs=0.4"]
    overrides = settings(faces, tmp_path / "run", *sizes, *length, *more)
    planned, estimates, make_fit = plan(*overrides), [], memory.make_fit
    assert not (tmp_path / "run").exists()

    def noting(*arguments):
        estimates.append(make_fit(*arguments))
        return estimates[-1]

    with mock.patch.object(memory, "make_fit", noting):
        run(overrides)
    assert checkpoint_steps(tmp_path / "run") == [planned["steps"]]
    del planned["memory_items"]["Python and PyTorch"]
    assert planned["memory_items"] == pytest.approx(estimates[0], rel=0.01)
    files = checkpoint(tmp_path / "run", planned["steps"]).iterdir()
    stored = sum(file.stat().st_size for file in files)
    assert planned["checkpoint_bytes"] == pytest.approx(stored, rel=0.02)


def test_a_cluster_is_planned_without_its_data_or_its_gpus(plan, capsys):
    few = plan("data=own", *LARGE_SET, *SHALLOW, "--ranks", 8, "--gpu-memory", 80)
    assert "add --speed" in capsys.readouterr().out
    assert (few["device"], few["fits"], few["seconds"]) == ("cuda", True, None)
    assert few["memory_items"]["centres"] == 250_000 * 512 * 4
    assert few["memory_bytes"] == sum(few["memory_items"].values())
    many = plan(*LARGE_SET, *SHALLOW, "--ranks", 64, "--gpu-memory", 80, "--speed", 4096)
    assert "At the speed that you gave, it takes 2.3 days" in capsys.readouterr().out
    assert many["seconds"] == many["steps"] == 195_313
    assert many["checkpoint_bytes"] == few["checkpoint_bytes"]
    assert many["operations"]["head"] == many["steps"] * 4096 * 6 * 2_000_000 * 512
    for item in ("centres", "activations"):
        assert 8 * many["memory_items"][item] == few["memory_items"][item]


def test_the_change_that_it_names_fits_and_a_smaller_one_does_not(plan, capsys):
    words = [*SHALLOW, *LARGE_SET, "--gpu-memory", 4]
    too_large = plan(*words, "--ranks", 2)
    (change,) = too_large["changes"]
    assert not too_large["fits"]
    assert f"makes it fit: --ranks {change['--ranks']}\n" in capsys.readouterr().out
    assert plan(*words, "--ranks", change["--ranks"])["fits"]
    assert not plan(*words, "--ranks", change["--ranks"] - 1)["fits"]


def test_settings_are_combined_only_if_none_is_enough_alone():
    ladders = {"a": range(1, 6), "none": [], "b": range(1, 4)}

    def changes(needed):
        return smallest_changes(ladders, lambda change: sum(change.values()) >= needed)

    assert changes(2) == [{"a": 2}, {"b": 2}]
    assert changes(7) == [{"a": 5, "b": 2}]
    assert changes(9) == []


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["experiment=ms1mv3_r50"], "--images N --identities N"),
        (["--images", "5"], "go together"),
        (["--images", "5", "--identities", "50"], "check their order"),
        (["data=synthetic", "backbone=shallow", "--ranks", "100"], "train.batch_size is 128"),
        (["experiment=finetune", *LARGE_SET], "init_from"),
        (["train.batchsize=8"], "train.batch_size"),
    ],
)
def test_bad_input(capsys, words, message):
    assert main(["plan", *words]) == 1
    assert message in capsys.readouterr().err


def test_a_recipes_settings_are_shown_without_its_data(capsys):
    assert train(["--cfg", "experiment=webface42m_r100"]) == 0
    assert "root: null" in capsys.readouterr().out
