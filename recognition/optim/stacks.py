"""Scratch memory in which parameters of one shape lie together, so one operator serves them all."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Stacks:
    """For parameters of one dtype and device.

    Attributes:
        order: the parameters' positions, sorted so that equal shapes are neighbours.
        views: for each parameter, a tensor with its shape and layout.
        stacks: for each shape, those views as the rows of a matrix, following `order`.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        by_shape: dict[torch.Size, list[int]] = {}
        for position, parameter in enumerate(parameters):
            by_shape.setdefault(parameter.shape, []).append(position)
        self.order = [position for alike in by_shape.values() for position in alike]
        self.shapes = list(by_shape)
        self.flat = parameters[0].new_empty(sum(parameter.numel() for parameter in parameters))
        sizes = [len(alike) * shape.numel() for shape, alike in by_shape.items()]
        self.stacks, self.views = [], list(parameters)
        for (shape, alike), memory in zip(by_shape.items(), self.flat.split(sizes), strict=True):
            self.stacks.append(memory.view(len(alike), shape.numel()))
            for position, row in zip(alike, self.stacks[-1], strict=True):
                strides = torch.empty_like(parameters[position], device="meta").stride()
                self.views[position] = row.as_strided(shape, strides)


def laid_out_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Fused optimizers pair values by their place in memory."""
    alike = (tensor.dtype, tensor.stride()) == (other.dtype, other.stride())
    return tensor if alike else torch.empty_like(other).copy_(tensor)
