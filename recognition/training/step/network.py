"""The backbone as a step runs it: under DDP, and on a CPU clear of oneDNN's weak spots."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

_WIDE_GROUP = 16


def under_ddp(backbone: nn.Module, device: torch.device) -> DistributedDataParallel:
    # BatchNorm statistics stay per rank. PyTorch has renamed the argument that says so.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(
        backbone,
        [device] if device.type == "cuda" else None,
        gradient_as_bucket_view=True,
        **options,
    )


def spare_narrow_shortcuts(backbone: nn.Module) -> None:
    """Have strided 1×1 convolutions of few channels pick their pixels first, to the same effect.

    With AVX-512, oneDNN's backward pass for such a layer writes out of bounds in channels-last.
    """
    for layer in backbone.modules():
        if not isinstance(layer, nn.Conv2d) or layer.in_channels >= 16:
            continue
        if layer.kernel_size == (1, 1) and layer.padding == (0, 0) and layer.stride != (1, 1):
            layer.register_forward_pre_hook(partial(_pick_pixels, layer.stride))
            layer.stride = (1, 1)


def _pick_pixels(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :, :: stride[0], :: stride[1]]


class _WidenedConv(nn.Conv2d):
    """Its groups are joined into ones of 16 channels, with zeros between them."""

    def forward(self, features: Tensor) -> Tensor:
        joined = _WIDE_GROUP * self.groups // self.in_channels
        group = torch.arange(self.out_channels) * self.groups // self.out_channels
        is_own = nn.functional.one_hot(group % joined, joined).to(self.weight)
        weight = (is_own[:, :, None, None, None] * self.weight[:, None]).flatten(1, 2)
        settings = self.stride, self.padding, self.dilation, self.groups // joined
        return nn.functional.conv2d(features, weight, self.bias, *settings)


def widen_narrow_groups(backbone: nn.Module) -> None:
    """oneDNN has no fast code for groups of two channels, which MobileFaceNet has in one layer."""
    for layer in backbone.modules():
        if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros":
            continue
        has_pairs = layer.in_channels == layer.out_channels == 2 * layer.groups
        if has_pairs and layer.in_channels % _WIDE_GROUP == 0:
            layer.__class__ = _WidenedConv
