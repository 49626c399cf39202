"""The trainer's step against a plain loop over the dense formula."""

import copy
from contextlib import closing
from functools import partial
from unittest import mock

import pytest
import torch
from torch.nn import functional

from recognition.data import normalize_images
from recognition.distributed import gather_rows
from recognition.jobs.composition import compose_config
from recognition.training.batches import build_batches, build_dataset
from recognition.training.build import build_trainer
from recognition.training.losses.own import OwnTerm
from recognition.training.losses.weighted_sum import Losses
from recognition.training.step.trainer import StopRequest
from tests.training.runs import assert_identical, metrics, run, settings

CPU = torch.device("cpu")


def pull(images, embeddings, labels):
    return ((embeddings[:, 0] - labels / 10) ** 2 * images[:, 0, 0, 0] / 255).mean()


def steps_in_eval_mode(overrides, terms=()):
    """BatchNorm would depend on how the batch is split, so its statistics stay fixed."""
    config = compose_config(overrides)
    dataset = build_dataset(config.data, 32)
    trainer = build_trainer(config, dataset, CPU)
    trainer.losses = Losses(trainer.head, terms)
    trainer.backbone.eval().train = lambda mode=True: None
    start = trainer.backbone.state_dict(), torch.cat(gather_rows(trainer.head.centers))
    start, steps = copy.deepcopy(start), []
    with closing(build_batches(config, dataset, CPU).starting_at(0)) as batches:
        for _ in range(3):
            batch = next(batches)
            result = trainer.step(batch, StopRequest())
            whole = [torch.cat(gather_rows(part)) for part in (batch.images, batch.labels)]
            steps.append((*whole, result.lr, result.values))
    end = trainer.backbone.state_dict(), torch.cat(gather_rows(trainer.head.centers))
    return start, steps, end


@pytest.mark.parametrize(
    ("size", "accumulate", "weight", "warmup"),
    [(1, 1, 0, 0), (2, 2, 0, 0), (3, 1, 0, 0), (3, 2, 0, 2), (1, 1, 30, 2), (3, 2, 30, 0)],
)
def test_uneven_ranks_and_micro_batches_take_the_dense_step(
    ranks, faces, tmp_path, size, accumulate, weight, warmup
):
    """`weight` is that of a second loss term, and `warmup` the margin's."""
    overrides = settings(
        faces, tmp_path, "train.batch_size=17", "optimizer.lr=1e-3", "head.lr=2e-3"
    )
    split = [f"train.accumulate={accumulate}", f"head.margin_warmup_steps={warmup}"]
    terms = [OwnTerm(pull, "pull", weight)] if weight else []
    results = ranks(size, steps_in_eval_mode, [*overrides, *split], terms)
    start, steps, end = results[-1]

    config = compose_config(overrides)
    alone = build_trainer(config, build_dataset(config.data, 32), CPU)
    assert_identical(start, (alone.backbone.state_dict(), alone.head.centers))
    backbone, centers = alone.backbone.eval().double(), start[1].double().requires_grad_()
    groups = [{"params": backbone.parameters()}, {"params": [centers]}]
    optimizer = torch.optim.SGD(groups, 0, momentum=0.9, weight_decay=5e-4)
    # The margin grows with each micro-batch. These are each sample's, in the ranks' order.
    shares = map(len, torch.arange(17).tensor_split(size))
    parts = [part for n in shares for part in torch.arange(n).tensor_split(accumulate)]
    micro_batch = torch.cat([torch.full_like(own, i % accumulate) for i, own in enumerate(parts)])
    for step, (images, labels, lr, found) in enumerate(steps):
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = lr, 2 * lr
        embeddings = backbone(normalize_images(images).double())
        cosines = functional.normalize(embeddings) @ functional.normalize(centers).T
        with_margin = torch.cos(cosines.acos() + 0.5 * functional.one_hot(labels, 23))
        with_margin = cosines + (with_margin - cosines).detach()
        strength = (
            ((step + micro_batch[:, None] / accumulate) / warmup).clamp(max=1) if warmup else 1
        )
        of_head = functional.cross_entropy(
            64 * (cosines + strength * (with_margin - cosines)), labels
        )
        of_term = pull(images, embeddings, labels)
        loss = of_head + weight * of_term
        optimizer.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(backbone.parameters(), 5.0) > 5
        optimizer.step()
        losses = {"loss": loss} | ({"loss_head": of_head, "loss_own": of_term} if weight else {})
        assert {key: value for key, value in found.items() if "loss" in key} == pytest.approx(
            {key: value.item() for key, value in losses.items()}, rel=1e-4
        )
    expected = backbone.state_dict(), centers.detach()
    torch.testing.assert_close(end, expected, rtol=1e-4, atol=2e-6, check_dtype=False)
    assert (end[0]["projection.weight"] - start[0]["projection.weight"]).abs().max() > 1e-4


