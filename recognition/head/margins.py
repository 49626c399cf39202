"""Margins: small modules from a sample's target cosine and embedding norm to its target logit.

ArcFace: Deng et al. 2019. CosFace: Wang et al. 2018. SphereFace: Liu et al. 2017. AdaFace: Kim et
al. 2022. ElasticFace: Boutros et al. 2022. MagFace: Meng et al. 2021. CurricularFace: Huang et al.
2020.
"""

import copy
import math

import torch
from torch import Tensor, nn

from recognition.errors import InputError, check_range

# The slope of acos is infinite at ±1. Beyond this clamp the target's gradient is zero.
LARGEST_COSINE = 1 - 1e-7


def angle(cosines: Tensor) -> Tensor:
    return cosines.clamp(-LARGEST_COSINE, LARGEST_COSINE).acos()


class Margin(nn.Module):
    """Subclass it and write `forward`. Buffers are saved in checkpoints.

    Every tensor is (B,) in fp64, covers the global batch, and is the same on every rank.
    """

    changes_negatives = False

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        """The target logits before scaling."""
        raise NotImplementedError

    def observe(self, cosines: Tensor, norms: Tensor, counted: Tensor, seed: int) -> None:
        """Update running statistics before `forward`, in training only.

        `counted` is False for ignored samples. `seed` is new at each call and shared by the ranks.
        """

    def penalty(self, norms: Tensor) -> Tensor | float:
        """What each sample adds to its loss."""
        return 0.0

    def negatives(self, cosines: Tensor, target_cosines: Tensor) -> tuple[Tensor, Tensor]:
        """With `changes_negatives`: new values for a tile (classes, B), and their slopes."""
        raise NotImplementedError


class CombinedMargin(Margin):
    """cos(m1·θ + m2) − m3.

    With `fallback`, it is c − m2·sin(m2) − m3 once θ + m2 passes π, where the cosine would rise
    again. With `straight_through`, the gradient ignores the margin, as in arcface_torch.
    """

    def __init__(
        self,
        m1: float = 1.0,
        m2: float = 0.5,
        m3: float = 0.0,
        *,
        fallback: bool = False,
        straight_through: bool = False,
    ) -> None:
        super().__init__()
        check_range("the factor on the angle (m1)", m1, above=0)
        check_range("the margin on the angle (m2)", m2, at_least=-math.pi, at_most=math.pi)
        check_range("the margin on the cosine (m3)", m3)
        if fallback and m1 != 1:
            raise InputError(f"The fallback past π needs m1 = 1, not {m1}. Turn one of them off.")
        self.m1, self.m2, self.m3 = m1, m2, m3
        self.fallback, self.straight_through = fallback, straight_through

    def forward(self, cosines: Tensor, norms: Tensor | None = None) -> Tensor:
        logits = cosines
        if (self.m1, self.m2) != (1, 0):
            logits = torch.cos(self.m1 * angle(cosines) + self.m2)
        if self.fallback:
            linear = cosines - self.m2 * math.sin(self.m2)
            logits = torch.where(cosines > math.cos(math.pi - self.m2), logits, linear)
        if self.straight_through:
            logits = cosines + (logits - cosines).detach()
        return logits - self.m3

    def extra_repr(self) -> str:
        return f"m1={self.m1}, m2={self.m2}, m3={self.m3}"


class ArcFace(CombinedMargin):
    """cos(θ + m)."""

    def __init__(
        self, m: float = 0.5, *, fallback: bool = False, straight_through: bool = False
    ) -> None:
        super().__init__(1.0, m, 0.0, fallback=fallback, straight_through=straight_through)


class CosFace(CombinedMargin):
    """cos θ − m."""

    def __init__(self, m: float = 0.35) -> None:
        super().__init__(1.0, 0.0, m)


class SphereFace(CombinedMargin):
    """cos(m·θ)."""

    def __init__(self, m: float = 1.35) -> None:
        super().__init__(m, 0.0, 0.0)


class AdaFace(Margin):
    """cos(θ − m·z) − m(1 + z), where z says how far the norm is from its running mean."""

    norm_mean: Tensor
    norm_deviation: Tensor
    _EPSILON = 1e-3

    def __init__(self, m: float = 0.4, h: float = 0.333, momentum: float = 0.01) -> None:
        super().__init__()
        check_range("m", m, at_least=0)
        check_range("h", h, at_least=0)
        check_range("momentum", momentum, at_least=0, at_most=1)
        self.m, self.h, self.momentum = m, h, momentum
        self.register_buffer("norm_mean", torch.tensor(20.0, dtype=torch.float64))
        self.register_buffer("norm_deviation", torch.tensor(100.0, dtype=torch.float64))

    def observe(self, cosines: Tensor, norms: Tensor, counted: Tensor, seed: int) -> None:
        norms, count = norms.clamp(0.001, 100), counted.sum()
        mean = (norms * counted).sum() / count
        deviation = (((norms - mean) * counted).square().sum() / (count - 1).clamp(min=0)).sqrt()
        _move_toward(self.norm_mean, mean, self.momentum)
        _move_toward(self.norm_deviation, deviation, self.momentum)

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        epsilon = self._EPSILON
        offsets = norms.detach().clamp(0.001, 100) - self.norm_mean
        quality = (self.h * offsets / (self.norm_deviation + epsilon)).clamp(-1, 1)
        angles = cosines.clamp(epsilon - 1, 1 - epsilon).acos() - self.m * quality
        return angles.clamp(epsilon, math.pi - epsilon).cos() - self.m * (1 + quality)


