"""Residual networks that train in minutes on a CPU.

They work on a shrunken image, in channels-last and with ReLU, whose backward pass is far cheaper
on a CPU than PReLU's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from recognition.backbones.base import Backbone, fixed_scale_batch_norm, halved
from recognition.errors import InputError


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = _conv_norm(inputs, outputs, 3, stride)
        self.second = _conv_norm(outputs, outputs, 3)
        # There is no padding, but older ONNX runtimes would count a window's overhang as such.
        pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
        self.shortcut = (
            nn.Sequential(pool, _conv_norm(inputs, outputs, 1)) if stride > 1 else nn.Identity()
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.second(self.first(features).relu_()) + self.shortcut(features)


class SmallNet(Backbone):
    """A stem of `width` channels, then a stage for each number in `blocks`.

    The stem and each stage halve the size, and a stage doubles the channels. The defaults give
    nine 3×3 convolutions.
    """

    def __init__(
        self,
        *,
        embedding_dim: int = 128,
        image_size: int = 112,
        dropout: float = 0.3,
        activation_checkpointing: bool = False,
        width: int = 16,
        blocks: Sequence[int] = (2, 2),
    ) -> None:
        super().__init__(embedding_dim, image_size, activation_checkpointing)
        if len(blocks) > 5:
            raise InputError(f"backbone.blocks is {list(blocks)}; give at most 5 stages.")
        self.stem = _conv_norm(3, width, 3, stride=2)
        self.blocks = nn.ModuleList()
        for count in blocks:
            self.blocks.append(_Block(width, 2 * width, stride=2))
            width *= 2
            self.blocks.extend(_Block(width, width, stride=1) for _ in range(count - 1))
        self.norm = nn.BatchNorm2d(width)
        self.dropout = nn.Dropout(dropout)
        side = halved(self.working_side, 1 + len(blocks))
        self.projection = nn.Linear(width * side**2, embedding_dim, bias=False)
        self.embedding_norm = fixed_scale_batch_norm(embedding_dim)

    @property
    def working_side(self) -> int:
        return self.image_size // 2

    def shrink(self, images: Tensor) -> Tensor:
        return functional.avg_pool2d(images, 2)

    def extract(self, images: Tensor) -> Tensor:
        shrunken = self.shrink(images).contiguous(memory_format=torch.channels_last)
        features = self.run_blocks(self.blocks, self.stem(shrunken).relu_())
        # Flattened in memory order: a gradient in another layout slows every layer before it.
        return self.dropout(self.norm(features).permute(0, 2, 3, 1).flatten(1))

    def project(self, features: Tensor) -> Tensor:
        return self.embedding_norm(self.projection(features))


class ShallowNet(SmallNet):
    """The same design at 88 pixels of 112. On a small set, detail helps more than depth does."""

    @property
    def working_side(self) -> int:
        return self.image_size * 88 // 112

    def shrink(self, images: Tensor) -> Tensor:
        return functional.interpolate(images, self.working_side, mode="bilinear")
