"""A run's name means the model that we would recommend."""

import json
import shutil

import pytest
import torch

from recognition import load_model
from recognition.models import find_model_folder, open_model
from tests.drawn_faces import write_model
from tests.training.runs import checkpoint, metrics, run, settings


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    spec = {"name": "small", "image_size": 32, "width": 4, "blocks": [1], "embedding_dim": 16}
    return write_model(tmp_path_factory.mktemp("start"), spec)


def is_same_model(first, second):
    weights = [load_model(path).state_dict() for path in (first, second)]
    return all(map(torch.equal, weights[0].values(), weights[1].values()))


@pytest.fixture(scope="module")
def unproven(faces, unseen, start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unproven")
    run(settings(faces, folder, f"init_from={start}", f"eval.sets=[{unseen}]", "optimizer.lr=2"))
    assert "unproven" in metrics(folder)[-1]
    return folder


def test_an_unproven_fine_tune_stands_for_its_start_and_says_so(unproven, start, tmp_path, capsys):
    assert is_same_model(unproven, start)
    assert f"To use the last step anyway, name {unproven / 'model'}" in capsys.readouterr().err
    assert not is_same_model(unproven / "model", start)
    assert not open_model(unproven).facts.lineage
    assert [origin.step for origin in open_model(unproven / "model").facts.lineage] == [
        "fine-tuned"
    ]
    without_link = shutil.copytree(
        unproven, tmp_path / "copy", ignore=shutil.ignore_patterns("best")
    )
    assert is_same_model(without_link, start)


def test_continuing_it_keeps_the_guard(ranks, faces, unseen, unproven, start, tmp_path):
    parent = shutil.copytree(unproven, tmp_path / "parent", symlinks=True)
    going_on = [f"continue_from={parent}", f"eval.sets=[{unseen}]", "optimizer.lr=1e-6"]
    command = settings(faces, tmp_path / "run", *going_on, "train.max_steps=16")
    ranks(2, run, [*command, "train.stop_after_steps=14"])
    shutil.rmtree(parent)
    run(command)
    assert is_same_model(tmp_path / "run", start)
    assert is_same_model(tmp_path / "run" / "best", start)


def test_hardening_need_only_not_lose(faces, unseen, start, tmp_path):
    more = ["experiment=harden", f"init_from={start}", f"eval.sets=[{unseen}]", "optimizer.lr=1e-6"]
    run(settings(faces, tmp_path, *more))
    assert find_model_folder(tmp_path) == tmp_path / "model"


@pytest.mark.parametrize(("last", "meant"), [(0.997, "model"), (0.97, "best")])
def test_from_scratch_the_last_step_stands_unless_it_is_clearly_worse(
    trained, tmp_path, last, meant
):
    folder = shutil.copytree(trained, tmp_path / "run")
    shutil.copytree(checkpoint(folder, 12), checkpoint(folder, 6))
    (checkpoint(folder, 6) / "manifest.json").write_text('{"step": 6}')
    (folder / "best").symlink_to("checkpoints/step-00000006")
    lines = [
        {"step": step, "eval/lfw/accuracy": accuracy, "eval/lfw/accuracy_std": 0.0025}
        for step, accuracy in ((6, 0.998), (12, last))
    ]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    assert find_model_folder(folder) == folder / meant
