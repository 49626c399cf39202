import copy
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from torch.nn import functional

from recognition import load_model
from recognition.data import normalize_images, open_dataset
from recognition.distributed import gather_rows
from recognition.jobs.composition import compose_config
from recognition.training.batches import build_batches, build_dataset
from recognition.training.build import build_teacher, build_trainer
from recognition.training.losses.teacher import Teacher
from recognition.training.start.models import open_teaching
from recognition.training.step.trainer import StopRequest
from tests.cli.commands import succeed
from tests.drawn_faces import TINY, draw, write_model
from tests.training.runs import (
    assert_identical,
    checkpoint,
    metrics,
    refusal,
    run,
    saved_tensors,
    settings,
    untimed,
)

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Its images and its embeddings are larger than the student's."""
    return write_model(tmp_path_factory.mktemp("teacher"), {**TINY, "image_size": 48})


def one_step(overrides):
    config = compose_config(overrides)
    dataset, teaching = build_dataset(config.data, 32), open_teaching(config)
    trainer = build_trainer(config, dataset, CPU, teacher=build_teacher(config, teaching, CPU))
    centers = torch.cat(gather_rows(trainer.head.centers)) if trainer.head else None
    with closing(build_batches(config, dataset, CPU, teaching).starting_at(0)) as batches:
        batch = next(batches)
    extra = batch.images[:0] if batch.extra_images is None else batch.extra_images
    whole = [torch.cat(gather_rows(own)) for own in (batch.images, batch.labels, extra)]
    result = trainer.step(batch, StopRequest())
    return centers, whole, result, trainer.backbone.state_dict()


