"""Thresholds whose false accept rates hold on new people, and the one to take for a question.

The evidence is couples of people, not pairs of images: more pictures of the same few people say
little about others. A rate is claimed where its upper 95% bound allows it, and never extrapolated.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from scipy.special import gammaincinv
from torch import Tensor

from recognition.errors import InputError
from recognition.models import Threshold

RATES = [float(f"{digit}e-{power}") for power in range(1, 8) for digit in (5, 2, 1)]
_LEVELS = np.linspace(-1, 1, 2001)
_CONFIDENCE = 0.95
# New faces are never quite of a set's kind, so even a large set must show half of a claimed rate.
MARGIN = 2
_MOST_IMAGES, _ROWS_AT_ONCE = 12_000, 256
_LOW_GENUINE = 0.02
_ALL_ALIKE = 0.99  # a mean cosine


class Thresholds(dict[float, Threshold]):
    """By FAR: those of the first set that hold for this mirroring.

    Any other rate can be asked for too, down to the lowest that the set could show.
    """

    def __init__(self, stored: Iterable[Threshold], mirror: bool) -> None:
        fitting = [entry for entry in stored if entry.mirror == mirror]
        super().__init__({entry.far: entry for entry in fitting if entry.set == fitting[0].set})

    def __missing__(self, far: float) -> Threshold:
        if not self:
            raise KeyError(f"This model has no stored threshold. {how_to_calibrate(far)}")
        if (found := self.at(far)).far > far:
            raise KeyError(
                f"{found.set} could not show a FAR of {far:g}. The strictest threshold is "
                f"thresholds[{found.far:g}]. {how_to_calibrate(far)}"
            )
        return found

    def at(self, far: float) -> Threshold:
        """Below the lowest rate, the answer is that rate's, as its `.far` says."""
        known = [self[rate] for rate in sorted(self)]
        far, logs = max(far, known[0].far), np.log([entry.far for entry in known])
        cosine, tar = (
            float(np.interp(math.log(far), logs, [getattr(entry, key) for entry in known]))
            for key in ("cosine", "tar")
        )
        return self.get(far) or replace(known[0], far=far, cosine=cosine, tar=tar)


def check_tells_apart(embeddings: Tensor, set_name: str) -> None:
    """From unit rows of several people."""
    if (cosine := float(embeddings.mean(dim=0).square().sum())) > _ALL_ALIKE:
        raise InputError(
            f"The model gives nearly the same embedding for every face of {set_name}, with a mean "
            f"cosine of {cosine:.4f}, so no threshold can part them. Check that it is trained, and "
            "that it was imported with the pixels that it wants."
        )


def how_to_calibrate(far: float, aim: str | None = None) -> str:
    """`aim` says what the FAR is needed for, if the user did not ask for it."""
    rate = next((rate for rate in RATES if rate <= far), far)
    people = math.ceil(0.5 + math.sqrt(0.25 + 2 * gammaincinv(1, _CONFIDENCE) / rate))
    return (
        f"For {aim or f'a FAR of {rate:.2g}'}, calibrate the model on a set of {people:,} or more "
        "people that it has not trained on: `recognition export MODEL --out FILE.onnx --calibrate "
        "SET`."
    )


def thresholds_of_all_pairs(
    embeddings: Tensor, labels: np.ndarray, set_name: str, mirror: bool
) -> list[Threshold]:
    """From unit rows, and the person of each."""
    chosen = evenly_by_person(labels, _MOST_IMAGES)
    _, people, sizes = np.unique(labels[chosen], return_inverse=True, return_counts=True)
    embeddings, weights = embeddings[torch.from_numpy(chosen)], 1 / sizes[people]
    counts, genuine = np.zeros((len(sizes), len(_LEVELS) + 1)), []
    for row, person in enumerate(people):
        if row % _ROWS_AT_ONCE == 0:
            tile = (embeddings[row : row + _ROWS_AT_ONCE] @ embeddings.T).numpy()
        cosines, is_own = tile[row % _ROWS_AT_ONCE], people == person
        shares = weights[row] * weights * ~is_own
        counts[person] += np.bincount(_levels_below(cosines), shares, counts.shape[1])
        genuine.append(cosines[:row][is_own[:row]])
    couples = np.full(len(sizes), len(sizes) - 1)
    return _thresholds(counts, couples, np.concatenate(genuine), set_name, mirror)


def thresholds_of_pairs(
    cosines: np.ndarray, same: np.ndarray, people: np.ndarray, set_name: str, mirror: bool
) -> list[Threshold]:
    """From listed pairs, and the people (2, N) on either side of them."""
    sides = np.unique(people[:, ~same], return_inverse=True)[1].reshape(2, -1)
    distinct, couple, sizes = np.unique(
        np.sort(sides, axis=0), axis=1, return_inverse=True, return_counts=True
    )
    # Where thousands of people have a pair or two each, some share a row. That loses no evidence.
    counts = np.zeros((min(sides.max() + 1, _MOST_IMAGES), len(_LEVELS) + 1))
    for side in sides % len(counts):
        np.add.at(counts, (side, _levels_below(cosines[~same])), 1 / sizes[couple.ravel()])
    couples = np.bincount(distinct.ravel() % len(counts))
    return _thresholds(counts, couples, cosines[same], set_name, mirror)


def evenly_by_person(labels: np.ndarray, limit: int) -> np.ndarray:
    """Up to `limit` positions: two images of each person first, then a third of each, and so on."""
    order = np.argsort(labels, kind="stable")
    turns = np.arange(len(order)) - labels[order].searchsorted(labels[order])
    return np.sort(order[np.argsort(turns.clip(min=1), kind="stable")[:limit]])


def _levels_below(cosines: np.ndarray) -> np.ndarray:
    return np.ceil((cosines.clip(-1, 1) + 1) * (len(_LEVELS) // 2)).astype(np.int64)


def _thresholds(
    counts: np.ndarray, couples: np.ndarray, genuine: np.ndarray, set_name: str, mirror: bool
) -> list[Threshold]:
    """`counts[i, k]` of person i's `couples[i]` score above just k levels, in shares of pairs."""
    total = couples.sum() / 2
    if not total:
        return []
    above = counts[:, :0:-1].cumsum(axis=1)[:, ::-1]
    rates = above.sum(axis=0) / (2 * total)
    # If a few people draw most of the errors, the couples are worth fewer independent ones. A sum
    # over people holds each couple's own variance twice, so that is taken out once.
    variance = np.square(above - np.outer(couples, rates)).sum(axis=0) / total**2 - rates / total
    worth = total / np.maximum(1, variance * total / rates.clip(min=1e-30))
    bounds = np.maximum(gammaincinv(worth * rates + 1, _CONFIDENCE) / worth, MARGIN * rates)
    bounds = np.maximum.accumulate(bounds[::-1])[::-1]
    cosines = {far: _LEVELS[np.argmax(bounds <= far)] for far in RATES if bounds[-1] <= far}
    if cosines and len(genuine):
        # A small set leaves a gap below its genuine pairs. Its middle costs little, and is safer.
        low = cosines[min(cosines)]
        cosines[min(cosines)] = max(low, (low + np.quantile(genuine, _LOW_GENUINE)) / 2)
    return [
        Threshold(
            far,
            round(float(cosine), 4),
            float(np.mean(genuine > cosine)) if len(genuine) else 0.0,
            set_name,
            mirror,
            people=len(couples),
        )
        for far, cosine in cosines.items()
    ]
