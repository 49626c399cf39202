"""The head's inner loops behind one interface: plain PyTorch, C for CPUs and Triton for GPUs."""

import functools
import warnings

import torch

from recognition.errors import SlowPathWarning
from recognition.head.kernels.plain import Kernels
from recognition.head.kernels.records import AdamRule, LossRule, SgdRule, Targets, without_autocast
from recognition.head.kernels.verify import check_against_plain


@functools.cache
def choose_kernels(
    device: torch.device, dtype: torch.dtype, width: int, product_dtype: torch.dtype, fused: bool
) -> Kernels:
    """The fused kernels if they build and agree with the plain ones here, else the plain ones."""
    if not fused or dtype != torch.float32 or device.type not in ("cpu", "cuda"):
        return Kernels(device)
    try:
        kernels = _fused_kernels(device)
        check_against_plain(kernels, width, product_dtype)
    except Exception as error:  # Compilers and drivers fail in many ways, and none need be fatal.
        warnings.warn(
            f"The head's fused kernels cannot be used on {device}, so plain PyTorch takes over, "
            f"which is slower. {type(error).__name__}: {error}",
            SlowPathWarning,
            stacklevel=2,
        )
        return Kernels(device)
    return kernels


def _fused_kernels(device: torch.device) -> Kernels:
    if device.type == "cpu":
        from recognition.head.kernels.cpu import CpuKernels

        return CpuKernels(device)
    if torch.version.hip:
        raise NotImplementedError("They are written for NVIDIA's GPUs, and this PyTorch has ROCm.")
    from recognition.head.kernels.gpu import TritonKernels

    return TritonKernels(device)
