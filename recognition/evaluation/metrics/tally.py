"""Counting scores between levels, exactly, and several times faster than a sort or a search.

The range of a cosine is cut into fine bins. In a bin that holds no level, all scores have reached
the same levels, so one look-up places them. Only the others are compared with levels.
"""

import numpy as np
import torch
from torch import Tensor

_BINS, _AT_ONCE, _STEPS_BEFORE_SEARCH = 2**23, 2**20, 3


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
            own = scores[start : start + _AT_ONCE]
            reached = self._codes.index_select(0, _bins_of(torch.from_numpy(own))).numpy()
            unsure = np.flatnonzero(reached < 0)
            reached[unsure] = self._climb(own.take(unsure), (~reached.take(unsure)).astype(np.intp))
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
