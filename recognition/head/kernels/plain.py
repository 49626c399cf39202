"""The kernels' interface, written in plain PyTorch. It is also the fused kernels' reference."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from recognition.head.kernels.products import multiply

SMALLEST_NORM = 1e-12


@dataclass
class SgdRule:
    """Tensors cover all of this rank's rows. `seed` drives the rounding of bf16 state."""

    centers: Tensor
    velocity: Tensor
    lr: float
    momentum: float
    weight_decay: float
    seed: int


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


def smallest_exponent(dtype: torch.dtype) -> float:
    """Exponentials below this are flushed to zero, so that no product with them is denormal."""
    return math.log(torch.finfo(dtype).tiny) / 2


class Kernels:
    """`rows` are distinct int64 indices, T of them, and every tensor is contiguous.

    In an update, `gradient` (T, D) × `factor` (a scalar tensor) is for the unit centres. The kernel
    takes it through the normalisation.
    """

    name = "plain"

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def tile_rows(self, batch_size: int) -> int:
        """A CPU's tile stays in its cache. A GPU's has up to 256 MiB of cosines."""
        if self.device.type == "cpu":
            # Each tile also makes two passes over the embeddings, which tell at a large batch.
            return 1024 if batch_size < 512 else 2048
        return 1024 * min(max(2**16 // max(1, batch_size), 1), 64)

    def multiply(self, left: Tensor, right: Tensor, *, recurring: bool = True) -> Tensor:
        """As `products.multiply`. The result is contiguous if `left` is."""
        return multiply(left, right, recurring=recurring)

    def unit_rows(self, centers: Tensor, rows: Tensor, out: Tensor) -> None:
        """Write the rows, normalised, into `out` (T, D)."""
        chosen = centers.index_select(0, rows)
        torch.div(chosen, floored_norms(chosen), out=out)

    def exponentiate(
        self, cosines: Tensor, peaks: Tensor, scale: float, offset: float, out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Raise `peaks` (B,) to the maxima of `cosines` (T, B), which may be overwritten.

        Write exp(scale · (cosine − peak) + offset) into `out`. Return the new peaks, and the sums.
        """
        peaks = torch.maximum(peaks, cosines.amax(0))
        exponents = cosines.sub_(peaks).mul_(scale).add_(offset)
        lowest = smallest_exponent(cosines.dtype)
        # exp is slow where it underflows, so clamp just below the limit and flush afterwards.
        exponentials = exponents.clamp_(min=lowest - 1).exp_()
        functional.threshold(exponentials, math.exp(lowest), 0.0, inplace=True)
        out.copy_(exponentials)
        return peaks, exponentials.sum(0)

    def sgd(self, rule: SgdRule, rows: Tensor, gradient: Tensor, factor: Tensor) -> None:
        weights = rule.centers.index_select(0, rows)
        velocity = _through_norm(gradient, factor, weights).add_(weights, alpha=rule.weight_decay)
        velocity.add_(rule.velocity.index_select(0, rows), alpha=rule.momentum)
        _store(rule.velocity, rows, velocity, rule.seed)
        rule.centers.index_copy_(0, rows, weights.sub_(velocity, alpha=rule.lr))

    def adam(
        self,
        rule: AdamRule,
        rows: Tensor,
        gradient: Tensor | None,
        factor: Tensor | None,
        rate: Tensor | None,
    ) -> Tensor:
        """Advance the moments if `gradient` is given, and take the step if `rate` is.

        Return each row's squared norms of weight and update, (T, 2).
        """
        weights = rule.centers.index_select(0, rows)
        mean = rule.mean.index_select(0, rows).to(weights.dtype)
        square = rule.square.index_select(0, rows).to(weights.dtype)
        if gradient is not None and factor is not None:
            gradient = _through_norm(gradient, factor, weights)
            mean.lerp_(gradient, 1 - rule.beta1)
            square.mul_(rule.beta2).addcmul_(gradient, gradient, value=1 - rule.beta2)
            _store(rule.mean, rows, mean, rule.seed)
            _store(rule.square, rows, square, ~rule.seed)
            rule.steps[rows] += 1
        steps = rule.steps[rows, None].double()
        mean /= (1 - rule.beta1**steps).to(mean.dtype)
        square /= (1 - rule.beta2**steps).to(mean.dtype)
        update = mean.div_(square.sqrt_().add_(rule.eps)).add_(weights, alpha=rule.weight_decay)
        norms = [torch.linalg.vector_norm(values, dim=1) for values in (weights, update)]
        if rate is not None:
            rule.centers.index_copy_(0, rows, weights.addcmul_(update, rate, value=-1))
        return torch.stack(norms, dim=1).square_()


def floored_norms(weights: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weights, dim=-1, keepdim=True).clamp_(min=SMALLEST_NORM)


def _through_norm(gradient: Tensor, factor: Tensor, weights: Tensor) -> Tensor:
    """From the gradient for w/‖w‖ to that for w: drop the part along w, and divide by ‖w‖."""
    norms = floored_norms(weights)
    along = torch.linalg.vecdot(gradient, weights)[:, None] / norms.square()
    return torch.addcmul(gradient, weights, along, value=-1).mul_(factor / norms)


def _store(state: Tensor, rows: Tensor, values: Tensor, seed: int) -> None:
    if state.dtype == torch.bfloat16:
        # Noise added to the 16 bits that bf16 drops makes the rounding unbiased.
        width = state.shape[1]
        noise = rows[:, None] * width + torch.arange(width, device=rows.device)
        noise = noise.int().add_(seed).mul_(0x2C1B3C6D)
        noise = noise.bitwise_xor_((noise >> 15) & 0x1FFFF).mul_(0x297A2D39)
        bits = values.float().view(torch.int32) + ((noise >> 16) & 0xFFFF)
        values = (bits >> 16).short().view(torch.bfloat16)
    state.index_copy_(0, rows, values)
