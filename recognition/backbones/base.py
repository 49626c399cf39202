"""What all backbones share: their pixels, the fp32 ending and activation checkpointing."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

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
            images = torch.cat(
                [channel * scale + shift for channel, scale, shift in channels], dim=1
            )
        if self.color_order == "BGR":  # `flip` is exported as a Slice that OpenCV 4 cannot read.
            return torch.cat(images.split(1, dim=1)[::-1], dim=1)
        return images

    def __str__(self) -> str:
        if len(set(self.mean)) == len(set(self.std)) == 1:
            low, high = ((level - self.mean[0]) / self.std[0] for level in (0, 255))
            return f"{self.color_order} from {low:.3g} to {high:.3g}"
        mean, std = (" ".join(f"{value:g}" for value in levels) for levels in (self.mean, self.std))
        return f"{self.color_order} with mean {mean} and std {std}"


class Backbone(nn.Module):
    """Images (N, 3, image_size, image_size) in, fp32 embeddings (N, embedding_dim) out.

    A parameter that is built with `requires_grad=False` is meant to stay frozen. The modules named
    in `frozen_norms` stay in eval mode, so that they use and keep their statistics.
    """

    takes_channels_last = True

    def __init__(
        self, embedding_dim: int, image_size: int, activation_checkpointing: bool = False
    ) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        self.image_size = image_size
        self.activation_checkpointing = activation_checkpointing
        self.pixels = Pixels()
        self.frozen_norms: list[str] = []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for name in self.frozen_norms:
            self.get_submodule(name).eval()
        return self

    def extract(self, images: Tensor) -> Tensor:
        """The bulk of the network. It runs in the caller's precision."""
        raise NotImplementedError

    def project(self, features: Tensor) -> Tensor:
        """The last projection and BatchNorm. Their long sums would overflow fp16."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        features = self.extract(self.pixels.convert(images))
        device = features.device.type
        if device == "meta" or not torch.is_autocast_enabled(device):
            return self.project(features)
        with torch.autocast(device, enabled=False):
            return self.project(features.float())

    def run_blocks(self, blocks: Iterable[nn.Module], features: Tensor) -> Tensor:
        """Apply blocks in turn. With checkpointing, only their inputs are kept for backward."""
        recompute = self.activation_checkpointing and self.training and torch.is_grad_enabled()
        for block in blocks:
            features = _checkpointed(block, features) if recompute else block(features)
        return features


def fixed_scale_batch_norm(channels: int) -> nn.BatchNorm1d:
    """The last BatchNorm. Its scale is frozen: a cosine loss would let weight decay zero it."""
    norm = nn.BatchNorm1d(channels)
    norm.weight.requires_grad_(False)
    return norm


def halved(side: int, times: int) -> int:
    """The side of a feature map after `times` padded convolutions of stride 2."""
    return -(-side // 2**times)


def _checkpointed(block: nn.Module, features: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        # A compiled graph applies each change to a buffer once, however often it recomputes.
        return checkpoint(block, features, use_reentrant=False)
    return checkpoint(
        block,
        features,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), _scratch_buffers(block)),
    )


@contextmanager
def _scratch_buffers(block: nn.Module) -> Iterator[None]:
    """Give the recomputation copies of the BatchNorm statistics, so that a batch counts once."""
    originals = [
        (module, name, buffer)
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    for module, name, buffer in originals:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)
