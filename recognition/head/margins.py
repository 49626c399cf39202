"""Margins: small modules from a sample's target cosine and embedding norm to its target logit.

ArcFace: Deng et al. 2019. CosFace: Wang et al. 2018. SphereFace: Liu et al. 2017. AdaFace: Kim et
al. 2022. ElasticFace: Boutros et al. 2022. MagFace: Meng et al. 2021. CurricularFace: Huang et al.
2020.

The cost of a margin on the angle, cos θ − cos(θ + m), vanishes as θ does. So its exact gradient
pays a network that cannot yet tell its people apart to draw all faces and centres together: the
loss falls, and the model gets worse. With `straight_through`, the margin only shifts the logit, and
the target's cosine has a slope of 1 like any other. That is arcface_torch's gradient.
"""

import copy
import math

import torch
from torch import Tensor, nn

from recognition.errors import InputError, check_range

# The slope of acos is infinite at ±1. Beyond this clamp the target's gradient is zero.
LARGEST_COSINE = 1 - 1e-7
# Slightly negative margins have their uses. A larger gift leaves too little loss to learn from.
_LARGEST_GIFT = 0.1


def angle(cosines: Tensor) -> Tensor:
    return cosines.clamp(-LARGEST_COSINE, LARGEST_COSINE).acos()


def combined_logits(cosines: Tensor, m1: float, m2: float, m3: float) -> Tensor:
    """cos(m1·θ + m2) − m3."""
    if (m1, m2) == (1, 0):
        return cosines - m3
    return torch.cos(m1 * angle(cosines) + m2) - m3


def check_combined(m1: float, m2: float, m3: float) -> None:
    check_range("the factor on the angle (m1)", m1, above=0)
    check_range("the margin on the angle (m2)", m2, at_least=-math.pi, at_most=math.pi)
    check_range("the margin on the cosine (m3)", m3)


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


class _BuiltInMargin(Margin):
    """A formula, and the choice of its gradient."""

    def __init__(self, straight_through: bool) -> None:
        super().__init__()
        self.straight_through = straight_through

    def forward(self, cosines: Tensor, norms: Tensor | None = None) -> Tensor:
        norms = torch.ones_like(cosines) if norms is None else norms
        if not self.straight_through:
            return self._logits(cosines, norms)
        fixed = cosines.detach()
        return self._logits(fixed, norms) + (cosines - fixed)

    def _logits(self, cosines: Tensor, norms: Tensor) -> Tensor:
        raise NotImplementedError


def _check_teaches(setting: str, m1: float, m2: float, m3: float) -> None:
    """Other people's centres lie at about a right angle, where the cosine is 0."""
    if m2 >= math.pi / 2 or math.cos(m2) <= m3:
        raise InputError(
            f"With {setting}, the margin is too large: even a face that lies on its own centre "
            "scores no more than a stranger. Usual margins are 0.5 on the angle, in radians, or "
            "0.35 on the cosine."
        )
    wrong_cosines = torch.linspace(-1, 0, 100, device="cpu")
    gift = float(combined_logits(wrong_cosines, m1, m2, m3).max())
    if gift > _LARGEST_GIFT:
        advice = "Give a margin of 0 or more."
        if m1 > 1:
            advice = (
                "Keep the factor on the angle at 1.5 or less. SphereFace's m=4 belongs to another "
                "formula, and is usually replaced by 1.35."
            )
        raise InputError(
            f"With {setting}, the margin rewards being wrong: a face at a right angle to its "
            f"centre, or further, scores up to {gift:.2f}. {advice}"
        )


class CombinedMargin(_BuiltInMargin):
    """cos(m1·θ + m2) − m3.

    With `fallback`, it is c − m2·sin(m2) − m3 once θ + m2 passes π, where the cosine would rise
    again.
    """

    def __init__(
        self,
        m1: float = 1.0,
        m2: float = 0.5,
        m3: float = 0.0,
        *,
        fallback: bool = False,
        straight_through: bool = True,
    ) -> None:
        super().__init__(straight_through)
        check_combined(m1, m2, m3)
        if fallback and m1 != 1:
            raise InputError(f"The fallback past π needs m1 = 1, not {m1}. Turn one of them off.")
        _check_teaches(f"cos({m1:g}·θ + {m2:g}) − {m3:g}", m1, m2, m3)
        self.m1, self.m2, self.m3 = m1, m2, m3
        self.fallback = fallback

    def _logits(self, cosines: Tensor, norms: Tensor) -> Tensor:
        logits = combined_logits(cosines, self.m1, self.m2, self.m3)
        if not self.fallback:
            return logits
        linear = cosines - self.m2 * math.sin(self.m2) - self.m3
        return torch.where(cosines > math.cos(math.pi - self.m2), logits, linear)

    def extra_repr(self) -> str:
        return f"m1={self.m1}, m2={self.m2}, m3={self.m3}"


