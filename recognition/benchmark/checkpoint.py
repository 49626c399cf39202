"""The time and the extra memory of saving a checkpoint, or of loading it if it is there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from recognition.benchmark.measure import PeakMemory, seconds_of
from recognition.distributed import gather_json
from recognition.train import compose_config
from recognition.training.build import build_trainer
from recognition.training.checkpoint.state import RunState
from recognition.training.checkpoint.store import Checkpoints
from recognition.training.parts import build_dataset
from recognition.training.run_folder import RunFolder

_SETTINGS = ["data=synthetic", "data.synthetic_classes=1000000", "backbone.embedding_dim=512"]


@dataclass(frozen=True)
class CheckpointResult:
    work: str
    seconds: float
    added_mb: float  # on the rank that adds most


def measure_checkpoint(folder: Path, overrides: Sequence[str]) -> Iterator[list[CheckpointResult]]:
    run, device = RunFolder(folder), torch.device("cpu")
    config = compose_config([*_SETTINGS, *overrides])
    dataset = build_dataset(config.data, config.backbone["image_size"])
    with run.claimed():
        checkpoints = Checkpoints(run, {"overrides": overrides}, keep=1)
        work = checkpoints.resume
        if checkpoints.newest_step() is None:
            work = checkpoints.save
            run.check_unused()
            run.describe("", dataset.class_names)
        state = RunState(build_trainer(config, dataset, device), config.backbone)
        centers = state.trainer.center_optimizer
        for rows in centers.row_state.values() if centers else []:
            rows.fill_(1)  # As late in a run, when every page has been touched.
        memory = PeakMemory(device)
        seconds = seconds_of(lambda: work(state), device)
        yield [CheckpointResult(work.__name__, seconds, max(gather_json(memory.bytes())) / 1e6)]
