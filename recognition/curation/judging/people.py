"""Stage 3: parts join across all labels, where they are more alike than a set's own people are."""

import numpy as np
import torch
from torch import Tensor

from recognition.curation.cluster import Groups
from recognition.curation.judging.parts import Parts
from recognition.curation.judging.scale import Scale, above_usual
from recognition.inference.neighbours import neighbours

# The columns of the tallies, which add up as parts join. The rest count labels in each set.
_SIZE, _SIZE_TIMES_BAR, _FIRST_SET = range(3)
_LOOK_ALIKES = 8


class People(Groups):
    """The joined parts.

    A set's labels are mostly different people, so they show how alike two people can be: in
    general, which gives the `limit`, and for one label, whose look-alike sets its `bar`.
    """

    def __init__(self, parts: Parts, scale: Scale) -> None:
        limits = scale.limits
        is_main = 2 * parts.size > np.bincount(parts.label, parts.size)[parts.label]
        in_sets = (parts.set[:, None] == np.arange(len(parts.is_judged))) & is_main[:, None]
        self.limit = scale.at(limits.alike)
        in_one_set = np.where(parts.is_judged, 0, limits.may_be_copy)
        cosines = np.zeros((len(is_main), _LOOK_ALIKES), np.float32)
        for number, is_in in enumerate(in_sets.T):
            with_itself, _ = neighbours(parts.means[is_in], parts.means[is_in], 1 + _LOOK_ALIKES)
            cosines[is_in] = with_itself[:, 1:]
            if is_in.sum() >= limits.fewest_for_look_alikes:
                nearest = np.where(cosines < limits.surely_one, cosines, 0)[is_in].max(axis=1)
                usual = above_usual(nearest, 3)
                median, high = np.quantile(nearest, [0.5, 0.9])
                self.limit = max(self.limit, min(usual, limits.surely_one))
                in_one_set[number] = max(in_one_set[number], median + 4 * (high - median))
        apart = (in_one_set.clip(max=limits.may_be_copy) - self.limit).clip(
            min=limits.apart_in_a_set * scale.deviation
        )
        # A model with a wide spread must not be asked for more than copies of one face score.
        room = max(0, limits.may_be_copy - self.limit)
        apart = np.where(parts.is_judged, apart.clip(max=room), apart)
        is_another = cosines < self.limit + apart[parts.set, None]
        bars = np.where(is_another, cosines, 0).max(axis=1) + scale.deviation
        self._apart = torch.from_numpy(apart).float()
        tallies = np.column_stack([parts.size, parts.size * bars, in_sets])
        super().__init__(parts.means.clone(), torch.from_numpy(tallies).float())
        self._lowest_product = limits.share_of_usual * parts.usual(is_main)
        self.of_part = self.join(0)

    def sizes(self) -> np.ndarray:
        """For each part, the number of faces of its person."""
        return self.tallies[:, _SIZE].numpy()[self.of_part]

    def cosines_to_rest(self, parts: Parts) -> np.ndarray:
        """Of each part to the other faces of its person."""
        sizes, lengths = self.sizes(), self.lengths.numpy()[self.of_part]
        squares = parts.means.norm(dim=1).square().numpy()
        to_all = sizes * parts.products(self.means, self.of_part)
        to_itself = parts.size * squares
        rest = (sizes * lengths) ** 2 - parts.size * (2 * to_all - to_itself)
        return (to_all - to_itself) / np.sqrt(squares * rest.clip(min=1e-6))

    def likeness(self, links: Tensor, products: Tensor) -> Tensor:
        lengths, tallies = self.lengths[links].prod(dim=1), self.tallies[links]
        apart = tallies[..., _FIRST_SET:].bool().all(dim=1).float() @ self._apart
        bar = (tallies[..., _SIZE_TIMES_BAR] / tallies[..., _SIZE]).amax(dim=1)
        needed = (self._lowest_product / lengths).maximum(bar)
        return products / lengths - needed.maximum(self.limit + apart)
