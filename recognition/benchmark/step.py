"""The trainer's whole step against the backbone alone plus the floor."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from recognition.benchmark.head.floor import Floor
from recognition.benchmark.measure import PeakMemory, interleaved, median_milliseconds, median_ratio
from recognition.data.loading.prefetch import Prefetcher
from recognition.distributed import rank
from recognition.errors import InputError
from recognition.train import compose_config
from recognition.training.build import build_batches, build_trainer
from recognition.training.parts import build_dataset
from recognition.training.stopping import StopRequest


@dataclass(frozen=True)
class StepTimes:
    milliseconds: float
    backbone_milliseconds: float
    floor_milliseconds: float
    time_ratio: float
    samples_per_second: float
    peak_mib: float


def measure_step(
    overrides: Sequence[str], repeats: int, device: torch.device
) -> Iterator[list[StepTimes]]:
    """The step includes loading, clipping and both updates. The backbone is just its two passes."""
    config, memory = compose_config(["data=synthetic", *overrides]), PeakMemory(device)
    dataset = build_dataset(config.data, config.backbone["image_size"])
    trainer = build_trainer(config, dataset, device)
    head, settings = trainer.head, trainer.settings
    if head is None or trainer.center_optimizer is None or config.teacher.is_used:
        raise InputError("This benchmark times the head alone. Leave out head.weight and teacher.")
    for state in trainer.center_optimizer.row_state.values():
        state.zero_()  # As late in a run, when every page has been touched.
    sampled = max(1, round(head.sample_rate * len(head.centers)))
    floor = Floor(sampled, settings.batch_size, head.embedding_dim, device)
    micro_batches = [
        trainer.blank_images(sizes[rank()]).random_() for sizes in settings.micro_batch_sizes()
    ]

    def backbone_alone() -> None:
        for images in micro_batches:
            trainer.embed(images, trainer.backbone).square().mean().backward()
        trainer.optimizer.zero_grad()

    def whole_step() -> None:
        trainer.launch(batches.take(), StopRequest())
        trainer.results()

    with closing(Prefetcher(build_batches(config, dataset, device), 0, device)) as batches:
        works = {"floor": floor, "backbone": backbone_alone, "step": whole_step}
        times = interleaved(works, repeats, device)  # type: ignore[arg-type]
    floors = [seconds * floor.correction for seconds in times["floor"]]
    bounds = [sum(pair) for pair in zip(floors, times["backbone"], strict=True)]
    found = StepTimes(
        median_milliseconds(times["step"]),
        median_milliseconds(times["backbone"]),
        median_milliseconds(floors),
        median_ratio(times["step"], bounds),
        settings.batch_size / statistics.median(times["step"]),
        memory.bytes() / 2**20,
    )
    yield [found]
