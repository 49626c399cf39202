import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from recognition import load_model
from recognition.data import normalize_images
from recognition.distributed import gather_rows
from recognition.jobs.composition import compose_config
from recognition.training.batches import build_batches, build_dataset
from recognition.training.build import build_trainer
from recognition.training.losses.pairs import PairLoss
from recognition.training.step.trainer import StopRequest
from tests.training.runs import assert_identical, checkpoint, run, saved_tensors, settings

CPU = torch.device("cpu")


def naive_loss(embeddings, labels, earlier=()):
    """`earlier` lists (unit embedding, label), the newest first."""
    batch = list(zip(functional.normalize(embeddings), labels.tolist(), strict=True))
    kept = [(face.detach(), label) for face, label in batch] + list(earlier)
    impostors = [float(a @ b) for a, one in kept[:64] for b, other in kept if one != other]
    threshold, total = max(0.25, np.quantile(impostors, 0.999)), 0
    for face, own in batch:
        genuine = torch.stack([face @ other for other, label in kept if label == own])
        total += torch.log1p((12 * (threshold + 0.2 - genuine)).exp()).mean()
        others = torch.stack([face @ other for other, label in kept if label != own])
        total += 50 * torch.log1p((30 * (others - threshold)).exp()).mean()
    return total / len(batch), kept


@pytest.mark.parametrize("length", [8, 24, 512])  # The longest meets the lowest threshold.
def test_it_is_the_formula_over_all_faces_so_far(length):
    torch.manual_seed(length)
    term, kept = PairLoss(length, 1), []
    for size in (30, 7, 40):
        embeddings, labels = (
            torch.randn(size, length, requires_grad=True),
            torch.randint(9, (size,)),
        )
        found, (expected, kept) = (
            term(SimpleNamespace(embeddings=embeddings, labels=labels)),
            naive_loss(embeddings, labels, kept),
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=0)
        gradients = [torch.autograd.grad(loss, embeddings) for loss in (found, expected)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


def test_a_batch_of_one_person_has_a_finite_loss_and_old_faces_make_room():
    term = PairLoss(8, 1)
    for person in range(3):
        assert term(
            SimpleNamespace(embeddings=torch.randn(2048, 8), labels=torch.full((2048,), person))
        ).isfinite()
    assert term.labels.tolist() == [2] * 2048 + [1] * 2048


def one_step(overrides, spoil=False):
    config = compose_config(overrides)
    dataset = build_dataset(config.data, 32)
    trainer = build_trainer(config, dataset, CPU)
    with closing(build_batches(config, dataset, CPU).starting_at(0)) as batches:
        batch = next(batches)
    whole = [torch.cat(gather_rows(own)) for own in (batch.images, batch.labels)]
    if spoil:
        next(trainer.backbone.parameters()).data.fill_(torch.nan)
    result = trainer.step(batch, StopRequest())
    return whole, result, trainer.backbone.state_dict(), trainer.losses.terms[0].state_dict()


@pytest.mark.parametrize("size", [1, 3])
def test_any_ranks_take_the_step_of_the_formula(ranks, faces, trained, tmp_path, size):
    overrides = [
        *settings(faces, tmp_path / "run", f"init_from={trained}", "backbone.dropout=0"),
        *("train.frozen=[batchnorm]", "train.clip_norm=null", "optimizer.weight_decay=0"),
        *("train.batch_size=17", "head.weight=1e-9", "head.pair_weight=7"),
    ]
    (images, labels), result, end, _ = ranks(size, one_step, overrides)[-1]
    model = load_model(trained).double()
    loss = naive_loss(model(normalize_images(images).double()), labels)[0]
    (7 * loss).backward()
    assert result.values["loss_pairs"] == pytest.approx(loss.item(), rel=1e-4)
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            expected = -result.lr * weight.grad
            assert (end[name] - weight - expected).norm() < 2e-3 * expected.norm()


def test_a_skipped_step_is_not_remembered(faces, tmp_path):
    _, result, _, kept = one_step(settings(faces, tmp_path, "head.pair_weight=1"), spoil=True)
    assert not result.values
    assert_identical(kept, PairLoss(16, 1).state_dict())


def test_a_fine_tune_resumes_exactly_and_continues_without_it(ranks, faces, trained, tmp_path):
    extra = ["experiment=finetune", f"init_from={trained}", "train.max_steps=6"]
    whole, resumed = (settings(faces, tmp_path / name, *extra) for name in ("whole", "resumed"))
    ranks(2, run, whole)
    ranks(2, run, [*resumed, "train.stop_after_steps=3"])
    shutil.copytree(checkpoint(tmp_path / "resumed", 3), tmp_path / "stopped")
    ranks(2, run, resumed)
    found, expected = (checkpoint(tmp_path / name, 6) for name in ("resumed", "whole"))
    assert_identical(saved_tensors(found), saved_tensors(expected))

    for weight, is_kept in ((0, False), (5, True)):
        on = [f"continue_from={tmp_path / 'stopped'}", f"head.pair_weight={weight}"]
        on += ["init_from=null", f"teacher.model={trained}"]
        run(settings(faces, tmp_path / f"on{weight}", *extra, *on))
        names = saved_tensors(checkpoint(tmp_path / f"on{weight}", 6))
        assert any("pairs/faces" in name for name in names) == is_kept
