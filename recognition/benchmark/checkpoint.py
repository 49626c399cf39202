"""The time and the extra memory of saving a checkpoint, or of loading it if it is there."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from recognition.benchmark.measure import PeakMemory, median_milliseconds, seconds_of
from recognition.distributed import gather_json
from recognition.train import compose_config
from recognition.training.build import build_batches, build_trainer
from recognition.training.checkpoint.background import BackgroundWriter
from recognition.training.checkpoint.state import RunState
from recognition.training.checkpoint.store import Checkpoints
from recognition.training.memory import spare_host_memory
from recognition.training.parts import build_dataset
from recognition.training.run_folder import RunFolder
from recognition.training.stopping import StopRequest

_SETTINGS = ["data=synthetic", "data.synthetic_classes=1000000", "backbone.embedding_dim=512"]


@dataclass(frozen=True)
class CheckpointResult:
    work: str
    seconds: float  # for which training waits
    lost_seconds: float  # that, and how much slower the steps are until the save is written
    added_mb: float  # on the rank that adds most


def measure_checkpoint(folder: Path, overrides: Sequence[str]) -> Iterator[list[CheckpointResult]]:
    run, device = RunFolder(folder), torch.device("cpu")
    config = compose_config([*_SETTINGS, "head.sample_rate=0.01", *overrides])
    dataset = build_dataset(config.data, config.backbone["image_size"])
    with run.claimed():
        writer = BackgroundWriter(spare_host_memory, config.train.timeout_seconds)
        checkpoints = Checkpoints(run, {"overrides": overrides}, keep=1, writer=writer)
        is_new = checkpoints.newest_step() is None
        if is_new:
            run.check_unused()
            run.describe("", dataset.class_names)
        state = RunState(build_trainer(config, dataset, device), config.backbone)
        centers = state.trainer.center_optimizer
        for rows in centers.row_state.values() if centers else []:
            rows.fill_(1)  # As late in a run, when every page has been touched.
        in_background = partial(checkpoints.save, background=True)
        works: dict[str, Any] = {"resume": checkpoints.resume}
        if is_new:
            works = {"save": checkpoints.save, "reserving memory": checkpoints.prepare}
            works["background save"] = in_background
        with closing(build_batches(config, dataset, device).starting_at(0)) as batches:
            step = partial(state.trainer.step, next(batches), StopRequest())
        usual = (
            median_milliseconds([seconds_of(step, device) for _ in range(9 if is_new else 1)])
            / 1000
        )
        results = []
        for name, work in works.items():
            memory, delays = PeakMemory(device), []
            seconds = seconds_of(partial(work, state), device)
            while any(gather_json(writer.is_busy)):
                delays.append(seconds_of(step, device) - usual)
            checkpoints.wait()
            added = max(gather_json(memory.bytes())) / 1e6
            results.append(CheckpointResult(name, seconds, seconds + sum(delays), added))
            seconds_of(step, device)
        yield results
