"""What `pace=fast` changes in a recipe. docs/speed.md has the races that chose it."""

import math

from torch import Tensor, nn

from recognition.config import PaceConfig
from recognition.optim import Schedule

MOMENTUM = 0.9
# In a shorter run, the centres have as far to go in fewer steps.
CENTER_RATE_FACTOR = 4.0
_WARMUP_SHARE, _DECAY_SHARE = 0.05, 0.5
# Muon's rate and weight decay were chosen on runs of this many steps.
_TUNED_STEPS, _TUNED_RATE, _TUNED_DECAY = 900, 0.04, 0.1


def fast_schedule(steps: int, joint: tuple[int, float] | None, min_warmup_steps: int) -> Schedule:
    return Schedule(
        "polynomial",
        steps,
        warmup_steps=round(_WARMUP_SHARE * steps),
        decay_start=round((1 - _DECAY_SHARE) * steps),
        joint=joint,
        min_warmup_steps=min_warmup_steps,
    )


def muon_rates(pace: PaceConfig, steps: int) -> dict[str, float]:
    """Both fall with the root of the run's length.

    The weights then stay as long as in the tuned runs, and forget over the same share of the run.
    """
    gentleness = math.sqrt(min(1, _TUNED_STEPS / steps))
    return {
        "lr": _TUNED_RATE * gentleness * pace.lr_factor,
        "weight_decay": _TUNED_DECAY * gentleness,
    }


def matrices_of(backbone: nn.Module) -> set[Tensor]:
    """Tables, such as a ViT's positions, multiply nothing, and so do not suit Muon."""
    layers = (layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    return {layer.weight for layer in layers}


def description(pace: PaceConfig, schedule: Schedule, epochs: float) -> str:
    rate = muon_rates(pace, schedule.total_steps)["lr"]
    return (
        f"pace=fast trains for {epochs:.3g} epochs. The convolutions and linear layers take Muon "
        f"at a rate of {rate:.2g}. Unless head.lr is set, the centres take {CENTER_RATE_FACTOR:g} "
        "times optimizer.lr. In place of the recipe's schedule, the rates rise until step "
        f"{schedule.warmup_steps:,}, and fall to 0 from step {schedule.decay_start:,}."
    )
