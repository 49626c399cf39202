"""The backbone as a step runs it: under DDP, and on a CPU clear of oneDNN's weak spots."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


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
