"""What the kernels take and return, besides plain tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recognition.head.margins import Margin


@dataclass
class Targets:
    """Each sample's own centre, where this rank holds it."""

    classes: Tensor  # (B,), counted from the shard's start; the shard's length if not held
    rows: Tensor  # (B,): the nearest sub-centre's row in this shard; −1 if not held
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
