"""The trainer's step against the backbone alone plus the floor, and the cost of a checkpoint."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recognition.backbones import build_backbone
from recognition.benchmark.head.baselines import DensePartialFC, Floor
from recognition.benchmark.measure import (
    PeakMemory,
    Row,
    interleaved,
    median_milliseconds,
    median_ratio,
    seconds_of,
)
from recognition.config import Config
from recognition.data import normalize_images
from recognition.data.loading.loader import Prefetcher
from recognition.distributed import gather_json, rank, world_size
from recognition.errors import InputError
from recognition.head import PartialFC
from recognition.jobs.composition import compose_config
from recognition.runs.checkpoints import BackgroundWriter, Checkpoints
from recognition.runs.claiming import RunPlace
from recognition.training.batches import build_batches, build_dataset
from recognition.training.build import build_trainer
from recognition.training.memory import spare_host_memory
from recognition.training.state import RunState
from recognition.training.step.trainer import StopRequest

_SETTINGS = ["data=synthetic", "data.synthetic_classes=1000000", "backbone.embedding_dim=512"]


def measure_step(
    overrides: Sequence[str], conventional: bool, repeats: int, device: torch.device
) -> Iterator[list[Row]]:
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
        works: dict[str, Callable[[], object]] = {
            "floor": floor,
            "backbone": backbone_alone,
            "step": whole_step,
        }
        if conventional:
            works["conventional"] = _conventional_step(config, head, torch.cat(micro_batches))
        times = interleaved(works, repeats, device)
    floors = [seconds * floor.correction for seconds in times["floor"]]
    bounds = [sum(pair) for pair in zip(floors, times["backbone"], strict=True)]
    found = {
        "milliseconds": median_milliseconds(times["step"]),
        "backbone_milliseconds": median_milliseconds(times["backbone"]),
        "floor_milliseconds": median_milliseconds(floors),
        "time_ratio": median_ratio(times["step"], bounds),
        "samples_per_second": settings.batch_size / statistics.median(times["step"]),
        "peak_mib": memory.bytes() / 2**20,
    }
    if conventional:
        seconds = statistics.median(times["conventional"])
        found["conventional_samples_per_second"] = settings.batch_size / seconds
        found["speedup"] = median_ratio(times["conventional"], times["step"])
    yield [found]


def _conventional_step(config: Config, like: PartialFC, images: Tensor) -> Callable[[], None]:
    """As in arcface_torch: uncompiled, with GradScaler and the dense head. It loads nothing."""
    if config.train.batch_size % world_size():
        raise InputError(f"Make train.batch_size a multiple of the {world_size()} ranks.")
    device, is_half = images.device, images.is_cuda
    backbone: nn.Module = build_backbone(**config.backbone).to(device)
    if world_size() > 1:
        backbone = DistributedDataParallel(backbone, broadcast_buffers=False)
    head = DensePartialFC(like.centers.clone(), like.shard, like.sample_rate)
    parameters = [*backbone.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(parameters, 1e-3, 0.9, weight_decay=5e-4)
    # A scale that does not overflow, as a skipped update would flatter it.
    scaler = torch.amp.GradScaler(device.type, init_scale=1, enabled=is_half)
    inputs = normalize_images(images)
    labels = torch.randint(like.num_classes, (len(images),), device=device)

    def step() -> None:
        with torch.autocast(device.type, torch.float16, enabled=is_half):
            embeddings = backbone(inputs)
        scaler.scale(head(embeddings.float(), labels)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(backbone.parameters(), 5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def measure_checkpoint(folder: Path, overrides: Sequence[str]) -> Iterator[list[Row]]:
    """Training waits for `seconds`. `lost_seconds` adds how much slower it is until all is written.

    `added_mb` is that of the rank which adds most.
    """
    device = torch.device("cpu")
    config = compose_config([*_SETTINGS, "head.sample_rate=0.01", *overrides])
    dataset = build_dataset(config.data, config.backbone["image_size"])
    with RunPlace(folder).claimed() as run:
        writer = BackgroundWriter(spare_host_memory, config.train.timeout_seconds)
        checkpoints = Checkpoints(run, {"overrides": overrides}, keep=1, writer=writer)
        is_new = checkpoints.is_new()
        if is_new:
            run.check_unused()
            run.describe("", dataset.class_names)
        state = RunState(build_trainer(config, dataset, device), config.backbone)
        centers = state.trainer.center_optimizer
        if centers:
            for rows in centers.row_state.values():
                rows.fill_(1)  # As late in a run, when every page has been touched.
        works: dict[str, Any] = {"resume": checkpoints.resume}
        if is_new:
            works = {"save": checkpoints.save, "reserving memory": checkpoints.prepare}
            works["background save"] = partial(checkpoints.save, background=True)
        with closing(build_batches(config, dataset, device).starting_at(0)) as batches:
            step = partial(state.trainer.step, next(batches), StopRequest())
        usual = statistics.median(seconds_of(step, device) for _ in range(9 if is_new else 1))
        results = []
        for name, work in works.items():
            memory, delays = PeakMemory(device), []
            seconds = seconds_of(partial(work, state), device)
            while any(gather_json(writer.is_busy)):
                delays.append(seconds_of(step, device) - usual)
            checkpoints.wait()
            added = max(gather_json(memory.bytes())) / 1e6
            row = {"work": name, "seconds": seconds, "lost_seconds": seconds + sum(delays)}
            results.append(row | {"added_mb": added})
            seconds_of(step, device)
        yield results
