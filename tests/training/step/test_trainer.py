"""The trainer's step against a plain loop over the dense formula."""

import copy
from contextlib import closing

import pytest
import torch
from torch.nn import functional

from recognition.data import normalize_images
from recognition.distributed import gather_rows
from recognition.train import compose_config
from recognition.training.build import build_batches, build_trainer
from recognition.training.parts import build_dataset
from recognition.training.stopping import StopRequest
from tests.training.runs import assert_identical, settings

CPU = torch.device("cpu")


def steps_in_eval_mode(overrides):
    """BatchNorm would depend on how the batch is split, so its statistics stay fixed."""
    config = compose_config(overrides)
    dataset = build_dataset(config.data, 32)
    trainer = build_trainer(config, dataset, CPU)
    trainer.backbone.eval().train = lambda mode=True: None
    start = trainer.backbone.state_dict(), torch.cat(gather_rows(trainer.head.centers))
    start, steps = copy.deepcopy(start), []
    with closing(build_batches(config, dataset, CPU).starting_at(0)) as batches:
        for _ in range(3):
            batch = next(batches)
            result = trainer.step(batch, StopRequest())
            whole = [torch.cat(gather_rows(part)) for part in (batch.images, batch.labels)]
            steps.append((*whole, result.lr, result.values["loss"]))
    end = trainer.backbone.state_dict(), torch.cat(gather_rows(trainer.head.centers))
    return start, steps, end


@pytest.mark.parametrize(("size", "accumulate"), [(1, 1), (2, 2), (3, 1), (3, 2)])
def test_uneven_ranks_and_micro_batches_take_the_dense_step(
    ranks, faces, tmp_path, size, accumulate
):
    overrides = settings(
        faces, tmp_path, "train.batch_size=17", "optimizer.lr=1e-3", "head.lr=2e-3"
    )
    results = ranks(size, steps_in_eval_mode, [*overrides, f"train.accumulate={accumulate}"])
    start, steps, end = results[-1]

    config = compose_config(overrides)
    alone = build_trainer(config, build_dataset(config.data, 32), CPU)
    assert_identical(start, (alone.backbone.state_dict(), alone.head.centers))
    backbone, centers = alone.backbone.eval().double(), start[1].double().requires_grad_()
    groups = [{"params": backbone.parameters()}, {"params": [centers]}]
    optimizer = torch.optim.SGD(groups, 0, momentum=0.9, weight_decay=5e-4)
    for images, labels, lr, found_loss in steps:
        optimizer.param_groups[0]["lr"], optimizer.param_groups[1]["lr"] = lr, 2 * lr
        embeddings = backbone(normalize_images(images).double())
        cosines = functional.normalize(embeddings) @ functional.normalize(centers).T
        logits = 64 * torch.cos(cosines.acos() + 0.5 * functional.one_hot(labels, 23))
        loss = functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(backbone.parameters(), 5.0) > 5
        optimizer.step()
        assert found_loss == pytest.approx(loss.item(), rel=1e-4)
    expected = backbone.state_dict(), centers.detach()
    torch.testing.assert_close(end, expected, rtol=1e-4, atol=2e-6, check_dtype=False)
    assert (end[0]["projection.weight"] - start[0]["projection.weight"]).abs().max() > 1e-4
