"""IResNet, from "ArcFace: Additive Angular Margin Loss for Deep Face Recognition" (Deng, 2019).

Attributes are named as arcface_torch names its parameters, so state dicts move both ways.
"""

from collections.abc import Sequence
from itertools import chain

from torch import Tensor, nn

from recognition.backbones.base import Backbone, fixed_scale_batch_norm, halved
from recognition.errors import InputError

BLOCKS_PER_STAGE = {
    "iresnet18": (2, 2, 2, 2),
    "iresnet34": (3, 4, 6, 3),
    "iresnet50": (3, 4, 14, 3),
    "iresnet100": (3, 13, 30, 3),
    "iresnet200": (6, 26, 60, 6),
}
# The published learning rates assume this deviation of the initial convolution weights.
_WEIGHT_STD = 0.1


def _batch_norm(channels: int, expected_variance: float) -> nn.BatchNorm2d:
    # With the usual running variance of 1, an untrained IResNet-100 overflows fp32 in eval mode.
    norm = nn.BatchNorm2d(channels)
    norm.get_buffer("running_var").fill_(expected_variance)
    return norm


def _conv_and_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, input_variance: float = 1.0
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.normal_(conv.weight, std=_WEIGHT_STD)
    return conv, _batch_norm(outputs, input_variance * inputs * kernel**2 * _WEIGHT_STD**2)


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, input_variance: float) -> None:
        super().__init__()
        self.bn1 = _batch_norm(inputs, input_variance)
        self.conv1, self.bn2 = _conv_and_norm(inputs, outputs, 3)
        self.prelu = nn.PReLU(outputs)
        self.conv2, self.bn3 = _conv_and_norm(outputs, outputs, 3, stride)
        self.downsample = (
            nn.Sequential(*_conv_and_norm(inputs, outputs, 1, stride, input_variance))
            if stride > 1
            else nn.Identity()
        )

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.prelu(self.bn2(self.conv1(self.bn1(features))))
        return self.bn3(self.conv2(hidden)) + self.downsample(features)


def _stage(inputs: int, outputs: int, blocks: int, blocks_before: int) -> nn.Sequential:
    # Within a stage, each block adds about 1 to the variance of the features.
    return nn.Sequential(
        _Block(inputs, outputs, 2, input_variance=1 + blocks_before),
        *(_Block(outputs, outputs, 1, input_variance=1 + index) for index in range(1, blocks)),
    )


class IResNet(Backbone):
    def __init__(
        self,
        *,
        embedding_dim: int = 512,
        image_size: int = 112,
        dropout: float = 0.0,
        activation_checkpointing: bool = False,
        width: int = 64,
        blocks: Sequence[int] = BLOCKS_PER_STAGE["iresnet50"],
    ) -> None:
        super().__init__(embedding_dim, image_size, activation_checkpointing)
        if len(blocks) != 4:
            raise InputError(f"backbone.blocks is {list(blocks)}; an IResNet needs 4 numbers.")
        self.conv1, self.bn1 = _conv_and_norm(3, width, 3)
        self.prelu = nn.PReLU(width)
        self.layer1 = _stage(width, width, blocks[0], blocks_before=0)
        self.layer2 = _stage(width, 2 * width, blocks[1], blocks_before=blocks[0])
        self.layer3 = _stage(2 * width, 4 * width, blocks[2], blocks_before=blocks[1])
        self.layer4 = _stage(4 * width, 8 * width, blocks[3], blocks_before=blocks[2])
        self.bn2 = _batch_norm(8 * width, 1 + blocks[3])
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(8 * width * halved(image_size, 4) ** 2, embedding_dim)
        self.features = fixed_scale_batch_norm(embedding_dim)

    def extract(self, images: Tensor) -> Tensor:
        features = self.prelu(self.bn1(self.conv1(images)))
        blocks = chain(self.layer1, self.layer2, self.layer3, self.layer4)
        return self.dropout(self.bn2(self.run_blocks(blocks, features)).flatten(1))

    def project(self, features: Tensor) -> Tensor:
        return self.features(self.fc(features))
