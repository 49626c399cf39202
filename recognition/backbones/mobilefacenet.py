"""MobileFaceNet, from "MobileFaceNets" (Chen, 2018), with arcface_torch's widths.

Modules nest as arcface_torch names its parameters, so state dicts move both ways.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from recognition.backbones.base import Backbone, halved
from recognition.errors import InputError


class _Chain(nn.Module):
    def __init__(self, *layers: nn.Module, residual: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.residual = residual

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features) if self.residual else self.layers(features)


def _unit(conv: nn.Conv2d, *, activation: bool = True) -> _Chain:
    activations = [nn.PReLU(conv.out_channels)] if activation else []
    return _Chain(conv, nn.BatchNorm2d(conv.out_channels), *activations)


def _pointwise(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 1, bias=False)


def _bottleneck(inputs: int, hidden: int, outputs: int, stride: int) -> _Chain:
    return _Chain(
        _unit(_pointwise(inputs, hidden)),
        _unit(nn.Conv2d(hidden, hidden, 3, stride, padding=1, groups=hidden, bias=False)),
        _unit(_pointwise(hidden, outputs), activation=False),
        residual=stride == 1,
    )


def _repeated(count: int, channels: int, hidden: int) -> _Chain:
    return _Chain(*(_bottleneck(channels, hidden, channels, stride=1) for _ in range(count)))


class MobileFaceNet(Backbone):
    """arcface_torch's `mbf`. Its `mbf_large` is scale=4, blocks=(2, 8, 12, 4)."""

    def __init__(
        self,
        *,
        embedding_dim: int = 512,
        image_size: int = 112,
        dropout: float = 0.0,
        activation_checkpointing: bool = False,
        scale: int = 2,
        blocks: Sequence[int] = (1, 4, 6, 2),
    ) -> None:
        super().__init__(embedding_dim, image_size, activation_checkpointing)
        if len(blocks) != 4:
            raise InputError(f"backbone.blocks is {list(blocks)}; mobilefacenet needs 4 numbers.")
        narrow, wide = 64 * scale, 128 * scale
        self.layers = nn.Sequential(
            _unit(nn.Conv2d(3, narrow, 3, stride=2, padding=1, bias=False)),
            _repeated(blocks[0], narrow, 128)
            if blocks[0] > 1
            else _unit(nn.Conv2d(narrow, narrow, 3, padding=1, groups=64, bias=False)),
            _bottleneck(narrow, 128, narrow, stride=2),
            _repeated(blocks[1], narrow, 128),
            _bottleneck(narrow, 256, wide, stride=2),
            _repeated(blocks[2], wide, 256),
            _bottleneck(wide, 512, wide, stride=2),
            _repeated(blocks[3], wide, 256),
        )
        self.conv_sep = _unit(_pointwise(wide, 512))
        whole_map = nn.Conv2d(512, 512, halved(image_size, 4), groups=512, bias=False)
        self.features = _Chain(
            _unit(whole_map, activation=False),
            nn.Sequential(nn.Flatten(), nn.Dropout(dropout)),
            nn.Linear(512, embedding_dim, bias=False),
            nn.BatchNorm1d(embedding_dim),
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def extract(self, images: Tensor) -> Tensor:
        return self.run_blocks(self.layers, images)

    def project(self, features: Tensor) -> Tensor:
        return self.features(self.conv_sep(features))
