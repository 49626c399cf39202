"""Triton kernels with a program for each sampled centre."""

import triton
import triton.language as tl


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


@triton.jit(do_not_specialize=["rows"])
def unit_rows_kernel(
    centers: tl.tensor, rows: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < width
    weights = tl.load(centers + tl.load(rows + place) * width + columns, inside, other=0.0)
    units = weights / _norm(weights)
    tl.store(out + place * width + columns, units.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "factor", "skip", "seed"])
def sgd_kernel(
    centers: tl.tensor,
    velocity: tl.tensor,
    rows: tl.tensor,
    gradient: tl.tensor,
    factor: tl.tensor,
    skip: tl.tensor,
    lr: tl.tensor,
    momentum: tl.tensor,
    decay: tl.tensor,
    seed: tl.tensor,
    width: tl.tensor,
    BF16: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = (
        tl.load(rows + place) * width + columns,
        (columns < width) & (tl.load(skip).to(tl.int32) == 0),
    )
    weights = tl.load(centers + at, inside, other=0.0)
    slope = tl.load(gradient + place * width + columns, inside, other=0.0)
    moved = _through_norm(slope, tl.load(factor), weights) + decay * weights
    moved += momentum * _load_state(velocity, at, inside, BF16)
    _store_state(velocity, at, inside, moved, seed, BF16)
    tl.store(centers + at, weights - lr * moved, inside)


@triton.jit(do_not_specialize=["rows", "factor", "skip", "seed"])
def adam_kernel(
    centers: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    rows: tl.tensor,
    corrections: tl.tensor,
    gradient: tl.tensor,
    factor: tl.tensor,
    rate: tl.tensor,
    skip: tl.tensor,
    norms: tl.tensor,
    new1: tl.tensor,
    new2: tl.tensor,
    eps: tl.tensor,
    decay: tl.tensor,
    seed: tl.tensor,
    width: tl.tensor,
    ADVANCE: tl.constexpr,
    APPLY: tl.constexpr,
    BF16: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, inside = (
        tl.load(rows + place) * width + columns,
        (columns < width) & (tl.load(skip).to(tl.int32) == 0),
    )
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
