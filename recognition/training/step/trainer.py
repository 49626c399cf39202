"""One optimizer step: micro-batches through backbone and head, one decision, one update.

A GPU's host runs ahead of it. The optimizers learn on the device whether to skip a step, and the
host reads a step's result during the next.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from recognition.backbones import Backbone
from recognition.data import Batch
from recognition.data.images import model_input
from recognition.distributed import balanced_shard, derive_seed, rank, timing_waits, world_size
from recognition.head import CenterOptimizer
from recognition.optim import Lamb, Schedule
from recognition.training.compiling import compiled_if_alike, compiler_settings
from recognition.training.losses.weighted_sum import Losses, MicroBatch
from recognition.training.step.guard import Notices, Statistics, StepGuard, Verdict
from recognition.training.step.network import under_ddp
from recognition.training.step.results import Evidence, StepResult
from recognition.training.step.stopwatch import WAITING, Stopwatch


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


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it reads `found_inf`, as fused optimizers do. For any other, the host must wait."""
    return isinstance(optimizer, Lamb | CenterOptimizer) or bool(optimizer.defaults.get("fused"))


class _Launched(NamedTuple):
    step: int
    lr: float
    verdict: Verdict
    evidence: list[Evidence]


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
        self.was_skipped = torch.zeros((), dtype=torch.bool, device=self.device)  # the latest step
        self._sizes = settings.micro_batch_sizes()
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        self._statistics = Statistics([*backbone.buffers(), *losses.buffers()], self.device)
        self._unread: deque[_Launched] = deque()
        self._results: list[StepResult] = []
        self._ddp = under_ddp(backbone, self.device) if world_size() > 1 else None
        self._network: Any = self._ddp or backbone
        if settings.compile:
            self._compile()
        if self._ddp:
            # The first layer's gradient comes last. After it, DDP only waits for the other ranks.
            first = next(weight for weight in backbone.parameters() if weight.requires_grad)
            first.register_post_accumulate_grad_hook(lambda _: self.stopwatch.begin(WAITING))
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
        with timing_waits(self.stopwatch.waiting):
            values, evidence = self._accumulate_gradients(used, step < self.settings.frozen_steps)
            values["gradient_norm"] = self._unscale_and_clip()
            checked = [centers.unscale(self.guard.scale)] if centers else []
            notices = Notices(
                unreadable=len(used.unreadable),
                stop_signal=stop.number,
                wants_save=wants_save,
                lacks_batch=batch is None,
            )
            verdict = Verdict(values, [*checked, self._statistics.largest()], notices)
            self.was_skipped = verdict.failed
            self._update(unless=verdict.failed)
        self.stopwatch.begin(None)
        self.steps_done += 1
        lr = self.optimizer.defaults["lr"] * self.schedule(step)
        self._unread.append(_Launched(step + 1, lr, verdict, evidence))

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
            if optimizer is None:
                continue
            self.stopwatch.begin(part)
            with record_function(f"{part} update"):
                if skips_on_device(optimizer):
                    optimizer.found_inf = skip  # type: ignore[attr-defined]
                    optimizer.step()
                elif not unless:
                    optimizer.step()
            optimizer.zero_grad()

    def _blank_batch(self) -> Batch:
        count = sum(sizes[rank()] for sizes in self._sizes)
        extra = sum(sizes[rank()] for sizes in self.settings.micro_batch_sizes(extra=True))
        return Batch(
            images=self.blank_images(count),
            labels=torch.zeros(count, dtype=torch.int64, device=self.device),
            indices=torch.zeros(count, dtype=torch.int64, device="cpu"),
            unreadable=[],
            extra_images=self.blank_images(extra) if extra else None,
        )

    def _accumulate_gradients(
        self, batch: Batch, frozen: bool
    ) -> tuple[dict[str, Tensor], list[Evidence]]:
        """The means of the losses' values over the micro-batches, and what each has left."""
        with record_function("data"):
            parts = self.micro_batches(batch)
        if self.backbone.training == frozen:
            self.backbone.train(not frozen)
        if self.settings.cuda_graphs and len(parts) > 1 and not frozen:
            # Or the first gradients would be the graph's own memory, which a replay overwrites.
            for weight in self.backbone.parameters():
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        means: dict[str, Any] = {}
        evidence = []
        for part in parts:
            with self._syncing(part is parts[-1]):
                embeddings, values = self._passes(part, frozen)
            for name, value in values.items():
                means[name] = means.get(name, 0) + value
            evidence.append(Evidence(part.indices, embeddings, self._own_losses(part), values))
        return means, evidence

    def _passes(self, part: MicroBatch, frozen: bool) -> tuple[Tensor, dict[str, Tensor]]:
        """Forward and backward. Returns the embeddings and the losses' values."""
        self.stopwatch.begin("backbone")
        with torch.set_grad_enabled(not frozen), record_function("backbone"):
            embeddings = self.embed(part.images, self.backbone if frozen else self._network)
        # Two backward passes, so that the head's time can be told from the backbone's.
        cut = embeddings.detach().clone() if self.settings.cuda_graphs else embeddings.detach()
        cut.requires_grad_(not frozen)
        with record_function("head"):
            values = self.losses(part, cut, self.stopwatch.begin)
            self.stopwatch.begin("head" if self.head else "backbone")
            if self.guard.is_dynamic:
                # The scale follows from the last step. The GPU has this forward pass to do.
                self._read_results(0)
            (values["loss"] * self.guard.scale).backward()
        self.stopwatch.begin("backbone")
        if not frozen:
            with record_function("backbone"):
                embeddings.backward(cut.grad)
            self.stopwatch.begin("backbone")
        return cut.detach(), {name: value.detach() for name, value in values.items()}

    def _own_losses(self, part: MicroBatch) -> Tensor | None:
        if self.head is None:
            return None
        start = sum(part.sizes[: rank()])
        return self.head.sample_losses[start : start + part.sizes[rank()]]

    def micro_batches(self, batch: Batch) -> list[MicroBatch]:
        """On the device, and augmented."""
        changed = batch.on(self.device)
        images = self._split(changed.images, changed.extra_images)
        labels = self._split(changed.labels)
        indices = batch.indices.split([len(part) for part in labels])
        originals = None
        if any(term.takes_originals for term in self.losses.terms):
            originals = self._split(batch.images, batch.extra_images)
        return [
            MicroBatch(
                images=images[i],
                labels=nn.functional.pad(labels[i], (0, len(images[i]) - len(labels[i])), value=-1),
                indices=indices[i],
                originals=originals[i] if originals else None,
                sizes=sizes,
                labelled_in_step=self.settings.batch_size,
                extra_in_step=self.settings.extra_batch_size,
                step=self.steps_done,
            )
            for i, sizes in enumerate(self._sizes)
        ]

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
            launched = self._unread.popleft()
            values, is_skipped, told = launched.verdict.outcome()
            has_failed = False
            if told.lacks_batch:
                self.steps_done -= 1
            elif is_skipped:
                is_finite, limit = math.isfinite(values["loss"]), self.settings.max_skipped_steps
                has_failed = self.guard.after_skip(is_finite, launched.step, limit)
            else:
                self.guard.after_update()
            result = StepResult(
                step=launched.step,
                values={} if is_skipped else values,
                lr=launched.lr,
                seconds=self.stopwatch.collect(),
                unreadable=told.unreadable,
                stop_signal=told.stop_signal,
                wants_save=told.wants_save > 0,
                has_failed=has_failed,
                abandoned=told.lacks_batch > 0,
                evidence=launched.evidence,
            )
            self._results.append(result)

    def _syncing(self, is_last: bool) -> AbstractContextManager[None]:
        return nullcontext() if is_last or self._ddp is None else self._ddp.no_sync()

    def _compile(self) -> None:
        def try_pass(network: Any, images: Tensor) -> list[Tensor]:
            with self.trial(), self._syncing(is_last=False):
                torch.manual_seed(0)
                embeddings = self.embed(images, network)
                (embeddings.sin().mean() * self.guard.scale).backward()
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
        self.stopwatch.begin(None)
