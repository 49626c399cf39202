"""What the kernels take and return, and their matrix products by the fastest route here."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from recognition.head.margins import Margin


@dataclass
class Targets:
    """Each sample's own centre, where this rank holds it."""

    classes: Tensor  # (B,), counted from the shard's start; the shard's length if not held
    rows: Tensor  # (B,): the nearest sub-centre's row; the shard's number of rows if not held
    directions: Tensor  # (B, D) unit centres; zero if not held
    cosines: Tensor  # (B,) in fp64; zero if not held


@dataclass
class LossRule:
    margin: Margin
    scale: float
    strength: float  # the share of the margin that applies, during its warm-up
    rank: int
    dtype: torch.dtype  # of the mean loss


@dataclass
class BatchLoss:
    """Only `mean` has a gradient."""

    mean: Tensor
    statistics: Tensor  # the mean accuracy, target cosine and embedding norm
    target_logits: Tensor  # (B,), with the margin but before scaling
    losses: Tensor  # (B,), without the margin's penalty


@dataclass
class SgdRule:
    """Tensors cover all of this rank's rows. `seed` drives the rounding of bf16 state."""

    centers: Tensor
    velocity: Tensor
    lr: float
    momentum: float
    weight_decay: float
    seed: int
    skip: Tensor | None = None  # an fp32 scalar; unless it is 0, nothing is written


@dataclass
class AdamRule:
    centers: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor  # int32, one for each row
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    seed: int
    skip: Tensor | None = None

    def count_step(self, rows: Tensor) -> None:
        self.steps[rows] += 1 if self.skip is None else self.skip == 0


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
