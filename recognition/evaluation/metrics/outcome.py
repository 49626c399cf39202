"""What one model achieved on one set, in a form that all protocols share."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recognition.evaluation.metrics.people import People
from recognition.evaluation.metrics.roc import FARS, Roc, rate_label
from recognition.evaluation.metrics.sample import Sample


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
