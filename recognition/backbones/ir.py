"""The IR networks of "AdaFace: Quality Adaptive Margin for Face Recognition" (Kim, 2022).

Unlike IResNet, a block that keeps its width has no weights in its shortcut. Modules nest as AdaFace
and CVLface name their parameters.

Their parent, in face.evoLVe, FaceX-Zoo and InsightFace_Pytorch, is the *original*. It has no
BatchNorm after a block's first convolution, and its last BatchNorm has weights.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from recognition.backbones.base import Backbone, halved
from recognition.errors import InputError


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [conv, nn.BatchNorm2d(outputs)]


class _SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.fc1 = nn.Conv2d(channels, channels // 16, 1, bias=False)
        self.fc2 = nn.Conv2d(channels // 16, channels, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return features * self.fc2(self.fc1(features.mean((2, 3), keepdim=True)).relu()).sigmoid()


class _Block(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int,
        *,
        bottleneck: bool,
        squeeze_excite: bool,
        is_original: bool,
    ) -> None:
        super().__init__()
        self.shortcut_layer = (
            nn.MaxPool2d(1, stride)
            if inputs == outputs
            else nn.Sequential(*_conv_norm(inputs, outputs, 1, stride))
        )
        hidden, kernels = (outputs // 4, (1, 3, 1)) if bottleneck else (outputs, (3, 3))
        layers: list[nn.Module] = [nn.BatchNorm2d(inputs)]
        for number, kernel in enumerate(kernels[:-1]):
            conv, norm = _conv_norm(hidden if number else inputs, hidden, kernel)
            layers += [conv] if is_original else [conv, norm]
            layers.append(nn.PReLU(hidden))
        self.res_layer = nn.Sequential(*layers, *_conv_norm(hidden, outputs, kernels[-1], stride))
        if squeeze_excite:
            name = str(len(self.res_layer)) if is_original else "se_block"
            self.res_layer.add_module(name, _SqueezeExcite(outputs))

    def forward(self, features: Tensor) -> Tensor:
        return self.res_layer(features) + self.shortcut_layer(features)


class IRNet(Backbone):
    """The defaults are IR-50."""

    def __init__(
        self,
        is_original: bool,
        /,
        *,
        embedding_dim: int = 512,
        image_size: int = 112,
        dropout: float = 0.4,
        activation_checkpointing: bool = False,
        blocks: Sequence[int] = (3, 4, 14, 3),
        bottleneck: bool = False,
        squeeze_excite: bool = False,
    ) -> None:
        super().__init__(embedding_dim, image_size, activation_checkpointing)
        if len(blocks) != 4:
            raise InputError(f"backbone.blocks is {list(blocks)}; ir needs 4 numbers.")
        self.input_layer = nn.Sequential(*_conv_norm(3, 64, 3), nn.PReLU(64))
        self.body, width = nn.ModuleList(), 64
        block = partial(
            _Block, bottleneck=bottleneck, squeeze_excite=squeeze_excite, is_original=is_original
        )
        for stage, count in enumerate(blocks):
            outputs = (256 if bottleneck else 64) * 2**stage
            for stride in [2] + [1] * (count - 1):
                self.body.append(block(width, outputs, stride))
                width = outputs
        self.output_layer = nn.Sequential(
            nn.BatchNorm2d(width),
            nn.Dropout(dropout),
            nn.Flatten(),
            nn.Linear(width * halved(image_size, 4) ** 2, embedding_dim),
            nn.BatchNorm1d(embedding_dim, affine=is_original),
        )

    def extract(self, images: Tensor) -> Tensor:
        return self.run_blocks(self.body, self.input_layer(images))

    def project(self, features: Tensor) -> Tensor:
        return self.output_layer(features)
