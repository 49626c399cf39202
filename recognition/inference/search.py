"""Exact search among embeddings, a tile at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

_COLUMNS_AT_ONCE = 16384


def nearest(
    queries: Tensor, candidates: Tensor, barred: Callable[[slice], Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """Each query's highest product and its candidate. `barred` masks some of a tile's columns."""
    best = queries.new_full((len(queries),), -torch.inf)
    index = torch.zeros_like(best, dtype=torch.int64)
    for start in range(0, len(candidates), _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        cosines = queries @ candidates[columns].T
        if barred is not None:
            cosines.masked_fill_(barred(columns), -torch.inf)
        tile_best, tile_index = cosines.max(dim=1)
        index = torch.where(tile_best > best, tile_index + start, index)
        best = torch.maximum(best, tile_best)
    return best, index
