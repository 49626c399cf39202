"""The head's fused GPU kernels, in Triton. plain.py says what each computes.

Nothing is autotuned, as that would run an in-place update many times. Offsets are 64-bit, because
row × 512 overflows 32 bits at 4.2M rows. No result depends on the programs' order. Arguments that
vary are not specialised on, so that training compiles nothing that the start-up check has not.
"""

import math
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
import triton
from torch import Tensor

from recognition.head.kernels.gpu import rows as per_row
from recognition.head.kernels.gpu import samples as per_sample
from recognition.head.kernels.gpu import tiles as per_block
from recognition.head.kernels.plain import Kernels, smallest_exponent
from recognition.head.kernels.records import AdamRule, BatchLoss, LossRule, SgdRule, Targets
from recognition.head.margins import ArcFace, CombinedMargin, CosFace

_SAMPLES = 128  # for each program
_ROWS, _PRODUCT_ROWS = 64, 128


class TritonKernels(Kernels):
    name = "Triton"

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        # Below sm_80 a Triton product has no tensor cores. In fp32 it is slow or inexact, and the
        # interpreter cannot check one in bf16.
        if device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0):
            self.fused_product_dtypes = (torch.float16,)

    def unit_embeddings(
        self, embeddings: Tensor, labels: Tensor, ignore_index: int, num_classes: int
    ) -> tuple[Tensor, Tensor]:
        return _UnitEmbeddings.apply(embeddings, labels, ignore_index, num_classes, self)

    def targets(
        self,
        centers: Tensor,
        directions: Tensor,
        labels: Tensor,
        counted: Tensor,
        first_class: int,
        sub_centers: int,
    ) -> Targets:
        size, classes = len(labels), len(centers) // sub_centers
        found = Targets(
            *(labels.new_empty(size), labels.new_empty(size), torch.empty_like(directions)),
            cosines=labels.new_empty(size, dtype=torch.float64),
        )
        self.for_each_row(
            per_sample.targets_kernel,
            size,
            *(centers, directions, labels.contiguous(), counted, *vars(found).values()),
            *(first_class, classes, sub_centers),
        )
        return found

    def batch_loss(
        self, own: Tensor, shards: Tensor, norms: Tensor, counted: Tensor, rule: LossRule
    ) -> BatchLoss:
        # Not a subclass, which may have changed anything.
        if type(rule.margin) not in (CombinedMargin, ArcFace, CosFace) or rule.margin.m1 != 1:
            return super().batch_loss(own, shards, norms, counted, rule)
        return BatchLoss(
            *_AdditiveMarginLoss.apply(own, shards, norms.detach(), counted, rule, self)
        )

    def first_occurrences(
        self, positives: Tensor, draws: Tensor, num_classes: int
    ) -> tuple[Tensor, Tensor]:
        stream = draws.new_empty(length := len(positives) + len(draws))
        first_seen = draws.new_empty(num_classes + 1, dtype=torch.int32)
        is_new = torch.empty_like(stream, dtype=torch.bool)
        grid, named = (triton.cdiv(length, _SAMPLES),), {"ENTRIES": _SAMPLES}
        common = (stream, first_seen, length, num_classes)
        self.launch(
            per_sample.stream_kernel, grid, *common, positives, draws, len(positives), **named
        )
        for is_settled in (False, True):
            self.launch(
                per_sample.earliest_kernel, grid, *common, is_new, SETTLED=is_settled, **named
            )
        return stream, is_new

    def sample_gradients(
        self, of_terms: Tensor, slopes: Tensor | None, units: Tensor, scale: float, headroom: float
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        if slopes is None or not len(units):
            return super().sample_gradients(of_terms, slopes, units, scale, headroom)
        of_directions, out = torch.empty_like(units), of_terms.new_empty(of_terms.shape)
        self.for_each_row(
            per_sample.sample_gradients_kernel,
            len(units),
            *(units, slopes.contiguous(), of_terms.contiguous(), of_directions, out),
            *(float(scale), headroom),
        )
        return of_directions, out[:2], out[2].amax()

    def unit_rows(self, centers: Tensor, rows: Tensor, out: Tensor) -> None:
        self.for_each_row(per_row.unit_rows_kernel, len(rows), centers, rows, out)

    def exponentiate(
        self, cosines: Tensor, peaks: Tensor, scale: float, offset: float, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        count, samples = cosines.shape
        peaks = torch.maximum(peaks, cosines.amax(0))
        grid = (triton.cdiv(count, _ROWS), triton.cdiv(samples, _SAMPLES))
        partial_sums = cosines.new_empty((grid[0], samples))
        self.launch(
            per_block.exponentiate_kernel,
            grid,
            *(cosines, peaks, partial_sums, out, count, samples),
            *(float(scale), float(offset), smallest_exponent(torch.float32)),
            ROWS=_ROWS,
            SAMPLES=_SAMPLES,
            num_warps=8,
        )
        return peaks, partial_sums.sum(0)

    def exponentiate_product(
        self,
        units: Tensor,
        directions: Tensor,
        hidden: Tensor,
        start: int,
        peaks: Tensor,
        scale: float,
        offset: float,
        out: Tensor,
    ) -> tuple[Tensor, Tensor]:
        if units.dtype not in self.fused_product_dtypes:
            return super().exponentiate_product(
                units, directions, hidden, start, peaks, scale, offset, out
            )
        count, samples = out.shape
        grid = (triton.cdiv(samples, _SAMPLES), triton.cdiv(count, _PRODUCT_ROWS))
        block_peaks, block_sums, sums = (peaks.new_empty((grid[1], samples)) for _ in range(3))
        shape = {"ROWS": _PRODUCT_ROWS, "SAMPLES": _SAMPLES, "num_warps": 8}
        self.launch(
            per_block.product_kernel,
            grid,
            *(units, directions, hidden, peaks, block_peaks, block_sums, out),
            *(start, count, samples, float(scale), float(offset)),
            **shape,
            WIDTH=units.shape[1],
            DEPTH=32 if samples % 16 else 64,  # Unaligned stores need the registers.
        )
        peaks = block_peaks.amax(0)
        tensors = (peaks, block_peaks, block_sums, sums, out)
        self.launch(per_block.rescale_kernel, grid, *tensors, count, samples, float(scale), **shape)
        return peaks, sums.sum(0)

    def add_samples(
        self,
        gradient: Tensor,
        start: int,
        places: Tensor,
        samples: Tensor,
        directions: Tensor,
        factors: Tensor,
    ) -> None:
        tensors, size = (gradient, places, samples, directions, factors), len(places)
        self.for_each_row(per_sample.add_samples_kernel, size, *tensors, start, len(gradient), size)

    def sgd(self, rule: SgdRule, rows: Tensor, gradient: Tensor, factor: Tensor) -> None:
        self.for_each_row(
            per_row.sgd_kernel,
            len(rows),
            *(rule.centers, _bits(rule.velocity), rows, gradient, factor, self._skip(rule)),
            *(*map(float, (rule.lr, rule.momentum, rule.weight_decay)), rule.seed),
            BF16=rule.velocity.dtype == torch.bfloat16,
        )

    def adam(
        self,
        rule: AdamRule,
        rows: Tensor,
        gradient: Tensor | None,
        factor: Tensor | None,
        rate: Tensor | None,
    ) -> Tensor:
        # Outside the kernel, where a row's warps would race to count its step.
        if gradient is not None:
            rule.count_step(rows)
        steps = rule.steps[rows].double()
        corrections = 1 - torch.stack([rule.beta1**steps, rule.beta2**steps], dim=1)
        norms = rule.centers.new_empty((len(rows), 2))
        optional = [norms if value is None else value for value in (gradient, factor, rate)]
        numbers = (1 - rule.beta1, 1 - rule.beta2, rule.eps, rule.weight_decay)
        self.for_each_row(
            per_row.adam_kernel,
            len(rows),
            *(rule.centers, _bits(rule.mean), _bits(rule.square), rows, corrections.float()),
            *(*optional, self._skip(rule), norms, *map(float, numbers), rule.seed),
            ADVANCE=gradient is not None,
            APPLY=rate is not None,
            BF16=rule.mean.dtype == torch.bfloat16,
        )
        return norms

    def for_each_row(
        self, kernel: Any, count: int, matrix: Tensor, *arguments: object, **constants: bool
    ) -> None:
        """A program for each of `count` rows, which are as wide as the first argument's."""
        if not matrix.is_contiguous():
            raise ValueError("The centres must be contiguous. Fill them with copy_().")
        width = matrix.shape[1]
        block = triton.next_power_of_2(width)
        self.launch(kernel, (count,), matrix, *arguments, **constants, width=width, BLOCK=block)

    def launch(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, **named: object
    ) -> None:
        # Triton launches on the current GPU. Its interpreter takes CPU tensors.
        with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            kernel[grid](*arguments, **named)

    def _skip(self, rule: SgdRule | AdamRule) -> Tensor:
        return self._never if rule.skip is None else rule.skip

    @cached_property
    def _never(self) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device=self.device)


class _UnitEmbeddings(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        labels: Tensor,
        ignored: int,
        classes: int,
        kernels: TritonKernels,
    ) -> tuple[Tensor, Tensor]:
        embeddings, size = embeddings.contiguous(), len(labels)
        found = torch.empty_like(embeddings), labels.new_empty(size, dtype=torch.float64)
        arguments = (embeddings, labels.contiguous(), *found, ignored, classes)
        kernels.for_each_row(per_sample.unit_embeddings_kernel, size, *arguments)
        ctx.kernels = kernels
        ctx.save_for_backward(*found)
        ctx.set_materialize_grads(False)
        return found

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(
        ctx: Any, of_directions: Tensor, of_norms: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        directions, norms = ctx.saved_tensors
        out = torch.empty_like(directions)
        ctx.kernels.for_each_row(
            per_sample.embeddings_gradient_kernel,
            len(out),
            *(of_directions.contiguous(), norms if of_norms is None else of_norms.contiguous()),
            *(directions, norms, out, float(of_norms is not None)),
        )
        return out, None, None, None, None


class _AdditiveMarginLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        shards: Tensor,
        norms: Tensor,
        counted: Tensor,
        rule: LossRule,
        kernels: TritonKernels,
    ) -> tuple[Tensor, ...]:
        margin: Any = rule.margin
        size, angle = len(norms), margin.m2
        out = norms.new_empty((sum(per_sample.LOSS_ROWS), size))
        numbers = (
            *(rule.scale, rule.strength, math.cos(angle), math.sin(angle), margin.m3),
            -math.cos(angle) if margin.fallback else -math.inf,
            *(angle * math.sin(angle), not margin.straight_through),
        )
        kernels.launch(
            per_sample.loss_kernel,
            (triton.cdiv(size, _SAMPLES),),
            *(shards, norms, counted, out, size, len(shards), rule.rank),
            *map(float, numbers),
            SAMPLES=_SAMPLES,
        )
        shares, ctx.gradient, logits, losses = out.split(per_sample.LOSS_ROWS)
        means = shares.sum(1)
        others = means[1:], logits[0], losses[0]
        ctx.mark_non_differentiable(*others)
        ctx.set_materialize_grads(False)
        return means[0].to(rule.dtype, copy=True), *others

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, of_mean: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        return ctx.gradient * of_mean, None, None, None, None, None


def _bits(state: Tensor) -> Tensor:
    return state.view(torch.int16) if state.dtype == torch.bfloat16 else state
