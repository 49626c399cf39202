"""Stage 2: each label's faces fall into parts that are unlike each other."""

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor

from recognition.curation.judging.scale import SAMPLE, Scale, sums_by
from recognition.inference.neighbours import members_of


class Parts:
    """Each has a `label`, a `size`, a row of `means`, and a `home`: its label's largest part."""

    def __init__(
        self, rows: Tensor, clear: np.ndarray, labels: np.ndarray, sets: np.ndarray, scale: Scale
    ) -> None:
        self._limits = limits = scale.limits
        levels = np.full(sets.max() + 1, scale.at(limits.unlike))
        self._divide(rows, clear, labels[clear], levels[sets])
        is_home = self.home == np.arange(len(self.home))
        fits = np.where(is_home, self.cohesion, self.products(self.means, self.home))
        self.stranger_limits = np.zeros(len(levels))
        for number in range(len(levels)):
            known = (sets[self.label] == number) & ~(is_home & (self.size == 1))
            of_images = fits[known].repeat(self.size[known])
            self.stranger_limits[number] = limit = _stranger_limit(of_images, scale)
            hard = _hard_faces(of_images, scale) / max(1, len(of_images)) if limit == -1 else 0
            if hard > limits.many_hard or self.usual(known) < scale.at(limits.alike):
                levels[number] = -1
            elif hard > limits.some_hard:
                levels[number] = scale.at(limits.plainly_unlike)
        self.is_judged = levels > -1
        self.may_move = levels == scale.at(limits.unlike)
        if not self.may_move.all():
            self._divide(rows, clear, labels[clear], levels[sets])
        self.set = sets[self.label]

    def _divide(
        self, rows: Tensor, clear: np.ndarray, labels: np.ndarray, levels: np.ndarray
    ) -> None:
        codes = labels.astype(np.int64) << 32
        for members, level in zip(members_of(labels), levels, strict=False):
            if level == -1:
                continue
            for start in range(0, len(members), SAMPLE):
                some = members[start : start + SAMPLE]
                codes[some] += start + _divided(rows[clear[some]].float().numpy(), level)
        codes, self.of_image, self.size = np.unique(codes, return_inverse=True, return_counts=True)
        self.label = codes >> 32
        self.means = sums_by(self.of_image, len(codes), rows, clear)
        self.means /= torch.from_numpy(self.size)[:, None]
        self.home = self.first_by(-self.size)
        # The mean cosine between a part's own faces.
        squares = self.means.norm(dim=1).square().numpy()
        self.cohesion = (squares * self.size - 1) / (self.size - 1).clip(min=1)

    def first_by(self, *keys: np.ndarray) -> np.ndarray:
        """For each part, that of its label with the lowest keys."""
        order = np.lexsort((*keys[::-1], self.label))
        return order[self.label[order].searchsorted(self.label)]

    def usual(self, chosen: np.ndarray) -> float:
        """The cosine within a person. If no label has two faces, nothing speaks against one."""
        homes = chosen & (self.size > 1) & (self.home == np.arange(len(self.home)))
        return float(np.median(self.cohesion[homes])) if homes.any() else self._limits.surely_one

    def products(self, others: Tensor, places: np.ndarray) -> np.ndarray:
        """Of each part's mean with the row of `others` in its place."""
        some = zip(self.means.split(4096), torch.from_numpy(places).split(4096), strict=True)
        return torch.cat([(means * others[rows]).sum(1) for means, rows in some]).numpy()


def _divided(faces: np.ndarray, lowest: float) -> np.ndarray:
    cosines = faces @ faces.T
    if len(faces) < 2 or cosines.min() > lowest:
        return np.zeros(len(faces), np.int64)
    distances = (1 - cosines[~np.tri(len(faces), dtype=bool)]).clip(min=0)
    return fcluster(linkage(distances, "average"), 1 - lowest, "distance") - 1


def _stranger_limit(fits: np.ndarray, scale: Scale) -> float:
    """The cosine to a label's home below which an image is taken for someone else's.

    Hard faces thin out toward the impostors' cosines, and other people's pile up there. The more
    those outnumber these, the higher it is. In a clean set, or for a weak model, it is -1.
    """
    hard = _hard_faces(fits, scale) + 1
    ratio = np.sum(fits < scale.at(scale.limits.hard_from)) / hard - 0.5
    return (
        scale.at(min(scale.limits.highest_for_strangers, 1 + 0.75 * np.log2(ratio)))
        if ratio > 1.25
        else -1.0
    )


def _hard_faces(fits: np.ndarray, scale: Scale) -> int:
    lowest, highest = scale.at(scale.limits.hard_from), scale.at(scale.limits.hard_to)
    return int(np.sum((fits > lowest) & (fits < highest)))
