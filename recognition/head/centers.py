"""Allocating and initialising tensors with a row for each class centre."""

import math

import numpy as np
import torch
from torch import Tensor

from recognition.distributed import Shard, derive_seed

_ROWS_PER_SEED = 1024
_CACHE_LINE = 64


def large_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, NumPy's allocator asks for huge pages, which speed up scattered rows."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < 2**22:
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def initial_centers(
    rows: Shard, width: int, deviation: float, seed: int, device: torch.device
) -> Tensor:
    """Normal values that depend on the seed and the row, whichever rank or device holds it."""
    centers = large_zeros((len(rows), width), torch.float32, device)
    block = torch.empty(_ROWS_PER_SEED, width, dtype=torch.float32, device="cpu")
    first_seed = derive_seed(seed, "centers")
    for start in range(rows.start - rows.start % _ROWS_PER_SEED, rows.stop, _ROWS_PER_SEED):
        # Consecutive seeds: the generator reads only 32 bits, so hashed ones would collide.
        generator = torch.Generator("cpu").manual_seed(first_seed + start // _ROWS_PER_SEED)
        block.normal_(0, deviation, generator=generator)
        low, high = max(start, rows.start), min(start + _ROWS_PER_SEED, rows.stop)
        centers[low - rows.start : high - rows.start] = block[low - start : high - start]
    return centers
