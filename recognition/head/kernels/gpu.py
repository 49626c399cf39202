"""The head's fused GPU kernels, in Triton. plain.py says what each computes.

Nothing is autotuned, as that would run an in-place update many times. Offsets are 64-bit, because
row × 512 overflows 32 bits at 4.2M rows. No two programs write the same place.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from recognition.head.kernels.plain import AdamRule, Kernels, SgdRule, smallest_exponent

_ROWS_PER_PROGRAM = 64
_SAMPLES_PER_PROGRAM = 128


@triton.jit
def _norm(weights: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.sqrt(tl.sum(weights * weights)), 1e-12)


@triton.jit
def _through_norm(gradient: tl.tensor, factor: tl.tensor, weights: tl.tensor) -> tl.tensor:
    norm = _norm(weights)
    return (gradient - weights * (tl.sum(weights * gradient) / (norm * norm))) * (factor / norm)


@triton.jit
def _load_state(
    state: tl.tensor, at: tl.tensor, inside: tl.tensor, BF16: tl.constexpr
) -> tl.tensor:
    """bf16 state is passed as int16, so that the interpreter and a GPU do the same to it."""
    values = tl.load(state + at, inside, other=0)
    if BF16:
        values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return values


@triton.jit
def _store_state(
    state: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    values: tl.tensor,
    seed: tl.tensor,
    BF16: tl.constexpr,
) -> None:
    if BF16:
        noise = (at + seed).to(tl.uint32) * 0x2C1B3C6D
        noise = (noise ^ (noise >> 15)) * 0x297A2D39
        bits = (values.to(tl.uint32, bitcast=True) + (noise >> 16)) >> 16
        tl.store(state + at, bits.to(tl.int16), inside)
    else:
        tl.store(state + at, values, inside)


@triton.jit
def unit_rows_kernel(
    centers: tl.tensor, rows: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    weights = tl.load(centers + tl.load(rows + place) * width + columns, inside, other=0.0)
    units = weights / _norm(weights)
    tl.store(out + place * width + columns, units.to(out.dtype.element_ty), inside)


@triton.jit
def exponentiate_kernel(
    cosines: tl.tensor,
    peaks: tl.tensor,
    partial_sums: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    samples: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    lowest: tl.tensor,
    ROWS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64)
    rows = block * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * SAMPLES + tl.arange(0, SAMPLES)
    inside = (rows[:, None] < count) & (columns[None, :] < samples)
    at = rows[:, None] * samples + columns[None, :]
    peak = tl.load(peaks + columns, columns < samples, other=0.0)
    exponents = scale * (tl.load(cosines + at, inside, other=float("-inf")) - peak[None, :])
    exponents += offset
    values = tl.where(exponents < lowest, 0.0, tl.exp(exponents))
    tl.store(out + at, values.to(out.dtype.element_ty), inside)
    tl.store(partial_sums + block * samples + columns, tl.sum(values, 0), columns < samples)


@triton.jit(do_not_specialize=["seed"])
def sgd_kernel(
    centers: tl.tensor,
    velocity: tl.tensor,
    rows: tl.tensor,
    gradient: tl.tensor,
    factor: tl.tensor,
    width: tl.tensor,
    lr: tl.tensor,
    momentum: tl.tensor,
    decay: tl.tensor,
    seed: tl.tensor,
    BF16: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = tl.load(rows + place) * width + columns, columns < width
    weights = tl.load(centers + at, inside, other=0.0)
    slope = tl.load(gradient + place * width + columns, inside, other=0.0)
    moved = _through_norm(slope, tl.load(factor), weights) + decay * weights
    moved += momentum * _load_state(velocity, at, inside, BF16)
    _store_state(velocity, at, inside, moved, seed, BF16)
    tl.store(centers + at, weights - lr * moved, inside)


@triton.jit(do_not_specialize=["seed"])
def adam_kernel(
    centers: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    rows: tl.tensor,
    corrections: tl.tensor,
    gradient: tl.tensor,
    factor: tl.tensor,
    rate: tl.tensor,
    norms: tl.tensor,
    width: tl.tensor,
    new1: tl.tensor,
    new2: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    seed: tl.tensor,
    ADVANCE: tl.constexpr,
    APPLY: tl.constexpr,
    BF16: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = tl.load(rows + place) * width + columns, columns < width
    weights = tl.load(centers + at, inside, other=0.0)
    mean, square = _load_state(means, at, inside, BF16), _load_state(squares, at, inside, BF16)
    if ADVANCE:
        slope = tl.load(gradient + place * width + columns, inside, other=0.0)
        slope = _through_norm(slope, tl.load(factor), weights)
        mean += new1 * (slope - mean)
        square += new2 * (slope * slope - square)
        _store_state(means, at, inside, mean, seed, BF16)
        _store_state(squares, at, inside, square, -1 - seed, BF16)
    spread = tl.sqrt(square / tl.load(corrections + 2 * place + 1)) + eps
    update = mean / tl.load(corrections + 2 * place) / spread + decay * weights
    tl.store(norms + 2 * place, tl.sum(weights * weights))
    tl.store(norms + 2 * place + 1, tl.sum(update * update))
    if APPLY:
        tl.store(centers + at, weights - tl.load(rate) * update, inside)


class TritonKernels(Kernels):
    name = "Triton"

    def unit_rows(self, centers: Tensor, rows: Tensor, out: Tensor) -> None:
        self._for_each_row(unit_rows_kernel, rows, centers, rows, out, out.shape[1])

    def exponentiate(
        self, cosines: Tensor, peaks: Tensor, scale: float, offset: float, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        count, samples = cosines.shape
        peaks = torch.maximum(peaks, cosines.amax(0))
        grid = (triton.cdiv(count, _ROWS_PER_PROGRAM), triton.cdiv(samples, _SAMPLES_PER_PROGRAM))
        partial_sums = cosines.new_empty((grid[0], samples))
        with self._on_device():
            exponentiate_kernel[grid](
                *(cosines, peaks, partial_sums, out, count, samples),
                *(float(scale), float(offset), smallest_exponent(torch.float32)),
                ROWS=_ROWS_PER_PROGRAM,
                SAMPLES=_SAMPLES_PER_PROGRAM,
                num_warps=8,
            )
        return peaks, partial_sums.sum(0)

    def sgd(self, rule: SgdRule, rows: Tensor, gradient: Tensor, factor: Tensor) -> None:
        self._for_each_row(
            sgd_kernel,
            rows,
            *(rule.centers, _bits(rule.velocity), rows, gradient, factor, gradient.shape[1]),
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
            rule.steps[rows] += 1
        steps = rule.steps[rows].double()
        corrections = 1 - torch.stack([rule.beta1**steps, rule.beta2**steps], dim=1)
        norms = rule.centers.new_empty((len(rows), 2))
        optional = [norms if value is None else value for value in (gradient, factor, rate)]
        numbers = (1 - rule.beta1, 1 - rule.beta2, rule.eps, rule.weight_decay)
        self._for_each_row(
            adam_kernel,
            rows,
            *(rule.centers, _bits(rule.mean), _bits(rule.square), rows, corrections.float()),
            *(*optional, norms, rule.centers.shape[1], *map(float, numbers), rule.seed),
            ADVANCE=gradient is not None,
            APPLY=rate is not None,
            BF16=rule.mean.dtype == torch.bfloat16,
        )
        return norms

    def _for_each_row(
        self, kernel: Any, rows: Tensor, centers: Tensor, *arguments: object, **constants: bool
    ) -> None:
        if not centers.is_contiguous():
            raise ValueError("The centres must be contiguous. Fill them with copy_().")
        block = triton.next_power_of_2(centers.shape[1])
        with self._on_device():
            kernel[(len(rows),)](centers, *arguments, **constants, BLOCK=block)

    def _on_device(self) -> AbstractContextManager[object]:
        """Triton launches on the current GPU. Its interpreter takes CPU tensors."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def _bits(state: Tensor) -> Tensor:
    return state.view(torch.int16) if state.dtype == torch.bfloat16 else state