class ArcFace(CombinedMargin):
    """cos(θ + m)."""

    def __init__(
        self, m: float = 0.5, *, fallback: bool = False, straight_through: bool = True
    ) -> None:
        super().__init__(1.0, m, 0.0, fallback=fallback, straight_through=straight_through)


class CosFace(CombinedMargin):
    """cos θ − m."""

    def __init__(self, m: float = 0.35) -> None:
        super().__init__(1.0, 0.0, m)


class SphereFace(CombinedMargin):
    """cos(m·θ)."""

    def __init__(self, m: float = 1.35, *, straight_through: bool = True) -> None:
        super().__init__(m, 0.0, 0.0, straight_through=straight_through)


class AdaFace(_BuiltInMargin):
    """cos(θ − m·z) − m(1 + z), where z says how far the norm is from its running mean.

    Its gradient is exact, as its authors weigh the samples by it. It does not draw faces together,
    since most of its margin is on the cosine.
    """

    norm_mean: Tensor
    norm_deviation: Tensor
    _EPSILON = 1e-3

    def __init__(
        self,
        m: float = 0.4,
        h: float = 0.333,
        momentum: float = 0.01,
        *,
        straight_through: bool = False,
    ) -> None:
        super().__init__(straight_through)
        check_range("m", m, at_least=0)
        _check_teaches(f"m={m:g}", 1, 0, m)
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

    def _logits(self, cosines: Tensor, norms: Tensor) -> Tensor:
        epsilon = self._EPSILON
        offsets = norms.detach().clamp(0.001, 100) - self.norm_mean
        quality = (self.h * offsets / (self.norm_deviation + epsilon)).clamp(-1, 1)
        angles = cosines.clamp(epsilon - 1, 1 - epsilon).acos() - self.m * quality
        return angles.clamp(epsilon, math.pi - epsilon).cos() - self.m * (1 + quality)


class ElasticFace(_BuiltInMargin):
    """cos(θ + mᵢ) if `angular`, else cos θ − mᵢ, with mᵢ ~ N(m, deviation²), or m in eval mode."""

    def __init__(
        self,
        m: float = 0.5,
        deviation: float = 0.05,
        angular: bool = True,
        *,
        straight_through: bool = True,
    ) -> None:
        super().__init__(straight_through)
        check_range("m", m, at_least=0)
        check_range("deviation", deviation, at_least=0)
        _check_teaches(f"m={m:g}", 1, m if angular else 0, 0 if angular else m)
        self.m, self.deviation, self.angular = m, deviation, angular
        self._noise: Tensor | float = 0.0

    def observe(self, cosines: Tensor, norms: Tensor, counted: Tensor, seed: int) -> None:
        generator = torch.Generator(cosines.device).manual_seed(seed)
        self._noise = torch.empty_like(cosines).normal_(generator=generator)

    def _logits(self, cosines: Tensor, norms: Tensor) -> Tensor:
        margins = self.m + self.deviation * (self._noise if self.training else 0.0)
        return torch.cos(angle(cosines) + margins) if self.angular else cosines - margins


class MagFace(_BuiltInMargin):
    """cos(θ + m), where m rises with the embedding's norm, and a penalty on small norms."""

    def __init__(
        self,
        min_norm: float = 10.0,
        max_norm: float = 110.0,
        min_margin: float = 0.45,
        max_margin: float = 0.8,
        penalty_weight: float = 35.0,
        *,
        straight_through: bool = True,
    ) -> None:
        super().__init__(straight_through)
        check_range("min_norm", min_norm, above=0)
        check_range("max_norm", max_norm, above=min_norm)
        check_range("min_margin", min_margin, at_least=0)
        check_range("max_margin", max_margin, at_least=min_margin)
        check_range("penalty_weight", penalty_weight, at_least=0)
        _check_teaches(f"max_margin={max_margin:g}", 1, max_margin, 0)
        self.min_norm, self.max_norm = min_norm, max_norm
        self.min_margin, self.max_margin = min_margin, max_margin
        self.penalty_weight = penalty_weight

    def _logits(self, cosines: Tensor, norms: Tensor) -> Tensor:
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

    def __init__(
        self, m: float = 0.5, momentum: float = 0.01, *, straight_through: bool = True
    ) -> None:
        super().__init__(1.0, m, 0.0, fallback=True, straight_through=straight_through)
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
