"""What one model achieved on one set, and whom its trials show. All protocols share this form."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recognition.evaluation.metrics.roc import FARS, Roc, rate_label
from recognition.evaluation.metrics.sample import Sample
from recognition.inference.neighbours import linked_groups

REJECTS_KEY = "rejects_by_share_set_aside"
_SHARES_SET_ASIDE = [fortieths / 40 for fortieths in range(21)]


@dataclass(frozen=True)
class People:
    """A trial compares two items: images or templates. A probe is both items of its trial."""

    of_item: np.ndarray  # numbered from 0
    first: np.ndarray  # each trial's items
    second: np.ndarray
    resampled: str  # "people", "inferred people", or "pairs" if each trial stands alone

    @staticmethod
    def of_probes(labels: np.ndarray) -> "People":
        probes = np.arange(len(labels))
        return People(np.unique(labels, return_inverse=True)[1], probes, probes, "people")

    @staticmethod
    def unknown(trials: int) -> "People":
        each = np.arange(trials)
        return People(each, each, each, "pairs")

    @staticmethod
    def of_pairs(
        first: np.ndarray, second: np.ndarray, same: np.ndarray, labels: np.ndarray | None = None
    ) -> "People":
        """Items are one person if they have one label, or if genuine pairs link them."""
        items = np.arange(max(first.max(), second.max()) + 1) if labels is None else labels
        start = np.unique(items, return_inverse=True)[1]
        of_item = linked_groups(start.max() + 1, start[first[same]], start[second[same]])[start]
        if labels is not None:
            return People(of_item, first, second, "people")
        if len(same) <= len(of_item):
            one, other = of_item[first], of_item[second]
            if np.bincount(np.concatenate([one, other[one != other]])).max() == 1:
                return People.unknown(len(same))
        return People(of_item, first, second, "inferred people")

    def of(self, trials: np.ndarray) -> np.ndarray:
        """(2, N): the people on either side of these trials."""
        return self.of_item[np.stack([self.first[trials], self.second[trials]])]


@dataclass(eq=False)
class Outcome:
    """`scores` and `same` have an entry for each trial: a pair, or a probe. Where the trials are
    too many to hold, these are empty, and `samples` stand for the genuine ones and the impostors.

    `figures` are rates from 0 to 1, or None where the set is too small to measure one.
    `thresholds`, `fars` and `hits` share their keys. A figure in `fars` is the TAR at that FAR,
    and one in `hits` is the mean of those booleans: the bootstrap recomputes them from this.
    `details` are further facts for the JSON output.
    """

    protocol: str
    scores: np.ndarray
    same: np.ndarray
    roc: Roc
    details: dict[str, Any]
    figures: dict[str, float | None] = field(default_factory=dict)
    thresholds: dict[str, float | None] = field(default_factory=dict)
    fars: dict[str, float] = field(default_factory=dict)
    # The booleans cover all trials, or only the genuine ones.
    hits: dict[str, np.ndarray] = field(default_factory=dict)
    people: People | None = None
    samples: tuple[Sample, Sample] | None = None
    over_all_pairs: "Outcome | None" = None  # of the set that these pairs were drawn from

    def add_pair_operating_points(self) -> None:
        for far in FARS:
            # Published pair results go down to 1e-4. Below that, only the measurable are listed.
            if far >= 1e-4 or self.roc.can_measure(far):
                self.add_operating_point("tar_at_far", far)

    def add_operating_point(self, prefix: str, far: float) -> None:
        key = f"{prefix}_{rate_label(far)}"
        self.figures[key] = self.thresholds[key] = None
        if self.roc.can_measure(far):
            self.figures[key] = self.roc.tar_at(far)
            self.thresholds[key] = self.roc.threshold_at(far)
            self.fars[key] = far

    def add_rejects(self, quality: np.ndarray, genuine: np.ndarray, scores: np.ndarray) -> None:
        """Errors against the share of the faces set aside, at the whole set's threshold.

        `genuine` (N, 2) has the images of the genuine pairs with these `scores`.
        """
        far = self.usual_far
        is_rejected = scores <= self.roc.threshold_at(far)
        places = quality.argsort(kind="stable").argsort()[genuine].min(axis=1)
        kept = {share: places >= share * len(quality) for share in _SHARES_SET_ASIDE}
        rates = [
            [share, float(is_rejected[left].mean())] for share, left in kept.items() if left.any()
        ]
        self.details[REJECTS_KEY] = {"far": far, "rates": rates}

    @property
    def usual_far(self) -> float:
        return next((far for far in (1e-3, 1e-2) if self.roc.can_measure(far)), 1e-1)
