"""Running statistics, which a forward pass changes before the step is known to be good."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor


class Statistics:
    """Buffers and a copy of them. Each method takes a few launches, however many there are."""

    def __init__(self, buffers: Iterable[Tensor], device: torch.device) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in buffers:
            if buffer.numel():
                by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self._groups, self._device = list(map(_Alike, by_dtype.values())), device

    def save(self) -> None:
        for group in self._groups:
            torch._foreach_copy_(group.views, group.buffers)
            group.saved.copy_(group.flat)

    def largest(self) -> Tensor:
        """The largest magnitude now, which is not finite if any value is not."""
        floats = [own for group in self._groups for own in group.buffers if own.is_floating_point()]
        return torch.nn.utils.get_total_norm(floats, math.inf).to(self._device, non_blocking=True)

    def restore(self, condition: Tensor | None = None) -> None:
        """Go back to the saved values, or only if the boolean scalar `condition` holds."""
        for group in self._groups:
            if condition is None:
                group.flat.copy_(group.saved)
            else:
                torch._foreach_copy_(group.views, group.buffers)
                torch.where(condition, group.saved, group.flat, out=group.flat)
            torch._foreach_copy_(group.buffers, group.views)


class _Alike:
    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers, sizes = buffers, [buffer.numel() for buffer in buffers]
        self.flat, self.saved = buffers[0].new_empty((2, sum(sizes)))
        pieces = zip(self.flat.split(sizes), buffers, strict=True)
        self.views = [piece.view(buffer.shape) for piece, buffer in pieces]
