"""One optimizer step: micro-batches through backbone and head, one decision, one update."""

import inspect
import logging
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recognition.backbones import Backbone
from recognition.data import Batch
from recognition.data.images import model_input
from recognition.distributed import all_reduce, balanced_shard, rank, world_size
from recognition.head import CenterOptimizer
from recognition.optim import Schedule
from recognition.seeding import derive_seed
from recognition.training.step.guard import StepGuard
from recognition.training.step.losses import Losses, MicroBatch
from recognition.training.step.stopwatch import Stopwatch
from recognition.training.stopping import StopRequest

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
    frozen_steps: int = 0
    max_skipped_steps: int = 20
    extra_batch_size: int = 0  # unlabelled images beside the batch

    def micro_batch_sizes(self, extra: bool = False) -> list[list[int]]:
        """For each micro-batch, every rank's number of labelled or of extra images."""
        ranks, count = world_size(), self.accumulate
        total = self.extra_batch_size if extra else self.batch_size
        shares = [len(balanced_shard(total, ranks, own)) for own in range(ranks)]
        return [[len(balanced_shard(share, count, i)) for share in shares] for i in range(count)]


@dataclass
class StepResult:
    """All but `seconds` is the same on every rank."""

    values: dict[str, float]  # empty if the step was skipped
    lr: float
    seconds: dict[str, float]
    unreadable: int
    stop_signal: int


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
        self._sizes = settings.micro_batch_sizes()
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        self._statistics = [*backbone.buffers(), *(self.head.margin.buffers() if self.head else [])]
        self._saved_statistics = [buffer.clone() for buffer in self._statistics]
        self._ddp = _under_ddp(backbone, self.device) if world_size() > 1 else None
        network = self._ddp or backbone
        self._network: Any = torch.compile(network) if settings.compile else network
        if world_size() > 2:
            self._settle_buckets()

    def step(self, batch: Batch, stop: StopRequest) -> StepResult:
        step, centers = self.steps_done, self.center_optimizer
        self._seed_dropout(step)
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * self.schedule(step)
        if self.head and centers:
            self.head.calls = step * self.settings.accumulate
            centers.set_rate(centers.defaults["lr"] * self.schedule(step))
        _copy(self._saved_statistics, self._statistics)

        values = self._accumulate_gradients(batch, frozen=step < self.settings.frozen_steps)
        values["gradient_norm"] = self._unscale_and_clip()
        checked = [
            *([centers.unscale(self.guard.scale)] if centers else []),
            self._largest_statistic(),
        ]
        numbers, failed, unreadable, stop_signal = _agree(
            values, checked, len(batch.unreadable), stop
        )
        self.stopwatch.lap("backbone")

        self.steps_done += 1
        if failed:
            self._skip(loss_is_finite=math.isfinite(numbers["loss"]))
        else:
            self.optimizer.step()
            self.stopwatch.lap("backbone")
            if centers:
                centers.step()
                self.stopwatch.lap("head")
            self.guard.after_update()
        self.optimizer.zero_grad()
        if centers:
            centers.zero_grad()
        seconds, lr = self.stopwatch.collect(), self.optimizer.param_groups[0]["lr"]
        return StepResult({} if failed else numbers, lr, seconds, unreadable, stop_signal)

    def embed(self, images: Tensor, network: Any) -> Tensor:
        """uint8 images on the device in, fp32 embeddings out, in the training precision."""
        if self.settings.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        dtype = self.settings.dtype
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            return network(model_input(images, self.backbone.image_size)).float()

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Leave no trace of the passes in the block."""
        _copy(self._saved_statistics, self._statistics)
        yield
        _copy(self._statistics, self._saved_statistics)
        self.optimizer.zero_grad()

    def blank_images(self, count: int) -> Tensor:
        size = self.backbone.image_size
        return torch.zeros((count, 3, size, size), dtype=torch.uint8, device=self.device)

    def _accumulate_gradients(self, batch: Batch, frozen: bool) -> dict[str, Tensor]:
        """The means of the losses' values over the micro-batches."""
        parts = self._micro_batches(batch)
        self.stopwatch.lap("data")
        if self.backbone.training == frozen:
            self.backbone.train(not frozen)
        means: dict[str, Any] = {}
        for part in parts:
            with self._syncing(part is parts[-1]):
                with torch.set_grad_enabled(not frozen):
                    embeddings = self.embed(part.images, self.backbone if frozen else self._network)
                self.stopwatch.lap("backbone")
                # Two backward passes, so that the head's time can be told from the backbone's.
                cut = embeddings.detach().requires_grad_(not frozen)
                values = self.losses(part, cut, self.stopwatch.lap)
                (values["loss"] * self.guard.scale).backward()
                self.stopwatch.lap("head" if self.head else "backbone")
                if not frozen:
                    embeddings.backward(cut.grad)
            for name, value in values.items():
                means[name] = means.get(name, 0) + value.detach()
        return means

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        def split(tensor: Tensor, sizes: list[list[int]]) -> list[Tensor]:
            return list(tensor.to(self.device, non_blocking=True).split([n[rank()] for n in sizes]))

        images, labels = split(batch.images, self._sizes), split(batch.labels, self._sizes)
        if batch.extra_images is not None:
            extra_sizes = self.settings.micro_batch_sizes(extra=True)
            for index, extra in enumerate(split(batch.extra_images, extra_sizes)):
                images[index] = torch.cat([images[index], extra])
                labels[index] = nn.functional.pad(labels[index], (0, len(extra)), value=-1)
        if self.settings.channels_last:  # Here already, so that the loss terms get them so too.
            images = [own.contiguous(memory_format=torch.channels_last) for own in images]
        totals = self.settings.batch_size, self.settings.extra_batch_size
        return [MicroBatch(*own, *totals) for own in zip(images, labels, self._sizes, strict=True)]

    def _unscale_and_clip(self) -> Tensor:
        """The backbone's gradient norm before clipping."""
        gradients = [p.grad for p in self.backbone.parameters() if p.grad is not None]
        scale, limit = self.guard.scale, self.settings.clip_norm
        if not gradients:
            return torch.zeros((), device=self.device)
        norm = nn.utils.get_total_norm(gradients) / scale
        if limit or scale != 1:
            factor = (limit / (norm + 1e-6)).clamp(max=1) if limit else torch.ones_like(norm)
            torch._foreach_mul_(gradients, factor / scale)
        return norm

    def _largest_statistic(self) -> Tensor:
        floats = [buffer for buffer in self._statistics if buffer.is_floating_point()]
        return nn.utils.get_total_norm(floats, math.inf).to(self.device)

    def _skip(self, loss_is_finite: bool) -> None:
        _copy(self._statistics, self._saved_statistics)
        if self.guard.after_skip(loss_is_finite, self.steps_done, self.settings.max_skipped_steps):
            logger.warning(
                f"Step {self.steps_done} is skipped: its loss or gradient is not finite."
            )

    def _seed_dropout(self, step: int) -> None:
        seed = derive_seed(self.settings.seed, "dropout", step, rank())
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _syncing(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last or self._ddp is None else self._ddp.no_sync()

    def _settle_buckets(self) -> None:
        """DDP regroups its buckets after a first backward pass.

        With over two ranks that reorders its sums, so a resumed run would round differently.
        """
        with self.trial():
            self.embed(self.blank_images(self._sizes[0][rank()]), self._network).sum().backward()


def _agree(
    values: dict[str, Tensor], checked: list[Tensor], unreadable: int, stop: StopRequest
) -> tuple[dict[str, float], bool, int, int]:
    """The step's one wait for the device: (means, failed, unreadable images, stop signal).

    The step has failed if any rank has a value or a `checked` scalar that is not finite.
    """
    numbers = torch.stack([value.double() for value in (*checked, *values.values())])
    own_signal = stop.number
    counts = [numbers.new_full((1,), count) for count in (unreadable, own_signal > 0, own_signal)]
    *sums, unreadable_in_all, stopping, signals = all_reduce(torch.cat([numbers, *counts])).tolist()
    means = {
        name: own / world_size() for name, own in zip(values, sums[len(checked) :], strict=True)
    }
    # If ranks got different signals, any will do for the exit status.
    stop_signal = round(signals / stopping) if stopping else 0
    return means, not all(map(math.isfinite, sums)), int(unreadable_in_all), stop_signal


def _under_ddp(backbone: nn.Module, device: torch.device) -> DistributedDataParallel:
    # BatchNorm statistics stay per rank. PyTorch has renamed the argument that says so.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(
        backbone,
        [device] if device.type == "cuda" else None,
        gradient_as_bucket_view=True,
        **options,
    )


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    # A multi-tensor copy is one GPU launch only if the dtypes are alike.
    for dtype in {target.dtype for target in targets}:
        alike = [pair for pair in zip(targets, sources, strict=True) if pair[0].dtype == dtype]
        torch._foreach_copy_([target for target, _ in alike], [source for _, source in alike])
