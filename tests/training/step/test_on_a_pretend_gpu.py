"""The trainer's branches for a GPU, against those for a CPU."""

import signal
from contextlib import closing, nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

from recognition.distributed import rank
from recognition.jobs.composition import compose_config
from recognition.training import build
from recognition.training.batches import build_batches, build_dataset
from recognition.training.step.trainer import StopRequest
from tests.pretend_device import CPU, DEVICE, pretending
from tests.training.runs import settings
from tests.training.step.test_guards import poison, state_of

pytest.importorskip("triton")
SMALL = ["train.batch_size=8", "backbone.dropout=0", "optimizer.lr=1e-4", "backbone.image_size=16"]


def take_steps(overrides, device, poisoned=(), products=None):
    """Three steps: the state before and after, the results, and each step's events."""
    config, events, results = compose_config(overrides), [], []
    dataset = build_dataset(config.data, config.backbone["image_size"])
    with pretending() if device == DEVICE else nullcontext() as pretend:
        trainer = build.build_trainer(config, dataset, device)
        trainer.head.product_dtype, trainer.head.tile_size = products, 8
        trainer.guard.scale = min(trainer.guard.scale, 4.0)
        before = [trainer.backbone.projection.weight.detach().cpu().clone()]
        with closing(build_batches(config, dataset, CPU).starting_at(0)) as batches:
            for step in range(3):
                is_poisoned = step in poisoned and rank() == 0
                hook = poison(trainer.backbone, "loss") if is_poisoned else mock.Mock()
                first = len(pretend.events) if pretend else 0
                trainer.launch(next(batches), StopRequest(signal.SIGTERM * (step == rank() == 1)))
                results.append(trainer.results())
                events.append((first, pretend.events[first:] if pretend else []))
                hook.remove()
        results.append(trainer.results(wait=True))
        after = [trainer.backbone.projection.weight.detach(), *state_of(trainer)]
        return before, [own.cpu() for own in after], results, events


def compare_devices(overrides, poisoned=(), products=None):
    start, expected, on_time, _ = take_steps(overrides, CPU, poisoned, products)
    _, found, late, events = take_steps(overrides, DEVICE, poisoned, products)
    tolerance = 2e-2 if products else 1e-3
    for own, wanted in zip(found, expected, strict=True):
        assert (own - wanted).double().norm() <= tolerance * wanted.double().norm() + 1e-4
    assert (found[0] - expected[0]).norm() < tolerance * (expected[0] - start[0]).norm()
    assert list(map(len, on_time)) == [1, 1, 1, 0]
    assert list(map(len, late)) == [0, 1, 1, 1]
    for step, ((own,), (wanted,)) in enumerate(zip(late[1:], on_time, strict=False)):
        assert bool(own.values) == (step not in poisoned)
        assert own.values == pytest.approx(wanted.values, rel=tolerance, abs=1e-4)
        assert replace(own, values={}, seconds={}) == replace(wanted, values={}, seconds={})
    return events


@pytest.mark.parametrize(
    ("size", "extra", "poisoned"),
    [
        (2, ["augmentation=jitter"], [0]),
        (3, ["optimizer=muon", "margin=cosface", "head.margin_warmup_steps=2"], [1]),
        (1, ["optimizer=lamb", "optimizer.eps=1", "margin=magface", "head.sub_centers=2"], [0]),
        (2, ["optimizer=adamw", "optimizer.eps=1", "margin=adaface", "head.fused=false"], [1]),
        (1, ["head.sample_rate=0.4", "train.accumulate=2", "head.logit_budget_mb=0"], []),
    ],
    ids=str,
)
def test_a_step_equals_the_cpus_and_never_waits(ranks, faces, tmp_path, size, extra, poisoned):
    overrides = settings(faces, tmp_path, *SMALL, *extra)
    for events in ranks(size, compare_devices, overrides, poisoned):
        first, last = events[-1]  # In the first two steps, DDP arranges its buckets.
        assert not [event for event in last if event.startswith("wait")]
        assert ("targets_kernel" in last) == ("head.fused=false" not in extra)
        for read in (event for event in last if event.startswith("read ")):
            # Whatever the host waits for, the GPU has a backward pass queued behind it.
            assert "convolution_backward" in last[max(0, int(read[5:]) - first) : last.index(read)]


def steps_in_fp16(overrides):
    # Autocast does not reach the pretend device, so the CPU goes without it too.
    with mock.patch("torch.autocast", return_value=nullcontext()):
        return compare_devices(overrides, [1], torch.float16)


def test_fp16_reads_its_scale_behind_the_forward_pass(ranks, faces, tmp_path):
    overrides = settings(faces, tmp_path, *SMALL, "train.precision=fp16")
    for _, (_, last) in (events[1:] for events in ranks(2, steps_in_fp16, overrides)):
        assert {"product_kernel", "loss_kernel"} <= set(last)
        (waiting,) = (n for n, event in enumerate(last) if event.startswith(("read ", "wait")))
        assert last.index("convolution") < waiting < last.index("convolution_backward")


def misuse_the_device():
    with pretending() as pretend:
        values = torch.ones(3, device=DEVICE)
        with pytest.raises(RuntimeError, match="mixes devices"):
            values + torch.ones(3)
        assert not pretend.waits
        assert (float(values.sum()), values.tolist(), len(values[values > 0])) == (3, [1] * 3, 3)
        torch.ones(3).to(DEVICE)
        assert len(pretend.waits) == 4


def test_the_pretend_device_refuses_mixed_devices_and_counts_waits(ranks):
    ranks(1, misuse_the_device)
