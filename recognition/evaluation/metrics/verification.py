"""Figures for scored pairs: InsightFace's k-fold accuracy, and the exact ROC."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from recognition.distributed import balanced_shard
from recognition.errors import InputError
from recognition.evaluation.metrics.roc import FARS, Roc, rate_label

FOLDS = 10
# InsightFace's candidate thresholds on the squared distance 2 - 2·cos.
_DISTANCE_GRID = np.arange(400) * 0.01
# Half precision puts the cosine of two equal vectors a little above 1.
_LARGEST_COSINE = 1.01


@dataclass(frozen=True, eq=False)
class VerificationMetrics:
    """Rates are from 0 to 1. Thresholds are cosines: a pair above one is called the same person.

    `accuracy` and `accuracy_std` are the mean and the population deviation over the folds, and
    `threshold` is the mean of the folds' thresholds. `correct` says for each pair whether the
    threshold chosen on the other folds decided it rightly.
    """

    accuracy: float
    accuracy_std: float
    threshold: float
    scores: np.ndarray = field(repr=False)
    same: np.ndarray = field(repr=False)
    correct: np.ndarray = field(repr=False)
    roc: Roc = field(repr=False)

    @property
    def auc(self) -> float:
        return self.roc.auc

    @property
    def eer(self) -> float:
        return self.roc.eer

    def can_measure(self, far: float) -> bool:
        """Whether the set has the 1 / `far` impostor pairs that this rate needs."""
        return self.roc.can_measure(far)

    def tar_at(self, far: float) -> float:
        """The highest TAR whose FAR does not exceed `far`.

        Unless `can_measure(far)`, that is only the TAR with no false accept in this set.
        """
        return self.roc.tar_at(far)

    def threshold_at(self, far: float) -> float:
        """The threshold that gives `tar_at(far)`."""
        return self.roc.threshold_at(far)

    def summary(self) -> dict[str, float]:
        """The main figures, with `tar_at_far_1e-3` and the like where they can be measured."""
        return {
            "accuracy": self.accuracy,
            "accuracy_std": self.accuracy_std,
            "threshold": self.threshold,
            "auc": self.auc,
            "eer": self.eer,
            **{
                f"tar_at_far_{rate_label(far)}": self.tar_at(far)
                for far in FARS
                if self.can_measure(far)
            },
        }


def verification_metrics(scores: Any, same: Any, folds: int = FOLDS) -> VerificationMetrics:
    """Judge pairs by their cosines (N,) and whether each shows one person (N,), as bool or 1/0.

    Folds are contiguous, as in InsightFace, so each should hold both kinds of pair.
    """
    cosines, labels = _as_vector(scores, "scores"), _as_vector(same, "same")
    if len(cosines) != len(labels):
        raise InputError(f"There are {len(cosines)} scores but {len(labels)} labels.")
    if not np.isin(labels, (-1, 0, 1)).all():
        raise InputError("same must hold booleans, or 1 for one person and 0 or -1 for two.")
    genuine = labels > 0
    check_pair_labels(genuine, folds)
    if not np.isfinite(cosines).all():
        raise InputError(
            f"{np.count_nonzero(~np.isfinite(cosines))} of {len(cosines)} scores are NaN or "
            "infinite. Check the embeddings that they come from."
        )
    if np.abs(cosines).max() > _LARGEST_COSINE:
        raise InputError(
            f"Scores must be cosines, but they range from {cosines.min():.4g} to "
            f"{cosines.max():.4g}. Normalise the embeddings before multiplying them."
        )
    accuracies, thresholds, correct = _cross_validate(cosines, genuine, folds)
    return VerificationMetrics(
        accuracy=float(np.mean(accuracies)),
        accuracy_std=float(np.std(accuracies)),
        threshold=float(np.mean(thresholds)),
        scores=cosines,
        same=genuine,
        correct=correct,
        roc=Roc(cosines, genuine),
    )


def check_pair_labels(same: np.ndarray, folds: int = FOLDS) -> None:
    """Refuse boolean labels on which k-fold accuracy has no meaning."""
    if not isinstance(folds, int | np.integer) or folds < 2:
        raise InputError(f"folds is {folds!r}, but must be a whole number of at least 2.")
    if len(same) < folds:
        raise InputError(f"{len(same)} pairs cannot fill {folds} folds. Add pairs.")
    check_both_kinds(same)


def check_both_kinds(same: np.ndarray) -> None:
    if same.all() or not same.any():
        raise InputError(
            f"All {len(same)} pairs are labelled as {'genuine' if same.any() else 'impostors'}. "
            "Verification needs both genuine and impostor pairs: check the labels."
        )


def _as_vector(values: Any, name: str) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    try:
        vector = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers: {error}") from error
    if vector.ndim != 1:
        raise InputError(f"{name} must have one value a pair, but has shape {vector.shape}.")
    return vector


def _cross_validate(
    cosines: np.ndarray, same: np.ndarray, folds: int
) -> tuple[list[float], list[float], np.ndarray]:
    """Each fold's accuracy and threshold, and which pairs were decided rightly."""
    # A pair is accepted by the grid's thresholds from this one on.
    first_accepting = np.searchsorted(_DISTANCE_GRID, 2 - 2 * cosines, "right")

    def right_per_threshold(rows: slice) -> np.ndarray:
        gain = np.where(same[rows], 1, -1)
        gains = np.bincount(first_accepting[rows], gain, minlength=len(_DISTANCE_GRID) + 1)
        return np.count_nonzero(~same[rows]) + gains.cumsum()[:-1]

    everywhere = right_per_threshold(slice(None))
    accuracies, thresholds, correct = [], [], np.empty(len(same), dtype=bool)
    for fold in range(folds):
        shard = balanced_shard(len(same), folds, fold)
        rows = slice(shard.start, shard.stop)
        best = np.argmax(everywhere - right_per_threshold(rows))
        correct[rows] = (first_accepting[rows] <= best) == same[rows]
        accuracies.append(float(correct[rows].mean()))
        thresholds.append(float(1 - _DISTANCE_GRID[best] / 2))
    return accuracies, thresholds, correct
