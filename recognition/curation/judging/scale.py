"""Stage 1: setting aside what is no face, removing what a set shares, and measuring impostors."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.curation.judging.limits import Limits

SAMPLE, _ROWS_AT_ONCE = 1000, 16384


def sums_by(labels: np.ndarray, count: int, rows: Tensor, chosen: np.ndarray) -> Tensor:
    """Of the `chosen` rows, each of which has one of `labels`."""
    sums, places = torch.zeros(count, rows.shape[1]), torch.from_numpy(labels.astype(np.int64))
    for start in range(0, len(chosen), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        sums.index_add_(0, places[part], rows[chosen[part]].float())
    return sums


def above_usual(values: np.ndarray, deviations: float) -> float:
    """Faults score high, so the spread is that of the lower three quarters."""
    median, upper = np.quantile(values, [0.5, 0.75])
    return float(median + deviations * (upper - median) / 0.6745)


def obscurity(
    rows: Tensor, is_shown: np.ndarray, sets: np.ndarray, nobody: Tensor, limits: Limits
) -> np.ndarray:
    """Above 0 where an image is far more like `nobody` than its set's faces are."""
    cosines = torch.cat([part.float() @ nobody for part in rows.split(_ROWS_AT_ONCE)]).numpy()
    for number in np.unique(sets[is_shown]):
        usual = above_usual(cosines[is_shown & (sets == number)], limits.alike)
        cosines[sets == number] -= max(limits.like_nobody, usual)
    return cosines


def centre(
    rows: Tensor, clear: np.ndarray, labels: np.ndarray, sets: np.ndarray, tested: list[Tensor]
) -> Tensor:
    """Remove what a set's people share, such as its camera. Returns the test people, centred."""
    sizes = torch.from_numpy(np.bincount(labels[clear], minlength=len(sets)))
    means = sums_by(labels[clear], len(sets), rows, clear).div_(sizes.clamp(min=1)[:, None])
    # Few people are no measure of what all share, so their mean is drawn toward a wider one.
    common = means.sum(0) / (sizes.count_nonzero() + 5)

    def shared(people: Tensor) -> Tensor:
        return (people.sum(0) + 20 * common) / (people.any(dim=1).sum() + 20)

    offsets = torch.stack([shared(means[sets == number]) for number in range(sets.max() + 1)])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows[part] = functional.normalize(rows[part] - offsets[sets[labels[part]]])
    return torch.cat([means[:0], *(people - shared(people) for people in tested)])


class Scale:
    """Where the cosines of two people's faces lie."""

    def __init__(self, rows: Tensor, clear: np.ndarray, labels: np.ndarray, limits: Limits) -> None:
        self.limits = limits
        sample = clear[:: 1 + len(clear) // SAMPLE]
        cosines = (rows[sample].float() @ rows[sample].float().T).numpy()
        impostors = cosines[labels[sample, None] != labels[sample]]
        low, self.median = 0.0, 0.0
        if len(impostors):
            low, self.median = np.quantile(impostors, [0.1587, 0.5]).tolist()
        # Few labels understate it. Chance alone gives this much in the embedding's dimensions.
        self.deviation = max(self.median - low, rows.shape[1] ** -0.5)

    def at(self, deviations: float) -> float:
        return max(0.0, self.median) + deviations * self.deviation
