"""The ROC of every pair of embeddings, without holding the impostors' scores.

TAR, AUC and EER depend only on how many impostors lie below each genuine score, and at it. So the
genuine scores come first. Each tile of impostors is then counted against those levels.

The range of a cosine is cut into fine bins. In a bin that holds no level, all scores have reached
the same levels, so one look-up places them. Only the others are compared with levels.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from recognition.distributed import (
    Group,
    all_reduce,
    collective_device,
    gather_rows,
    rank,
    world_size,
)
from recognition.evaluation.metrics.roc import CountedRoc
from recognition.evaluation.metrics.sample import IMPOSTORS_KEPT, Sample, Sampler, sample_genuine
from recognition.terminal import progress

_TILE_ROWS, _TILE_COLUMNS, _GENUINE_ROWS = 1024, 4096, 256
# Further levels, which place a threshold between two genuine scores. Rounding can pass 1.
_GRID = np.linspace(-1.001, 1.001, 2**16, dtype=np.float32)
_BINS, _AT_ONCE, _STEPS_BEFORE_SEARCH = 2**23, 2**20, 3


def count_pairs(labels: np.ndarray) -> tuple[int, int]:
    """The genuine pairs, and the impostor pairs."""
    sizes = np.unique(labels, return_counts=True)[1]
    genuine = int((sizes * (sizes - 1) // 2).sum())
    return genuine, len(labels) * (len(labels) - 1) // 2 - genuine


def score_all_pairs(
    embeddings: Tensor,
    people: np.ndarray,
    group: Group = None,
    title: str | None = None,
    enrolled: Tensor | None = None,
) -> tuple[CountedRoc, tuple[Sample, Sample]]:
    """From unit rows (N, D) in fp32 and their people. A row of zeros scores -1 with all others.

    The ranks share the tiles, and all get the ROC and the samples of both kinds of pair.
    `enrolled` has another model's rows, for the first image of each pair.
    """
    order = np.argsort(people, kind="stable")
    seconds = embeddings[torch.from_numpy(order)]
    firsts = seconds if enrolled is None else enrolled[torch.from_numpy(order)]
    matrix = _Matrix(firsts, seconds, people[order])
    genuine, owners = matrix.genuine()
    levels = np.union1d(genuine, _GRID)
    tally, sampler = Tally(levels), Sampler(count_pairs(people)[1], IMPOSTORS_KEPT)
    tiles = list(enumerate(matrix.tiles()))[rank(group) :: world_size(group)]
    with progress(title or "", len(tiles), shown=title is not None and rank(group) == 0) as bar:
        for number, (rows, columns) in tiles:
            scores = matrix.impostors(rows, columns)
            sampler.add(scores, partial(matrix.people_at, rows, columns), number)
            tally.add(scores)
            bar.update(1)
    shared = torch.from_numpy(tally.counts).to(collective_device(group))
    counts = all_reduce(shared, group=group).cpu().numpy()
    for stratum, kept in enumerate(sampler.strata):
        sampler.keep_highest(stratum, torch.cat(gather_rows(torch.tensor(kept), group)).numpy())
    sample = sample_genuine(genuine, lambda places: np.stack([owners[places]] * 2))
    genuine.sort()
    roc = CountedRoc(genuine, *_impostor_scores(levels, counts, sampler.strata[0][:, 0]))
    return roc, (sample, sampler.sample())


class _Matrix:
    """The scores of embeddings that are sorted by person. Row i's impostors start at `ends[i]`."""

    def __init__(self, firsts: Tensor, embeddings: Tensor, people: np.ndarray) -> None:
        self.firsts, self.embeddings, self.people = firsts, embeddings, people
        self.ends = people.searchsorted(people, "right")
        self.is_absent = ~embeddings.any(dim=1).cpu().numpy()
        # One buffer for all tiles, as fresh pages would cost as much as a pass over them.
        self._buffer = embeddings.new_empty(min(len(people) ** 2, _TILE_ROWS * _TILE_COLUMNS))

    def genuine(self) -> tuple[np.ndarray, np.ndarray]:
        """The genuine pairs' scores, and the person of each."""
        scores, owners, places = [], [], np.arange(len(self.people))
        for start in range(0, len(places), _GENUINE_ROWS):
            rows = slice(start, start + _GENUINE_ROWS)
            for columns in _column_slices(start, self.ends[rows][-1]):
                others = places[columns]
                mask = (places[rows, None] < others) & (others < self.ends[rows, None])
                scores.append(self._scores(rows, columns)[mask])
                owners.append(self.people[rows].astype(np.int32).repeat(mask.sum(axis=1)))
        return np.concatenate(scores), np.concatenate(owners)

    def tiles(self) -> Iterator[tuple[slice, slice]]:
        for start in range(0, len(self.people), _TILE_ROWS):
            for columns in _column_slices(self.ends[start], len(self.people)):
                yield slice(start, start + _TILE_ROWS), columns

    def impostors(self, rows: slice, columns: slice) -> np.ndarray:
        """A flat tile, with -inf where a pair is genuine or has come before."""
        scores, ends = self._scores(rows, columns), self.ends[rows]
        band = np.arange(columns.start, min(columns.stop, ends[-1]))
        scores[:, : len(band)][band < ends[:, None]] = -np.inf
        return scores.ravel()

    def people_at(self, rows: slice, columns: slice, places: np.ndarray) -> np.ndarray:
        row, column = np.divmod(places, columns.stop - columns.start)
        return np.stack([self.people[rows][row], self.people[columns][column]])

    def _scores(self, rows: slice, columns: slice) -> np.ndarray:
        left, right = self.firsts[rows], self.embeddings[columns]
        out = self._buffer[: len(left) * len(right)].view(len(left), len(right))
        scores = torch.mm(left, right.T, out=out).cpu().numpy()
        scores[np.flatnonzero(self.is_absent[rows])] = -1
        scores[:, np.flatnonzero(self.is_absent[columns])] = -1
        return scores


