"""One optimizer step: micro-batches through backbone and head, one decision, one update.

A GPU's host runs ahead of it. The optimizers learn on the device whether to skip a step, and the
host reads a step's result during the next.
"""

import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from recognition.backbones import Backbone
from recognition.data import Batch
from recognition.data.images import model_input
from recognition.distributed import balanced_shard, derive_seed, rank, world_size
from recognition.head import CenterOptimizer
from recognition.optim import Schedule
from recognition.training.step.average import Average
from recognition.training.step.guard import Notices, Statistics, StepGuard, Verdict
from recognition.training.step.losses import Losses, MicroBatch
from recognition.training.step.network import compiled_if_alike, compiler_settings, under_ddp

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepSettings:
    batch_size: int  # over all ranks and micro-batches
    seed: int = 0
    accumulate: int = 1
    clip_norm: float | None = None
    dtype: torch.dtype = torch.float32
    channels_last: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    frozen_steps: int = 0
    max_skipped_steps: int = 20
    average: float | None = None  # the decay of the weights' moving average
    extra_batch_size: int = 0  # unlabelled images beside the batch
    lag: int = 0  # how many steps the host may launch beyond the last result that it has read

    def micro_batch_sizes(self, extra: bool = False) -> list[list[int]]:
        """For each micro-batch, every rank's number of labelled or of extra images."""
        ranks, count = world_size(), self.accumulate
        total = self.extra_batch_size if extra else self.batch_size
        shares = [len(balanced_shard(total, ranks, place)) for place in range(ranks)]
        return [[len(balanced_shard(share, count, i)) for share in shares] for i in range(count)]


@dataclass
class StopRequest:
    number: int = 0  # the first signal's, or 0
    since: float = 0.0


