"""Variants that change the negatives' cosines before the softmax."""

import copy

import torch
from torch import Tensor

from recognition.head.margins import Margin


class NegativeRules:
    """Sub-centres, then inter-class filtering, then the margin's own rule, for one batch."""

    def __init__(
        self,
        sub_centers: int,
        filter_threshold: float | None,
        margin: Margin,
        target_cosines: Tensor,
    ) -> None:
        self._sub_centers, self._filter_threshold = sub_centers, filter_threshold
        # A tile may be recomputed after a later batch has moved the margin's statistics.
        self._margin = copy.deepcopy(margin) if margin.changes_negatives else None
        self._target_cosines = target_cosines

    @property
    def change_nothing(self) -> bool:
        return self._sub_centers == 1 and self._filter_threshold is None and self._margin is None

    def __call__(self, cosines: Tensor) -> tuple[Tensor, Tensor | None]:
        """New values for a tile (rows, B), and their slopes unless all are 1.

        A sub-centre that is not its class's nearest gets −inf.
        """
        values, slopes = cosines, None
        if self._filter_threshold is not None:
            too_close = cosines > self._filter_threshold
            values, slopes = cosines.masked_fill(too_close, 0), (~too_close).to(cosines.dtype)
        if self._margin is not None:
            values, own_slopes = self._margin.negatives(values, self._target_cosines)
            slopes = own_slopes if slopes is None else slopes * own_slopes
        if self._sub_centers > 1:
            shape = (len(cosines) // self._sub_centers, self._sub_centers, cosines.shape[1])
            nearest = cosines.view(shape).max(1, keepdim=True).indices
            kept = values.view(shape).gather(1, nearest)
            values = cosines.new_full(shape, -torch.inf).scatter_(1, nearest, kept).flatten(0, 1)
        return values, slopes
