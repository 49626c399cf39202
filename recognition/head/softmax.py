"""Margin softmax over class shards, from three numbers a sample and rank.

walk.py gives the formula. The target stays out of its sum, so the loss is a function of B numbers
in fp64: there is no cancellation in probability − 1, and autograd differentiates any margin.
"""

from dataclasses import dataclass
from typing import Literal, overload

import torch
from torch import Tensor

from recognition.distributed import Group, all_gather, rank
from recognition.errors import check_choice, check_range
from recognition.head.labels import agree_on_shards
from recognition.head.margins import check_combined, combined_logits

# The peak of a sample with no negative. It is finite, so that differences of peaks are not NaN.
NO_PEAK = -1e30


@dataclass
class SoftmaxTerms:
    """Each (B,), for all classes. A shard's own are the rows of a (3, B) tensor in fp64."""

    target_cosines: Tensor  # in a shard's own, 0 where another shard holds the target
    peaks: Tensor  # the largest negative cosine; it carries no gradient
    sums: Tensor  # Σ exp(scale · (cosine − peak)) over the negatives

    @staticmethod
    def joined(own: Tensor, shards: Tensor, place: int, scale: float) -> "SoftmaxTerms":
        """`shards` (ranks, 3, B) has `own` at `place`, without its gradient.

        Every rank goes on to the same loss, so backward needs no collective.
        """
        targets, peaks, sums = torch.cat([shards[:place], own[None], shards[place + 1 :]]).unbind(1)
        peaks = peaks.detach()
        top = peaks.amax(0)
        return SoftmaxTerms(targets.sum(0), top, (sums * torch.exp(scale * (peaks - top))).sum(0))

    def losses(self, target_logits: Tensor, scale: float) -> Tensor:
        """Each sample's cross-entropy, for `target_logits` before scaling."""
        # With no negative, the peak alone makes the loss 0.
        log_sums = self.sums.where(self.sums != 0, 1.0).log()
        excess = scale * (self.peaks - target_logits) + log_sums
        return torch.logaddexp(excess, torch.zeros_like(excess))


@overload
def margin_cross_entropy(
    cosines: Tensor,
    labels: Tensor,
    *,
    m1: float = ...,
    m2: float = ...,
    m3: float = ...,
    scale: float = ...,
    group: Group = ...,
    return_softmax: Literal[False] = ...,
    reduction: str | None = ...,
) -> Tensor: ...
@overload
def margin_cross_entropy(
    cosines: Tensor,
    labels: Tensor,
    *,
    m1: float = ...,
    m2: float = ...,
    m3: float = ...,
    scale: float = ...,
    group: Group = ...,
    return_softmax: Literal[True],
    reduction: str | None = ...,
) -> tuple[Tensor, Tensor]: ...
def margin_cross_entropy(
    cosines: Tensor,
    labels: Tensor,
    *,
    m1: float = 1.0,
    m2: float = 0.5,
    m3: float = 0.0,
    scale: float = 64.0,
    group: Group = None,
    return_softmax: bool = False,
    reduction: str | None = "mean",
) -> Tensor | tuple[Tensor, Tensor]:
    """Cross-entropy of scale·cosines, with scale·(cos(m1·θ + m2) − m3) for the target.

    `cosines` (B, this rank's classes) and `labels` (B,) cover the global batch; shards may be
    uneven. All ranks get the same loss, (B,) with `reduction="none"`, and must use it alike. The
    softmax covers this rank's columns and has no gradient. The target's cosine is clamped to
    ±(1 − 1e-7) before acos. Half-precision input gives fp32 results.
    """
    check_range("scale", scale, above=0)
    check_choice("reduction", reduction or "none", ("mean", "sum", "none"))
    check_combined(m1, m2, m3)
    problem = _shape_problem(cosines, labels)
    counts = agree_on_shards(labels, 0 if problem else cosines.shape[1], problem, group)

    cosines = cosines.to(torch.promote_types(cosines.dtype, torch.float32))
    local = labels.to(cosines.device).long().reshape(-1, 1) - sum(counts[: rank(group)])
    is_target = local == torch.arange(cosines.shape[1], device=cosines.device)
    negatives = cosines.masked_fill(is_target, -torch.inf)
    peaks = negatives.detach().amax(1).clamp(min=NO_PEAK)
    exponentials = torch.exp(scale * (negatives - peaks[:, None]))
    sums = exponentials.sum(1, dtype=torch.float64)
    own = torch.stack([cosines.where(is_target, 0).sum(1).double(), peaks.double(), sums])
    terms = SoftmaxTerms.joined(own, all_gather(own.detach(), group), rank(group), scale)
    target_logits = combined_logits(terms.target_cosines, m1, m2, m3)
    losses = terms.losses(target_logits, scale)

    reduced = {"mean": losses.mean, "sum": losses.sum}.get(reduction or "none", lambda: losses)()
    if not return_softmax:
        return reduced.to(cosines.dtype)
    with torch.no_grad():
        weights = torch.exp(scale * (peaks - target_logits) - losses).to(cosines.dtype)
        of_target = torch.exp(-losses).to(cosines.dtype)
        softmax = torch.where(is_target, of_target[:, None], exponentials * weights[:, None])
    return reduced.to(cosines.dtype), softmax


def _shape_problem(cosines: Tensor, labels: Tensor) -> str | None:
    if not isinstance(cosines, Tensor) or cosines.dim() != 2 or not cosines.is_floating_point():
        return "cosines must be a floating-point tensor of shape (B, this rank's classes)."
    if isinstance(labels, Tensor) and labels.shape not in ((len(cosines),), (len(cosines), 1)):
        return (
            f"cosines has shape {tuple(cosines.shape)} but labels has {tuple(labels.shape)}. "
            "Pass one label for each row, and the global batch in both."
        )
    return None
