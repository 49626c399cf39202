"""The nearest rows by cosine, and the groups that links between rows make.

Small searches are exact. In a large one, faiss proposes candidates from a byte for each 8 numbers
of a row, so that the time grows about as the rows do. It can miss a neighbour, but every cosine is
exact.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn import functional

from recognition.terminal import progress

MOST_EXACT_PRODUCTS = 2**28
_FEWEST_INDEXED = 2**14  # Fewer queries or candidates do not repay an index.
_ROWS_AT_ONCE, _COLUMNS_AT_ONCE = 1024, 16384
_ROWS_PROBED, _FEWEST_CELLS_PROBED, _SPARE_CANDIDATES, _TRAINING_ROWS_A_CELL = 8192, 16, 4, 48


def neighbours(queries: Tensor, candidates: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """(N, count) cosines, the highest first, and the candidates' rows. Any length of row will do.

    Where there are too few candidates, the cosine is -inf.
    """
    cosines = torch.full((len(queries), count), -torch.inf)
    rows = torch.zeros(cosines.shape, dtype=torch.int64)
    is_small = min(len(queries), len(candidates)) < _FEWEST_INDEXED
    is_exact = is_small or len(queries) * len(candidates) <= MOST_EXACT_PRODUCTS
    with progress("Comparing", len(queries), " faces") as bar:
        for place, found, columns in (_exact if is_exact else _indexed)(queries, candidates, count):
            cosines[place], order = torch.cat([cosines[place], found], dim=1).topk(count)
            rows[place] = torch.cat([rows[place], columns], dim=1).gather(1, order)
            bar.update(max(0, place.start + len(found) - bar.n))
    return cosines, rows


def _unit_parts(rows: Tensor, size: int) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, len(rows), size):
        yield slice(start, start + size), functional.normalize(rows[start : start + size].float())


def _exact(
    queries: Tensor, candidates: Tensor, count: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    for columns, tile in _unit_parts(candidates, _COLUMNS_AT_ONCE):
        for place, part in _unit_parts(queries, _ROWS_AT_ONCE):
            cosines, best = (part @ tile.T).topk(min(count, len(tile)))
            yield place, cosines, best + columns.start


def _indexed(
    queries: Tensor, candidates: Tensor, count: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    import faiss

    width, cells = 8 * math.ceil(candidates.shape[1] / 8), math.isqrt(4 * len(candidates))

    def padded(rows: Tensor) -> np.ndarray:
        return functional.pad(rows, (0, width - rows.shape[1])).numpy()

    index: Any = faiss.index_factory(width, f"IVF{cells},PQ{width // 4}x4fs")
    sample = candidates[:: max(1, len(candidates) // (cells * _TRAINING_ROWS_A_CELL))]
    index.train(padded(functional.normalize(sample.float())))
    for _, part in _unit_parts(candidates, _COLUMNS_AT_ONCE):
        index.add(padded(part))
    index.nprobe = max(_FEWEST_CELLS_PROBED, _ROWS_PROBED * cells // len(candidates))
    for place, part in _unit_parts(queries, _COLUMNS_AT_ONCE):
        found = torch.from_numpy(index.search(padded(part), count + _SPARE_CANDIDATES)[1])
        cosines = torch.cat(
            [
                functional.normalize(candidates[rows].float(), dim=2).mul_(some[:, None]).sum(2)
                for some, rows in zip(part.split(64), found.split(64), strict=True)
            ]
        )
        yield place, cosines.masked_fill(found < 0, -torch.inf), found.clamp(min=0)


def linked_groups(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number for each of `count` items, shared by those that a chain of links connects."""
    links = coo_matrix((np.ones(len(first)), (first, second)), (count, count))
    return connected_components(links, directed=False)[1].astype(np.int64)


def members_of(labels: np.ndarray) -> list[np.ndarray]:
    """The positions of each label, from 0 to the highest."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])
