"""Matrix products by the fastest route that works here."""

import functools
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """The head chooses the precision of its products itself."""
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def multiply(left: Tensor, right: Tensor, *, recurring: bool = True) -> Tensor:
    """left @ right as a new tensor. Half-precision operands give an fp32 result.

    oneDNN generates code for each new shape, which pays only for a `recurring` one.
    """
    if left.dtype.itemsize == 2:
        if has_fp32_output(left.device):
            return torch.mm(left, right, out_dtype=torch.float32)
        left, right = left.float(), right.float()
    if recurring and left.is_cpu and left.dtype == torch.float32 and right.numel() and has_onednn():
        return onednn_multiply(left, right)
    return torch.mm(left, right)


def onednn_multiply(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@functools.cache
def has_onednn() -> bool:
    """Whether the private operator is there, and is right in the layouts that the head uses."""
    values = torch.arange(35, dtype=torch.float32, device="cpu").view(5, 7)
    pairs = [(values, values.T), (values.T, values), (values, values.T.contiguous())]
    try:
        return all(torch.equal(onednn_multiply(*pair), torch.mm(*pair)) for pair in pairs)
    except (AttributeError, RuntimeError, TypeError):
        return False


@functools.cache
def has_fp32_output(device: torch.device) -> bool:
    """Whether this device multiplies half-precision operands straight into fp32."""
    large = torch.full((16, 16), 256.0, dtype=torch.float16, device=device)
    try:
        return bool((torch.mm(large, large, out_dtype=torch.float32) == 2**20).all())
    except (RuntimeError, TypeError):
        return False
