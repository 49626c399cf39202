"""How a network wants its pixels, and the way there from our RGB in [-1, 1]."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_HALF_RANGE = 127.5


@dataclass(frozen=True)
class Pixels:
    """The input is (pixel - mean) / std, for pixels from 0 to 255.

    `mean` and `std` are given for red, green and blue, whatever the `color_order`.
    """

    color_order: str = "RGB"
    mean: Sequence[float] = (_HALF_RANGE,) * 3
    std: Sequence[float] = (_HALF_RANGE,) * 3

    @property
    def scales(self) -> list[float]:
        return [_HALF_RANGE / std for std in self.std]

    @property
    def shifts(self) -> list[float]:
        return [(_HALF_RANGE - mean) / std for mean, std in zip(self.mean, self.std, strict=True)]

    @property
    def is_rescaled(self) -> bool:
        return any(value != _HALF_RANGE for value in (*self.mean, *self.std))

    def convert(self, images: Tensor) -> Tensor:
        if self.is_rescaled:
            # With plain numbers, nothing has to be copied to the device or saved with the weights.
            channels = zip(images.split(1, dim=1), self.scales, self.shifts, strict=True)
            images = torch.cat([own * scale + shift for own, scale, shift in channels], dim=1)
        return images.flip(1) if self.color_order == "BGR" else images

    def __str__(self) -> str:
        if len(set(self.mean)) == len(set(self.std)) == 1:
            low, high = ((level - self.mean[0]) / self.std[0] for level in (0, 255))
            return f"{self.color_order} from {low:.3g} to {high:.3g}"
        mean, std = (" ".join(f"{value:g}" for value in own) for own in (self.mean, self.std))
        return f"{self.color_order} with mean {mean} and std {std}"
