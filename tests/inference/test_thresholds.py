import pytest
from scipy.stats import norm

from recognition.inference.thresholds import cutoff_at, usable_thresholds
from recognition.models import Threshold

IMPOSTORS = norm(0.05, 0.08)
STORED = [
    *(Threshold(far, IMPOSTORS.isf(far), 0.9, "first", True) for far in (1e-1, 1e-2, 1e-3)),
    Threshold(1e-4, 0.9, 0.9, "second", True),
    Threshold(1e-1, 0.8, 0.9, "second", False),
]


@pytest.mark.parametrize("far", [1e-1, 3e-2, 1e-3, 1e-4, 1e-8])
def test_normal_impostors_get_their_quantile_at_any_rate(far):
    cutoff = cutoff_at(usable_thresholds(STORED, mirror=True), far)
    assert cutoff.cosine == pytest.approx(IMPOSTORS.isf(far))
    assert cutoff.basis == ("extrapolated from first" if far < 1e-3 else "measured on first")


def test_a_threshold_serves_only_the_mirroring_that_it_was_measured_with():
    assert cutoff_at(usable_thresholds(STORED, mirror=False), 0.1).cosine == 0.8
    assert cutoff_at(usable_thresholds(STORED[:3], mirror=False), 0.1) is None
