"""A weighted sample that stands for any number of trials, and is densest at the highest scores.

Stratum s takes every `_STRIDES[s]`-th trial, and keeps the highest of them. So the very highest
trials are all there, and further down one stands for more and more.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

IMPOSTORS_KEPT = 30_000
MOST_KEPT = 200_000
# Primes, which do not keep step with the rows of a matrix or a list.
_STRIDES = (1, 11, 101, 1009, 10_007, 100_003, 1_000_003, 10_000_019)


@dataclass(frozen=True)
class Sample:
    scores: np.ndarray
    people: np.ndarray  # (2, N)
    counts: np.ndarray  # how many trials each stands for


class Sampler:
    """Of `total` trials that come in parts, it keeps at most `size` in each stratum."""

    def __init__(self, total: int, size: int) -> None:
        self._size = size
        needed = 1 + sum(stride * size < total for stride in _STRIDES[:-1])
        # Rows of (score, person, person), the highest first. fp64 holds all three exactly.
        self.strata = [np.empty((0, 3)) for _ in range(needed)]

    def add(
        self, scores: np.ndarray, people_at: Callable[[np.ndarray], np.ndarray], part: int = 0
    ) -> None:
        """A score of -inf is no trial. Each part has its own number."""
        offsets = np.random.default_rng(part).integers(_STRIDES)
        for stratum, kept in enumerate(self.strata):
            offset, stride = int(offsets[stratum]), _STRIDES[stratum]
            strided = scores[offset::stride]
            floor = float(kept[-1, 0]) if len(kept) == self._size else -np.inf
            if floor == -np.inf and len(strided) > self._size:
                last = np.partition(strided, -self._size)[-self._size]
                floor = np.nextafter(last, last.dtype.type(-np.inf))  # NumPy 1 would step in fp64.
            places = np.flatnonzero(strided > floor)
            if not len(places):
                continue
            places = places[np.argsort(-strided[places], kind="stable")[: self._size]]
            rows = np.column_stack([strided[places], *people_at(offset + stride * places)])
            self.keep_highest(stratum, np.concatenate([kept, rows]))

    def keep_highest(self, stratum: int, rows: np.ndarray) -> None:
        self.strata[stratum] = rows[np.argsort(-rows[:, 0], kind="stable")[: self._size]]

    def sample(self) -> Sample:
        parts, covered = [], 0
        for kept, stride in zip(self.strata, _STRIDES, strict=False):
            parts.append(kept[round(covered / stride) :])
            covered = len(kept) * stride
        rows = np.concatenate(parts)
        counts = np.repeat(_STRIDES[: len(parts)], list(map(len, parts)))
        return Sample(rows[:, 0].copy(), rows[:, 1:].T.astype(np.int64, order="C"), counts)


def sample_genuine(scores: np.ndarray, people_at: Callable[[np.ndarray], np.ndarray]) -> Sample:
    """It is densest at the lowest scores, where the errors are."""
    sampler = Sampler(len(scores), MOST_KEPT)
    sampler.add(-scores, people_at)
    negated = sampler.sample()
    return Sample(-negated.scores, negated.people, negated.counts)
