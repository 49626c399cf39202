import json
import shutil
from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional

from recognition import load_model
from recognition.backbones import build_backbone
from recognition.data import normalize_images
from recognition.jobs.composition import compose_config
from recognition.runs.results import read_run, training_curves
from recognition.training.step.trainer import Trainer
from tests.cli.commands import succeed
from tests.drawn_faces import draw, naive_features, write_model, write_people
from tests.head import dense
from tests.training.runs import (
    assert_identical,
    checkpoint,
    checkpoint_steps,
    metrics,
    refusal,
    run,
    saved_tensors,
    settings,
    untimed,
)

COMMON = ["head.sample_rate=0.6", "margin=adaface", "log.every_steps=1", "train.average=0.9"]


@pytest.fixture(scope="module")
def parent(faces, unseen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    kept = ["checkpoint.keep=1", "checkpoint.keep_every_steps=4"]
    run(settings(faces, folder, *COMMON, *kept, f"eval.sets=[{unseen}]"))
    assert checkpoint_steps(folder) == [4, 8, 12]
    return folder


def child(faces, folder, source, *changes):
    return settings(
        faces, folder, *COMMON, "train.average=null", f"continue_from={source}", *changes
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rates(folder):
    return {line["step"]: line["train/lr"] for line in metrics(folder) if "train/lr" in line}


def test_with_nothing_changed_it_ends_as_its_parent_did(faces, unseen, parent, tmp_path):
    before = contents(parent)
    same = ["train.average=0.9", f"eval.sets=[{unseen}]"]
    run(child(faces, tmp_path, checkpoint(parent, 4), *same))
    assert_identical(*(saved_tensors(checkpoint(folder, 12)) for folder in (tmp_path, parent)))
    assert untimed(metrics(tmp_path)) == untimed(metrics(parent))
    assert contents(parent) == before
    assert [step for step, _ in training_curves(tmp_path)["train/loss"]] == list(range(1, 13))
    assert (tmp_path / "best").resolve().is_relative_to(checkpoint(tmp_path, 12))
    assert read_run(tmp_path).best.step == 12


@pytest.mark.parametrize(
    ("step", "change", "expected"),
    [
        # The parent warms up in one step, and then falls by 1/11 of 0.04 a step.
        (8, "train.max_steps=16", [4 / 11 * left / 8 for left in range(8, 0, -1)]),
        (8, "optimizer.lr=0.01", [left / 44 for left in range(4, 0, -1)]),
        (8, "schedule=step", [4 / 11, 0.4 / 11, 0.4 / 11, 0.04 / 11]),
        (12, "train.max_steps=16", [4 / 15 / 2, 3 / 15, 2 / 15, 1 / 15]),
    ],
)
def test_the_rate_goes_on_or_is_the_one_asked_for(faces, parent, tmp_path, step, change, expected):
    run(child(faces, tmp_path, checkpoint(parent, step), change))
    found = list(rates(tmp_path).values())
    assert found[:step] == list(rates(parent).values())[:step]
    assert found[step:] == pytest.approx([0.04 * factor for factor in expected])


def test_it_resumes_without_its_parent_and_can_be_continued(ranks, faces, parent, tmp_path):
    source = shutil.copytree(checkpoint(parent, 4), tmp_path / "source")
    changes = ["train.max_steps=null", "train.epochs=1.5", "train.batch_size=8"]
    whole, stopped, third = (tmp_path / name for name in ("whole", "stopped", "third"))
    ranks(2, run, child(faces, whole, source, *changes))
    ranks(2, run, child(faces, stopped, source, *changes, "train.stop_after_steps=7"))
    shutil.rmtree(source)
    ranks(2, run, child(faces, third, stopped, *changes))
    ranks(2, run, child(faces, stopped, source, *changes))
    # 64 samples were done, and 74 are left.
    for folder in (stopped, third):
        assert_identical(*(saved_tensors(checkpoint(path, 14)) for path in (folder, whole)))
        assert untimed(metrics(folder)) == untimed(metrics(whole))
    assert metrics(whole)[1]["train/epoch"] == 72 / 92
    recorded = json.loads((whole / "parent.json").read_text())
    assert (recorded["checkpoint"], recorded["step"]) == (str(source), 4)
    assert recorded["changes"]["train.batch_size"] == [16, 8]


def test_people_who_stay_keep_their_centres_and_momentum(ranks, faces, parent, tmp_path):
    people = write_people(shutil.copytree(faces, tmp_path / "people"), [40], range(4))
    shutil.rmtree(people / "p000")
    changes = ["margin=curricularface", "train.frozen=batchnorm", "train.stop_after_steps=9"]
    ranks(2, run, child(people, tmp_path / "run", checkpoint(parent, 8), *changes))
    old, new = (saved_tensors(checkpoint(folder, 8)) for folder in (parent, tmp_path / "run"))
    for key in ("rows/centers", "rows/momentum_buffer"):
        assert_identical(new[key][:22], old[key][1:])
    assert not new["rows/momentum_buffer"][22].any()


def test_the_refusal_of_a_changed_key_gives_a_command_that_works(faces, tmp_path):
    run(settings(faces, tmp_path / "old", "train.stop_after_steps=2"))
    changed = ["optimizer.lr=0.01", "train.stop_after_steps=3"]
    words = refusal(settings(faces, tmp_path / "old", *changed)).split()
    (added,) = (word for word in words if word.startswith("continue_from="))
    assert "never changed" in refusal(settings(faces, tmp_path / "old", *changed, added))
    run(settings(faces, tmp_path / "new", *changed, added))
    assert checkpoint_steps(tmp_path / "new") == [2, 3]


def test_what_cannot_be_kept_is_refused_on_every_rank(ranks, faces, parent, tmp_path):
    for source, change, words in [
        (parent, "seed=0", "Raise train.epochs"),
        (tmp_path / "nothing", "seed=0", "holds no checkpoint"),
        (checkpoint(parent, 4), "optimizer=lamb", 'optimizer.name: "sgd" in the checkpoint'),
        (checkpoint(parent, 4), "backbone.width=6", "size mismatch"),
    ]:
        for message in ranks(2, refusal, child(faces, tmp_path / "run", source, change)):
            assert words in message
    assert not checkpoint_steps(tmp_path / "run")


THEIRS = ["backbone.dropout=0", "train.stop_after_steps=11", "train.max_steps=20"]


def dense_step(backbone, centers, optimizer, images, labels, gradient_acc=1):
    """Each rank's images go through BatchNorm apart. Micro-batches' gradients are summed."""
    embeddings = torch.cat([backbone(normalize_images(part)) for part in images])
    cosines = functional.normalize(embeddings) @ functional.normalize(centers).T
    losses, _ = dense.dense_loss(cosines, labels, dense.shifting(dense.combined()))
    optimizer.zero_grad()
    (gradient_acc * losses.mean()).backward()
    torch.nn.utils.clip_grad_norm_(backbone.parameters(), 5 * gradient_acc)
    optimizer.step()


def write_theirs(folder, spec, kind, classes, gradient_acc=1):
    """Two ranks' files after a real step, and the dense objects in that state."""
    torch.manual_seed(0)
    backbone, centers = build_backbone(**spec), (0.1 * torch.randn(classes, 16)).requires_grad_()
    groups = [{"params": backbone.parameters()}, {"params": [centers]}]
    if kind == "sgd":
        optimizer = torch.optim.SGD(groups, 0.1, 0.9, weight_decay=5e-4)
    else:
        optimizer = torch.optim.AdamW(groups, 0.001, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, 3, power=2)
    images = torch.randint(256, (classes, 3, 32, 32), dtype=torch.uint8)
    dense_step(backbone, centers, optimizer, [images], torch.arange(classes), gradient_acc)
    scheduler.step()
    folder.mkdir()
    for rank, rows in enumerate(torch.arange(classes).tensor_split(2)):
        state = deepcopy(optimizer.state_dict())
        last = state["state"][state["param_groups"][1]["params"][0]]
        last |= {key: value[rows] for key, value in last.items() if value.dim()}
        saved = {
            "epoch": 2,
            "global_step": 10 * gradient_acc,
            "state_dict_backbone": backbone.state_dict(),
            "state_dict_softmax_fc": {"weight": centers.detach()[rows]},
            "state_optimizer": state,
            "state_lr_scheduler": scheduler.state_dict(),
        }
        torch.save(saved, folder / f"checkpoint_gpu_{rank}.pt")
    return backbone, centers, optimizer


def batch_of_run(overrides):
    with mock.patch.object(Trainer, "launch", autospec=True, side_effect=Trainer.launch) as launch:
        run(overrides)
    batch = launch.call_args.args[1].on(torch.device("cpu"))
    return batch.images, batch.labels


@pytest.mark.parametrize(
    ("size", "kind", "acc"),
    [(1, "sgd", 1), (3, "sgd", 1), (1, "adamw", 1), (1, "sgd", 2), (1, "adamw", 2)],
)
def test_arcface_torchs_next_step_is_a_dense_one(ranks, tmp_path, size, kind, acc):
    people = write_people(tmp_path / "people", {str(n): n for n in range(23)}, range(4))
    command = settings(people, tmp_path / "run", *THEIRS, f"optimizer={kind}")
    command.append(f"train.accumulate={acc}")
    if kind == "sgd":
        command.append(f"optimizer.weight_decay={5e-4 / acc}")
    spec = compose_config(command).backbone
    backbone, centers, optimizer = write_theirs(tmp_path / "theirs", spec, kind, 23, acc)
    command.append(f"continue_from={tmp_path}/theirs")
    images, labels = zip(*ranks(size, batch_of_run, command), strict=True)
    # They number folders as torchvision does, with "10" before "2".
    rows = torch.tensor([sorted(map(str, range(23))).index(str(n)) for n in range(23)])
    dense_step(
        backbone,
        centers,
        optimizer,
        torch.cat(images).chunk(acc) if acc > 1 else images,
        rows[torch.cat(labels)],
        acc,
    )
    found = saved_tensors(checkpoint(tmp_path / "run", 11))
    expected = dict(backbone.named_parameters()) | {"rows/centers": centers[rows]}
    if kind == "sgd":
        expected["rows/momentum_buffer"] = optimizer.state[centers]["momentum_buffer"][rows] / acc
    else:  # Adam magnifies the rounding in the gradient of a bias before a BatchNorm.
        expected = {key: tensor for key, tensor in expected.items() if tensor.dim() > 1}
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=1e-5)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_arcface_torchs_rows_follow_the_labels_and_wrong_files_are_refused(fixtures, tmp_path):
    gaps, theirs = fixtures / "formats" / "label_gaps", tmp_path / "theirs"
    labels = sorted(set(map(int, json.loads((gaps / "expected.json").read_text())["labels"])))
    command = [*settings(gaps, tmp_path / "run", *THEIRS), f"continue_from={theirs}"]
    _, centers, _ = write_theirs(theirs, compose_config(command).backbone, "sgd", labels[-1] + 1)
    run([*command, f"output_dir={tmp_path}/whole"])
    assert_identical(
        saved_tensors(checkpoint(tmp_path / "whole", 10))["rows/centers"], centers[labels]
    )
    second = theirs / "checkpoint_gpu_1.pt"
    torch.save(torch.load(second) | {"global_step": 5}, second)
    assert "mixes files of the steps [5, 10]" in refusal(command)
    torch.save({"epoch": Trap(tmp_path / "ran")}, second)
    assert "never unpickled" in refusal(command)
    assert not (tmp_path / "ran").exists()
    second.unlink()
    assert "Copy every rank's file" in refusal(command)


def test_a_set_packed_since_arcface_torch_trained_on_it_gets_its_own_centres(tmp_path):
    names = [str(number) for number in range(23)]
    people = write_people(tmp_path / "people", {name: int(name) for name in names}, range(4))
    succeed("data", "pack", people, tmp_path / "packed")
    command = settings(tmp_path / "packed", tmp_path / "run", *THEIRS)
    command += [f"continue_from={tmp_path}/theirs", "train.stop_after_steps=10"]
    spec = compose_config(command).backbone
    write_theirs(tmp_path / "theirs", spec, "sgd", 23)
    assert "the faces do not show which" in refusal(command)

    model = write_model(tmp_path / "model", spec)
    faces = [naive_features(model, [draw(int(name), 0)])[0] for name in names]
    true_centers = torch.tensor(np.array(faces)).float()

    def write_trained(order):
        for rank, rows in enumerate(true_centers[order].tensor_split(2)):
            path = tmp_path / "theirs" / f"checkpoint_gpu_{rank}.pt"
            trained = {"state_dict_backbone": load_model(model).state_dict()}
            trained["state_dict_softmax_fc"] = {"weight": rows.clone()}
            torch.save(torch.load(path) | trained, path)

    for form, order in (("folders", list(map(int, sorted(names)))), ("packed", list(range(23)))):
        write_trained(order)
        run([*command, f"output_dir={tmp_path}/from-{form}"])
        found = saved_tensors(checkpoint(tmp_path / f"from-{form}", 10))["rows/centers"]
        assert_identical(found, true_centers)
    write_trained(list(range(22, -1, -1)))
    assert "numbered anew" in refusal([*command, f"data.root={people}"])


def test_numbered_people_keep_their_centres_through_exclusions(tmp_path):
    people = write_people(tmp_path / "people", {str(n): n for n in range(5)}, range(4))
    (first := tmp_path / "first.txt").write_text("identity\t1\n")
    (second := tmp_path / "second.txt").write_text("identity\t3\n")
    run(settings(people, tmp_path / "old", "train.stop_after_steps=2", f"data.exclude={first}"))
    going_on = [f"continue_from={tmp_path}/old", "train.stop_after_steps=2"]
    run(settings(people, tmp_path / "new", *going_on, f"data.exclude={second}"))
    old, new = (saved_tensors(checkpoint(tmp_path / name, 2)) for name in ("old", "new"))
    assert_identical(new["rows/centers"][[0, 2, 3]], old["rows/centers"][[0, 1, 3]])

    others = write_people(tmp_path / "others", {str(n): n + 9 for n in range(5)}, range(4))
    named = write_people(tmp_path / "named", range(5), range(4))
    for faces in (others, named):
        assert "head.keep_centers=false" in refusal(settings(faces, tmp_path / "lost", *going_on))
    run(settings(others, tmp_path / "lost", *going_on, "head.keep_centers=false"))


def test_a_resume_with_other_settings_deletes_no_checkpoint_that_was_kept(faces, tmp_path):
    command = settings(faces, tmp_path, "checkpoint.every_steps=1")
    run([*command, "checkpoint.keep_every_steps=2", "train.stop_after_steps=4"])
    (checkpoint(tmp_path, 3) / "notes.txt").write_text("mine")
    run([*command, "train.stop_after_steps=6"])
    run(command)
    assert checkpoint_steps(tmp_path) == [2, 3, 4, 11, 12]