def _column_slices(start: int, stop: int) -> list[slice]:
    return [
        slice(first, min(first + _TILE_COLUMNS, stop))
        for first in range(start, stop, _TILE_COLUMNS)
    ]


def _impostor_scores(
    levels: np.ndarray, counts: np.ndarray, highest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Distinct scores with their counts. The `highest` are exact.

    Any other score that lies between two levels is rounded up to just below the higher one, which
    keeps its place among the genuine scores.
    """
    at = counts[1, :-1]
    between = counts[0, 1:] - at  # What reaches no level is -inf, and no pair.
    scores = np.stack([levels, np.nextafter(np.append(levels[1:], levels[-1]), -np.inf)], 1).ravel()
    repeats = np.stack([at, between], 1).ravel()
    others = repeats.sum() - len(highest)
    repeats = np.diff(repeats.cumsum().clip(max=others), prepend=0)
    highest = highest[::-1].astype(np.float32)
    rounded = scores[repeats > 0].clip(max=highest[0])
    repeats = np.concatenate([repeats[repeats > 0], np.ones(len(highest), np.int64)])
    scores, firsts = np.unique(np.concatenate([rounded, highest]), return_index=True)
    return scores, np.add.reduceat(repeats, firsts)


class Tally:
    """`counts[0, k]` scores have reached exactly k levels, and `counts[1, k]` equal level k.

    Levels are distinct and ascending. They and the scores are fp32.
    """

    def __init__(self, levels: np.ndarray) -> None:
        self._levels = np.append(levels, np.float32(np.inf))
        self.counts = np.zeros((2, len(self._levels)), dtype=np.int64)
        # Each bin has the number of levels in lower bins, or its complement if it holds a level.
        bins = _bins_of(torch.from_numpy(levels)).numpy()
        spans = np.diff(bins, prepend=-1, append=_BINS)
        codes = np.arange(len(spans), dtype=np.int32).repeat(spans)
        codes[bins] = ~codes[bins]
        self._codes = torch.from_numpy(codes)

    def add(self, scores: np.ndarray) -> None:
        for start in range(0, len(scores), _AT_ONCE):
            part = scores[start : start + _AT_ONCE]
            reached = self._codes.index_select(0, _bins_of(torch.from_numpy(part))).numpy()
            unsure = np.flatnonzero(reached < 0)
            reached[unsure] = self._climb(
                part.take(unsure), (~reached.take(unsure)).astype(np.intp)
            )
            found = torch.bincount(torch.from_numpy(reached)).numpy()
            self.counts[0, : len(found)] += found

    def _climb(self, scores: np.ndarray, reached: np.ndarray) -> np.ndarray:
        """How many levels each score has reached, from a lower bound. It also counts the ties."""
        passed = rest = np.flatnonzero(scores >= self._levels.take(reached))
        for _ in range(_STEPS_BEFORE_SEARCH):
            higher = reached.take(rest) + 1
            reached[rest] = higher
            rest = rest.take(np.flatnonzero(scores.take(rest) >= self._levels.take(higher)))
        reached[rest] = self._levels.searchsorted(scores[rest], "right")
        last = reached.take(passed) - 1
        np.add.at(self.counts[1], last[scores.take(passed) == self._levels.take(last)], 1)
        return reached


def _bins_of(scores: Tensor) -> Tensor:
    """Rounding never puts a higher score in a lower bin."""
    return (scores + 1).mul_(_BINS / 2).clamp_(0, _BINS).int()
