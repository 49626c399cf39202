"""Triton kernels with a program for each block of a tile, which is (rows, samples)."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["peaks", "count"])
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


@triton.jit(do_not_specialize=["hidden", "peaks", "start", "count"])
def product_kernel(
    units: tl.tensor,
    directions: tl.tensor,
    hidden: tl.tensor,
    peaks: tl.tensor,
    block_peaks: tl.tensor,
    block_sums: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    samples: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SAMPLES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The cosines stay in registers. Their exponentials are relative to the block's own peaks."""
    # Programs that start together share their centres, which then come from the cache.
    block = tl.program_id(1).to(tl.int64)
    rows = block * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)
    is_row, is_sample = rows[:, None] < count, columns < samples
    cosines = tl.zeros((ROWS, SAMPLES), tl.float32)
    for first in range(0, WIDTH, DEPTH):
        along = first + tl.arange(0, DEPTH)
        left = tl.load(
            units + rows[:, None] * WIDTH + along[None, :],
            is_row & (along[None, :] < WIDTH),
            other=0.0,
        )
        right = tl.load(
            directions + columns[None, :] * WIDTH + along[:, None],
            is_sample[None, :] & (along[:, None] < WIDTH),
            other=0.0,
        )
        cosines = tl.dot(left, right, cosines)
    own_rows = tl.load(hidden + columns, is_sample) - start
    is_negative = is_row & (rows[:, None] != own_rows[None, :])
    cosines = tl.where(is_negative, cosines, float("-inf"))
    peak = tl.maximum(tl.max(cosines, 0), tl.load(peaks + columns, is_sample, other=0.0))
    values = tl.exp(scale * (cosines - peak[None, :]) + offset)
    tl.store(block_peaks + block * samples + columns, peak, is_sample)
    tl.store(block_sums + block * samples + columns, tl.sum(values, 0), is_sample)
    # Within a block, 32-bit offsets suffice and spare registers.
    at = tl.arange(0, ROWS)[:, None] * samples + columns[None, :]
    out += block * ROWS * samples
    tl.store(out + at, values.to(out.dtype.element_ty), is_row & is_sample[None, :])


@triton.jit(do_not_specialize=["count"])
def rescale_kernel(
    peaks: tl.tensor,
    block_peaks: tl.tensor,
    block_sums: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    samples: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    SAMPLES: tl.constexpr,
) -> None:
    """Make the blocks of `product_kernel` relative to the whole tile's peaks."""
    block = tl.program_id(1).to(tl.int64)
    rows = block * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * SAMPLES + tl.arange(0, SAMPLES)
    own, is_sample = block * samples + columns, columns < samples
    fall = tl.load(block_peaks + own, is_sample) - tl.load(peaks + columns, is_sample)
    shrink = tl.exp(scale * fall)
    tl.store(sums + own, tl.load(block_sums + own, is_sample) * shrink, is_sample)
    at = rows[:, None] * samples + columns[None, :]
    inside = (rows[:, None] < count) & is_sample[None, :]
    values = tl.load(out + at, inside).to(tl.float32) * shrink[None, :]
    tl.store(out + at, values.to(out.dtype.element_ty), inside)
