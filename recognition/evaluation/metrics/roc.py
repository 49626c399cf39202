"""The exact ROC of genuine and impostor scores. A pair is accepted if score > threshold."""

import math
from functools import cached_property

import numpy as np

from recognition.errors import InputError

FARS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)


def rate_label(rate: float) -> str:
    """0.001 as "1e-3"."""
    return np.format_float_scientific(rate, trim="-", exp_digits=1)


def allowed_false_accepts(far: float, impostors: int) -> int:
    if not 0 <= far <= 1:
        raise InputError(f"A false accept rate lies between 0 and 1, and {far} does not.")
    # In floating point, 0.29 * 100 is just below 29.
    return math.floor(far * impostors * (1 + 1e-12))


def equal_error_rate(far: np.ndarray, tar: np.ndarray) -> float:
    """Where the line through ROC points, from (0, 0) to (1, 1), meets FAR = 1 - TAR."""
    return float(np.interp(1.0, far + tar, far))


class Roc:
    """Takes finite scores and a boolean mask with both values. Holds each class's, ascending."""

    impostor_repeats: np.ndarray | None = None  # how often each of `impostor` occurs, if not once

    def __init__(self, scores: np.ndarray, same: np.ndarray) -> None:
        self.genuine = scores[same]
        self.impostor = scores[~same]
        self.genuine.sort()
        self.impostor.sort()
        self.impostor_count = len(self.impostor)

    def can_measure(self, far: float) -> bool:
        """Whether there are impostor pairs enough for this FAR to allow one false accept."""
        return allowed_false_accepts(far, self.impostor_count) >= 1

    def tar_at(self, far: float) -> float:
        """The highest TAR whose FAR does not exceed `far`."""
        return _count_above(self.genuine, self._highest_refused(far)) / len(self.genuine)

    def threshold_at(self, far: float) -> float:
        """The threshold that gives `tar_at(far)`: midway between two scores, to bear rounding."""
        refused = self._highest_refused(far)
        next_scores = [
            float(scores[-count])
            for scores in (self.genuine, self.impostor)
            if (count := _count_above(scores, refused))
        ]
        return (float(refused) + min(next_scores, default=float(refused))) / 2

    def tar_nearest(self, far: float) -> float:
        """InsightFace's IJB figure: the TAR of the ROC point nearest `far`, even if above it."""
        fars, tars = self.curve
        distance = np.abs(fars - far)
        return float(tars[distance == distance.min()].max())

    @cached_property
    def auc(self) -> float:
        below = np.searchsorted(self.impostor, self.genuine, "left").sum()
        not_above = np.searchsorted(self.impostor, self.genuine, "right").sum()
        return float((below + not_above) / (2 * len(self.genuine) * len(self.impostor)))

    @cached_property
    def eer(self) -> float:
        return equal_error_rate(*self.curve)

    @cached_property
    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """FAR and TAR from (0, 0) to (1, 1), less the points midway between their neighbours.

        These are the points of scikit-learn's `roc_curve`, on which `tar_nearest` depends.
        """
        scores = np.concatenate([self.impostor, self.genuine])
        scores.sort(kind="stable")  # A merge of the two sorted runs.
        firsts = np.flatnonzero(np.concatenate([[True], scores[1:] != scores[:-1]]))
        places = np.searchsorted(scores[firsts], self.genuine)
        true_accepts = np.bincount(places, minlength=len(firsts))[::-1].cumsum()
        false_accepts = len(scores) - firsts[::-1] - true_accepts
        keep = np.ones(len(firsts), dtype=bool)
        keep[1:-1] = (np.diff(true_accepts, 2) != 0) | (np.diff(false_accepts, 2) != 0)
        return (
            np.concatenate([[0], false_accepts[keep]]) / len(self.impostor),
            np.concatenate([[0], true_accepts[keep]]) / len(self.genuine),
        )

    def _highest_refused(self, far: float) -> float:
        allowed = allowed_false_accepts(far, len(self.impostor))
        return self.impostor[-1 - allowed] if allowed < len(self.impostor) else -math.inf


class CountedRoc(Roc):
    """From the genuine scores, and from distinct impostor scores with their counts; ascending."""

    def __init__(self, genuine: np.ndarray, impostor: np.ndarray, repeats: np.ndarray) -> None:
        self.genuine, self.impostor, self.impostor_repeats = genuine, impostor, repeats
        self._below = np.concatenate([[0], repeats.cumsum()])
        self.impostor_count = int(self._below[-1])

    @cached_property
    def auc(self) -> float:
        return 1 - float(self._fars_around(self.genuine).mean())

    @cached_property
    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Two points for each distinct genuine score: just above it, and at it."""
        levels, repeats = (values[::-1] for values in np.unique(self.genuine, return_counts=True))
        accepted = repeats.cumsum()
        tars = np.stack([accepted - repeats, accepted], 1) / len(self.genuine)
        return (
            np.concatenate([[0], self._fars_around(levels).ravel(), [1]]),
            np.concatenate([[0], tars.ravel(), [1]]),
        )

    def _fars_around(self, scores: np.ndarray) -> np.ndarray:
        """(N, 2): the share of the impostors above each score, and at or above it."""
        places = self.impostor.searchsorted(scores, "right"), self.impostor.searchsorted(scores)
        return 1 - self._below[np.stack(places, 1)] / self.impostor_count

    def _highest_refused(self, far: float) -> float:
        refused = self.impostor_count - allowed_false_accepts(far, self.impostor_count)
        return self.impostor[self._below.searchsorted(refused) - 1] if refused else -math.inf


def _count_above(ascending: np.ndarray, score: float) -> int:
    return len(ascending) - int(np.searchsorted(ascending, score, "right"))