class Stopwatch:
    """`lap(part)` gives `part` the time since the last lap."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type != "cpu"
        self._marks: deque[tuple[str | None, Any]] = deque()

    def lap(self, part: str | None) -> None:
        """With None, the time counts for no part."""
        mark: Any = time.perf_counter()
        if self._on_gpu:
            mark = torch.cuda.Event(enable_timing=True)
            mark.record()
        self._marks.append((part, mark))

    def collect(self) -> dict[str, float]:
        """Seconds by part, for the laps that the device has finished since the last call."""
        seconds: dict[str, float] = defaultdict(float)
        while len(self._marks) > 1 and (not self._on_gpu or self._marks[1][1].query()):
            (_, start), (part, end) = self._marks.popleft(), self._marks[0]
            if part is not None:
                seconds[part] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return seconds


@dataclass
class StepResult:
    """All but `seconds` is the same on every rank."""

    values: dict[str, float]  # empty if the step was skipped
    lr: float
    seconds: dict[str, float]
    unreadable: int
    stop_signal: int
    wants_save: bool = False
    abandoned: bool = False  # a rank had no batch, so the step changed nothing and does not count


class Trainer:
    """Without a head in `losses`, there is no `center_optimizer` either."""

    def __init__(
        self,
        backbone: Backbone,
        losses: Losses,
        optimizer: torch.optim.Optimizer,
        center_optimizer: CenterOptimizer | None,
        schedule: Schedule,
        settings: StepSettings,
    ) -> None:
        self.backbone, self.losses, self.head = backbone, losses, losses.head
        self.schedule, self.settings = schedule, settings
        self.optimizer, self.center_optimizer = optimizer, center_optimizer
        self.device = next(backbone.parameters()).device
        self.steps_done = 0
        self.guard = StepGuard.for_fp16() if settings.dtype == torch.float16 else StepGuard()
        self.stopwatch = Stopwatch(self.device)
        self.average = Average(backbone, settings.average) if settings.average else None
        self._sizes = settings.micro_batch_sizes()
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        buffers = [*backbone.buffers(), *(self.head.margin.buffers() if self.head else [])]
        buffers += [*losses.trained.buffers(), *losses.pairs.buffers()]
        self._statistics = Statistics(buffers, self.device)
        self._unread: deque[tuple[int, float, Verdict]] = deque()  # with step and rate
        self._results: list[StepResult] = []
        self._ddp = under_ddp(backbone, self.device) if world_size() > 1 else None
        self._network: Any = self._ddp or backbone
        if settings.compile:
            self._compile()
        if world_size() > 2:
            self._settle_buckets()

    def step(self, batch: Batch, stop: StopRequest) -> StepResult:
        """Take a step, and wait for its result."""
        self.launch(batch, stop)
        return self.results(wait=True)[-1]

    def launch(self, batch: Batch | None, stop: StopRequest, wants_save: bool = False) -> None:
        """Queue a step. A rank without a batch goes through the motions, and all abandon it."""
        step, centers = self.steps_done, self.center_optimizer
        self._set_up(step)
        used = batch or self._blank_batch()
        values = self._accumulate_gradients(used, frozen=step < self.settings.frozen_steps)
        values["gradient_norm"] = self._unscale_and_clip()
        checked = [centers.unscale(self.guard.scale)] if centers else []
        notices = Notices(len(used.unreadable), stop.number, wants_save, batch is None)
        verdict = Verdict(values, [*checked, self._statistics.largest()], notices)
        self._update(unless=verdict.failed)
        if self.average:
            self.average.update(step, unless=verdict.failed)
        self.steps_done += 1
        self._unread.append((step + 1, self.optimizer.param_groups[0]["lr"], verdict))

    def results(self, wait: bool = False) -> list[StepResult]:
        """Those not yet given: with `wait` up to the latest step, and else `lag` steps short.

        The state is fit to be saved only after waiting.
        """
        self._read_results(0 if wait else self.settings.lag)
        results, self._results = self._results, []
        return results

    def embed(self, images: Tensor, network: Any) -> Tensor:
        """uint8 images on the device in, fp32 embeddings out, in the training precision."""
        if self.settings.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        dtype = self.settings.dtype
        with (
            torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32),
            compiler_settings() if self.settings.compile else nullcontext(),
        ):
            return network(model_input(images, self.backbone.image_size)).float()

    def averaged(self, batches: Iterable[Batch]) -> Backbone:
        """A backbone with the averaged weights, and the statistics that they give these batches."""
        assert self.average is not None
        images = (part.images for batch in batches for part in self._micro_batches(batch))
        return self.average.network(images, self.embed)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Leave no trace of the passes in the block."""
        self._statistics.save()
        yield
        self._statistics.restore()
        self.optimizer.zero_grad()

    def blank_images(self, count: int) -> Tensor:
        size = self.backbone.image_size
        return torch.zeros((count, 3, size, size), dtype=torch.uint8, device=self.device)

    def _set_up(self, step: int) -> None:
        """All that is random or scheduled follows from the step alone."""
        seed = derive_seed(self.settings.seed, "dropout", step, rank())
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * self.schedule(step)
        if self.head and (centers := self.center_optimizer):
            self.head.calls = step * self.settings.accumulate
            centers.set_rate(centers.defaults["lr"] * self.schedule(step))
        self._statistics.save()

    def _update(self, unless: Tensor) -> None:
        self._statistics.restore(unless)
        skip = unless.float()
        for optimizer, part in ((self.optimizer, "backbone"), (self.center_optimizer, "head")):
            if optimizer is not None:
                optimizer.found_inf = skip  # type: ignore[attr-defined]
                with record_function(f"{part} update"):
                    optimizer.step()
                optimizer.zero_grad()
                self.stopwatch.lap(part)

    def _blank_batch(self) -> Batch:
        count, extra = (
            sum(sizes[rank()] for sizes in self.settings.micro_batch_sizes(is_extra))
            for is_extra in (False, True)
        )
        labels = torch.zeros(count, dtype=torch.int64, device=self.device)
        extra_images = self.blank_images(extra) if extra else None
        return Batch(self.blank_images(count), labels, labels, [], extra_images)

    def _accumulate_gradients(self, batch: Batch, frozen: bool) -> dict[str, Tensor]:
        """The means of the losses' values over the micro-batches."""
        with record_function("data"):
            parts = self._micro_batches(batch)
        self.stopwatch.lap("data")
        if self.backbone.training == frozen:
            self.backbone.train(not frozen)
        means: dict[str, Any] = {}
        for part in parts:
            with self._syncing(part is parts[-1]):
                with torch.set_grad_enabled(not frozen), record_function("backbone"):
                    embeddings = self.embed(part.images, self.backbone if frozen else self._network)
                self.stopwatch.lap("backbone")
                # Two backward passes, so that the head's time can be told from the backbone's.
                cut = embeddings.detach().requires_grad_(not frozen)
                with record_function("head"):
                    values = self.losses(part, cut, self.stopwatch.lap)
                    if self.guard.is_dynamic:
                        # The scale follows from the last step. The GPU has this forward pass to do.
                        self._read_results(0)
                    (values["loss"] * self.guard.scale).backward()
                self.stopwatch.lap("head" if self.head else "backbone")
                if not frozen:
                    with record_function("backbone"):
                        embeddings.backward(cut.grad)
            for name, value in values.items():
                means[name] = means.get(name, 0) + value.detach()
        return means

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        changed = batch.on(self.device)
        images = self._split(changed.images, changed.extra_images)
        labels = [
            nn.functional.pad(part, (0, len(whole) - len(part)), value=-1)
            for part, whole in zip(self._split(changed.labels), images, strict=True)
        ]
        originals: list[Any] = [None] * len(images)
        if any(term.takes_originals for term in self.losses.others):
            originals = self._split(batch.images, batch.extra_images)
        totals = self.settings.batch_size, self.settings.extra_batch_size
        parts = zip(images, labels, self._sizes, originals, strict=True)
        return [MicroBatch(*part[:3], *totals, part[3]) for part in parts]

    def _split(self, labelled: Tensor, extra: Tensor | None = None) -> list[Tensor]:
        """This rank's part of each micro-batch, on the device."""

        def split(tensor: Tensor, sizes: list[list[int]]) -> list[Tensor]:
            moved = tensor.to(self.device, non_blocking=True)
            return list(moved.split([of_ranks[rank()] for of_ranks in sizes]))

        parts = split(labelled, self._sizes)
        if extra is not None:
            extras = split(extra, self.settings.micro_batch_sizes(extra=True))
            parts = list(map(torch.cat, zip(parts, extras, strict=True)))
        if self.settings.channels_last and labelled.dim() == 4:  # The loss terms get them so too.
            parts = [part.contiguous(memory_format=torch.channels_last) for part in parts]
        return parts

    def _unscale_and_clip(self) -> Tensor:
        """The gradient's norm before clipping, without the centres'."""
        gradients = [p.grad for p in self.backbone.parameters() if p.grad is not None]
        gradients += self.losses.shared_gradients()
        scale, limit = self.guard.scale, self.settings.clip_norm
        if not gradients:
            return torch.zeros((), device=self.device)
        norm = nn.utils.get_total_norm(gradients) / scale
        if limit or scale != 1:
            factor = (limit / (norm + 1e-6)).clamp(max=1) if limit else torch.ones_like(norm)
            torch._foreach_mul_(gradients, factor / scale)
        return norm

    def _read_results(self, leave: int) -> None:
        while len(self._unread) > leave:
            step, lr, verdict = self._unread.popleft()
            values, failed, told = verdict.outcome()
            if told.lacks_batch:
                self.steps_done -= 1
            elif not failed:
                self.guard.after_update()
            elif self.guard.after_skip(
                math.isfinite(values["loss"]), step, self.settings.max_skipped_steps
            ):
                logger.warning(f"Step {step} is skipped: its loss or gradient is not finite.")
            result = StepResult(
                {} if failed else values,
                lr,
                self.stopwatch.collect(),
                told.unreadable,
                told.stop_signal,
                wants_save=told.wants_save > 0,
                abandoned=told.lacks_batch > 0,
            )
            self._results.append(result)

    def _syncing(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last or self._ddp is None else self._ddp.no_sync()

    def _compile(self) -> None:
        def try_pass(network: Any, images: Tensor) -> list[Tensor]:
            with self.trial(), self._syncing(is_last=False):
                torch.manual_seed(0)
                embeddings = self.embed(images, network)
                embeddings.sin().mean().backward()
                gradients = [
                    p.grad.flatten() for p in self.backbone.parameters() if p.grad is not None
                ]
                return [embeddings.detach().clone(), torch.cat(gradients)]

        # At the size of a step's first pass, so that this is the only compilation.
        count = sum(self.settings.micro_batch_sizes(extra)[0][rank()] for extra in (False, True))
        images = self.blank_images(count).random_(256)
        plain, graphs = self._network, self.settings.cuda_graphs
        self._network = compiled_if_alike(plain, try_pass, images, graphs)
        self.settings = replace(self.settings, compile=self._network is not plain)

    def _settle_buckets(self) -> None:
        """DDP regroups its buckets after a first backward pass.

        With over two ranks that reorders its sums, so a resumed run would round differently.
        """
        with self.trial():
            self.embed(self.blank_images(self._sizes[0][rank()]), self._network).sum().backward()