def movements(overrides):
    """How far three steps move the projection and the centres."""
    start, _, end = steps_in_eval_mode(overrides)
    return end[0]["projection.weight"] - start[0]["projection.weight"], end[1] - start[1]


def test_fp16_takes_the_step_of_fp32_whatever_its_loss_scale(faces, tmp_path):
    overrides = settings(faces, tmp_path, "optimizer.lr=1e-5", "train.clip_norm=null")
    with mock.patch("recognition.training.step.guard._FIRST_SCALE", 8.0):
        found = movements([*overrides, "train.precision=fp16"])
    for own, expected in zip(found, movements(overrides), strict=True):
        assert (own - expected).norm() < 0.05 * expected.norm()


def test_a_compiled_backbone_runs_in_every_step_and_changes_nothing(faces, tmp_path):
    calls = []

    def counting(graph, _):
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    overrides = settings(faces, tmp_path)
    # The real tracer, without the minute that generating C++ takes.
    with mock.patch.object(torch, "compile", partial(torch.compile, backend=counting)):
        expected = movements(overrides)
        assert not calls
        torch.testing.assert_close(movements([*overrides, "train.compile=true"]), expected)
    assert len(calls) == 1 + 3  # The first is the trial.


def gradients_in_bf16(overrides):
    """After one step without clipping, they are the momentum."""
    config = compose_config(overrides)
    dataset = build_dataset(config.data, 32)
    # The real forward and backward graphs, without the minute that generating C++ takes.
    with mock.patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        trainer = build_trainer(config, dataset, CPU)
    with closing(build_batches(config, dataset, CPU).starting_at(0)) as batches:
        assert trainer.step(next(batches), StopRequest()).values
    momentum = trainer.optimizer.state[trainer.backbone.projection.weight]["momentum_buffer"]
    stem = trainer.optimizer.state[trainer.backbone.stem[0].weight]["momentum_buffer"]
    return momentum, stem, dict(trainer.backbone.named_buffers())


@pytest.mark.parametrize("checkpointing", [False, True])
def test_compiling_under_ddp_keeps_the_projections_backward_in_fp32(
    ranks, faces, tmp_path, checkpointing
):
    overrides = settings(
        faces, tmp_path, "train.precision=bf16", "backbone.dropout=0", "train.clip_norm=0"
    )
    overrides.append(f"backbone.activation_checkpointing={checkpointing}")
    expected = ranks(2, gradients_in_bf16, overrides)[1]
    projection, stem, buffers = ranks(2, gradients_in_bf16, [*overrides, "train.compile=true"])[1]
    # In bf16 the error would be about 3e-3.
    assert (projection - expected[0]).norm() < 1e-5 * expected[0].norm()
    assert (stem - expected[1]).norm() < 0.02 * expected[1].norm()
    torch.testing.assert_close(buffers, expected[2])


def test_warm_up_and_milestones_count_in_epochs(faces, tmp_path):
    schedule = ["schedule=step", "schedule.warmup_epochs=0.75", "schedule.milestones=[1.25,2.5]"]
    four_steps_an_epoch = ["train.batch_size=23", "log.every_steps=1", "optimizer.lr=0.03"]
    run(settings(faces, tmp_path, *schedule, *four_steps_an_epoch))
    expected = [0.01, 0.02, *[0.03] * 3, *[0.003] * 5, *[0.0003] * 2]
    assert [line["train/lr"] for line in metrics(tmp_path)] == pytest.approx(expected)