@pytest.mark.parametrize(
    ("size", "accumulate", "head_weight", "own_images"),
    [(1, 1, 1, True), (3, 2, 0.5, True), (2, 1, 2, False), (3, 1, 0, False), (2, 2, 0, True)],
)
def test_any_ranks_take_the_step_of_the_dense_formula(
    ranks, faces, unseen, trained, tmp_path, size, accumulate, head_weight, own_images
):
    teacher = write_model(tmp_path / "teacher", {**TINY, "embedding_dim": 16})
    overrides = [
        *settings(faces, tmp_path / "run", f"init_from={trained}", "backbone.dropout=0"),
        *("train.frozen=[batchnorm]", "train.clip_norm=null", "optimizer.weight_decay=0"),
        *("train.batch_size=17", f"train.accumulate={accumulate}", f"head.weight={head_weight}"),
        *(f"teacher.model={teacher}", "teacher.weight=7", "teacher.batch_size=7"),
        *[f"teacher.data={unseen}"] * own_images,
    ]
    centers, (images, labels, extra), result, end = ranks(size, one_step, overrides)[-1]
    assert len(extra) == 7 * own_images

    student, frozen = load_model(trained).double(), load_model(teacher).double()
    taught = torch.cat([images, extra]) if not (head_weight and own_images) else extra
    taught = normalize_images(taught).double()
    of_teacher = 1 - torch.cosine_similarity(student(taught), frozen(taught)).mean()
    loss = 7 * of_teacher
    if head_weight:
        embeddings = functional.normalize(student(normalize_images(images).double()))
        angles = (embeddings @ functional.normalize(centers.double()).T).acos()
        shifts = torch.cos(angles + 0.5 * functional.one_hot(labels, 23)) - angles.cos()
        logits = 64 * (angles.cos() + shifts.detach())
        loss = loss + head_weight * functional.cross_entropy(logits, labels)
    loss.backward()
    assert result.values["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert result.values["loss_teacher"] == pytest.approx(of_teacher.item(), rel=1e-4)
    for name, weight in student.named_parameters():
        if weight.dim() > 1:
            expected = -result.lr * weight.grad
            assert (end[name] - weight - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("student_dim", [16, 80])
@torch.no_grad()
def test_another_length_keeps_the_teachers_principal_directions(faces, teacher, student_dim):
    dataset, model = open_dataset(faces), load_model(teacher)
    own = Teacher(copy.deepcopy(model), student_dim, CPU, torch.float32)
    own.find_projection(dataset, seed=0)
    images = torch.stack([dataset.image(index, 48) for index in range(len(dataset))])
    embeddings = model(normalize_images(images))
    directions = np.linalg.svd(functional.normalize(embeddings).double().numpy())[2][:student_dim]
    expected, found = embeddings.double() @ torch.from_numpy(directions.T), own.targets(images)
    assert found.shape[1] == student_dim
    torch.testing.assert_close(found @ found.T, (expected @ expected.T).float(), atol=1e-2, rtol=0)


def test_distilling_onnx_on_unlabelled_faces_resumes_exactly(ranks, teacher, tmp_path):
    faces, onnx = tmp_path / "faces", tmp_path / "teacher.onnx"
    faces.mkdir()
    for person in range(40):
        draw(person, 0, size=48).save(faces / f"{person}.png")
    succeed("export", teacher, "--out", onnx)
    extra = ["experiment=distill", f"teacher.model={onnx}", "train.max_steps=30"]
    whole, resumed = (settings(faces, tmp_path / name, *extra) for name in ("whole", "resumed"))
    ranks(2, run, whole)
    ranks(2, run, [*resumed, "train.stop_after_steps=7"])
    shutil.copytree(tmp_path / "resumed", tmp_path / "other", symlinks=True)
    moved = f"teacher.model={onnx.rename(tmp_path / 'moved.onnx')}"
    ranks(2, run, [*resumed, moved, "data.workers=1"])
    found, expected = (checkpoint(tmp_path / name, 30) for name in ("resumed", "whole"))
    assert_identical(saved_tensors(found), saved_tensors(expected))
    lines = metrics(tmp_path / "resumed")
    assert untimed(lines) == untimed(metrics(tmp_path / "whole"))
    assert lines[-1]["train/loss_teacher"] < 0.75 * lines[0]["train/loss_teacher"]

    other = [*resumed, f"output_dir={tmp_path / 'other'}"]
    assert "teacher.model" in refusal([*other, f"teacher.model={teacher}"])
    ranks(3, run, [*other, moved])
    (tmp_path / "moved.onnx").unlink()
    for name in ("resumed", "other"):
        assert load_model(tmp_path / name / "model")(torch.zeros(1, 3, 32, 32)).shape == (1, 16)


def test_a_teacher_keeps_the_starting_models_embeddings_on_its_images(
    faces, unseen, trained, tmp_path
):
    dataset = open_dataset(unseen)
    images = normalize_images(torch.stack([dataset.image(i, 32) for i in range(len(dataset))]))

    def drift(weight):
        extra = [f"init_from={trained}", f"teacher.data={unseen}", f"teacher.weight={weight}"]
        extra += ["experiment=finetune", "optimizer.lr=5e-3", "train.max_steps=30"]
        run(settings(faces, tmp_path / str(weight), *extra, "augmentation.affine=0"))
        models = load_model(tmp_path / str(weight)), load_model(trained)
        return 1 - torch.cosine_similarity(*(model(images) for model in models)).mean()

    assert drift(200) < drift(0) / 3


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["teacher.model=absent"], "teacher.model: "),
        (["teacher.model=TEACHER", "teacher.data=absent"], "teacher.data: "),
        (["teacher.data=faces"], "Set both"),
        (["head.weight=0"], "only a teacher can train"),
        (
            ["teacher.model=TEACHER", "teacher.blend=0.5", "teacher.batch_size=1"],
            "teacher.batch_size",
        ),
    ],
)
def test_bad_teaching_is_refused_on_every_rank(ranks, faces, teacher, tmp_path, extra, message):
    extra = [own.replace("TEACHER", str(teacher)) for own in extra]
    assert all(message in own for own in ranks(2, refusal, settings(faces, tmp_path, *extra)))