class ElasticFace(Margin):
    """cos(θ + mᵢ) if `angular`, else cos θ − mᵢ, with mᵢ ~ N(m, deviation²), or m in eval mode."""

    def __init__(self, m: float = 0.5, deviation: float = 0.05, angular: bool = True) -> None:
        super().__init__()
        check_range("m", m, at_least=0)
        check_range("deviation", deviation, at_least=0)
        self.m, self.deviation, self.angular = m, deviation, angular
        self._noise: Tensor | float = 0.0

    def observe(self, cosines: Tensor, norms: Tensor, counted: Tensor, seed: int) -> None:
        generator = torch.Generator(cosines.device).manual_seed(seed)
        self._noise = torch.empty_like(cosines).normal_(generator=generator)

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        margins = self.m + self.deviation * (self._noise if self.training else 0.0)
        return torch.cos(angle(cosines) + margins) if self.angular else cosines - margins


class MagFace(Margin):
    """cos(θ + m), where m rises with the embedding's norm, and a penalty on small norms."""

    def __init__(
        self,
        min_norm: float = 10.0,
        max_norm: float = 110.0,
        min_margin: float = 0.45,
        max_margin: float = 0.8,
        penalty_weight: float = 35.0,
    ) -> None:
        super().__init__()
        check_range("min_norm", min_norm, above=0)
        check_range("max_norm", max_norm, above=min_norm)
        check_range("min_margin", min_margin, at_least=0)
        check_range("max_margin", max_margin, at_least=min_margin)
        check_range("penalty_weight", penalty_weight, at_least=0)
        self.min_norm, self.max_norm = min_norm, max_norm
        self.min_margin, self.max_margin = min_margin, max_margin
        self.penalty_weight = penalty_weight

    def forward(self, cosines: Tensor, norms: Tensor) -> Tensor:
        slope = (self.max_margin - self.min_margin) / (self.max_norm - self.min_norm)
        excess = norms.clamp(self.min_norm, self.max_norm) - self.min_norm
        logits = torch.cos(angle(cosines) + self.min_margin + slope * excess)
        return torch.where(cosines > 0, logits, cosines)

    def penalty(self, norms: Tensor) -> Tensor:
        norms = norms.clamp(self.min_norm, self.max_norm)
        return self.penalty_weight * (norms / self.max_norm**2 + 1 / norms)


class CurricularFace(CombinedMargin):
    """ArcFace with the fallback. A negative x above cos(θ + m) becomes x(t + x).

    t is the running mean of the target cosines, so hard negatives count more as training goes on.
    """

    changes_negatives = True
    mean_cosine: Tensor

    def __init__(self, m: float = 0.5, momentum: float = 0.01) -> None:
        super().__init__(1.0, m, 0.0, fallback=True)
        check_range("momentum", momentum, at_least=0, at_most=1)
        self.momentum = momentum
        self.register_buffer("mean_cosine", torch.tensor(0.0, dtype=torch.float64))

    def observe(self, cosines: Tensor, norms: Tensor, counted: Tensor, seed: int) -> None:
        _move_toward(self.mean_cosine, (cosines * counted).sum() / counted.sum(), self.momentum)

    def negatives(self, cosines: Tensor, target_cosines: Tensor) -> tuple[Tensor, Tensor]:
        hard = cosines > torch.cos(angle(target_cosines) + self.m2).to(cosines.dtype)
        shifted = cosines + self.mean_cosine
        return cosines * shifted.where(hard, 1.0), (shifted + cosines).where(hard, 1.0)


def _move_toward(statistic: Tensor, value: Tensor, share: float) -> None:
    """A batch that is too small or not finite leaves the statistic as it is."""
    statistic += share * (value - statistic).nan_to_num(0.0, 0.0, 0.0)


class NegativeRules:
    """Sub-centres, then inter-class filtering, then the margin's own rule, for one batch."""

    def __init__(
        self,
        sub_centers: int,
        filter_threshold: float | None,
        margin: Margin,
        target_cosines: Tensor,
    ) -> None:
        self._sub_centers, self._filter_threshold = sub_centers, filter_threshold
        # A tile may be recomputed after a later batch has moved the margin's statistics.
        self._margin = copy.deepcopy(margin) if margin.changes_negatives else None
        self._target_cosines = target_cosines

    @property
    def change_nothing(self) -> bool:
        return self._sub_centers == 1 and self._filter_threshold is None and self._margin is None

    def __call__(self, cosines: Tensor) -> tuple[Tensor, Tensor | None]:
        """New values for a tile (rows, B), and their slopes unless all are 1.

        A sub-centre that is not its class's nearest gets −inf.
        """
        values, slopes = cosines, None
        if self._filter_threshold is not None:
            too_close = cosines > self._filter_threshold
            values, slopes = cosines.masked_fill(too_close, 0), (~too_close).to(cosines.dtype)
        if self._margin is not None:
            values, own_slopes = self._margin.negatives(values, self._target_cosines)
            slopes = own_slopes if slopes is None else slopes * own_slopes
        if self._sub_centers > 1:
            shape = (len(cosines) // self._sub_centers, self._sub_centers, cosines.shape[1])
            nearest = cosines.view(shape).max(1, keepdim=True).indices
            kept = values.view(shape).gather(1, nearest)
            values = cosines.new_full(shape, -torch.inf).scatter_(1, nearest, kept).flatten(0, 1)
        return values, slopes
