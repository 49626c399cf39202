"""From a model's stored thresholds to the one for a question."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from recognition.models import Threshold

HOW_TO_CALIBRATE = (
    "This model has no stored threshold, so there is no verdict. Measure one on faces like yours "
    "with `recognition import MODEL DEST --calibrate SET`, or give --threshold COSINE."
)


@dataclass(frozen=True)
class Cutoff:
    cosine: float
    far: float
    set: str
    is_extrapolated: bool

    @property
    def basis(self) -> str:
        return f"{'extrapolated from' if self.is_extrapolated else 'measured on'} {self.set}"


def usable_thresholds(stored: Sequence[Threshold], mirror: bool) -> dict[float, Threshold]:
    """By FAR: those of the first set that hold for this mirroring."""
    fitting = [own for own in stored if own.mirror == mirror]
    return {own.far: own for own in fitting if own.set == fitting[0].set}


def cutoff_at(thresholds: dict[float, Threshold], far: float) -> Cutoff | None:
    """Between and beyond the stored rates, impostors' cosines are taken to be normal."""
    if not thresholds:
        return None
    known = sorted(thresholds.values(), key=lambda own: -own.far)
    points = [(deviations(own.far), own.cosine) for own in known]
    # With one point alone, impostors' cosines are taken to have the mean 0.
    (first, low), (last, high) = points[0] if len(points) > 1 else (0, 0), points[-1]
    beyond = max(0, deviations(far) - last)
    cosine = np.interp(deviations(far), [own[0] for own in points], [own[1] for own in points])
    cosine += beyond and beyond * max(0, high - low) / max(last - first, 1e-3)
    return Cutoff(min(float(cosine), 1.0), far, known[0].set, beyond > 0)


def deviations(far: float) -> float:
    """A normal variable lies this many standard deviations above its mean with the chance `far`."""
    return -NormalDist().inv_cdf(min(far, 0.5))
