"""Learning-rate schedules as functions of the step, so that they have no state to save."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """Linear warm-up, then polynomial, cosine or step decay."""

    name: str
    total_steps: int
    warmup_steps: int = 0
    power: float = 1.0
    final_factor: float = 0.0
    milestones: Sequence[int] = ()  # the steps from which another `gamma` applies
    gamma: float = 0.1
    joint: tuple[int, float] | None = None  # the step and the factor at which another left off
    min_warmup_steps: int = 0  # the slope of a warm-up this long caps the whole schedule
    decay_start: int = 0  # the rate stays at its peak until this step

    def __call__(self, step: int) -> float:
        """The factor on the peak rate for the update that follows `step` finished ones."""
        if self.joint is None:
            return self._planned(step)
        start, factor = self.joint
        if factor == 0:  # That one had ended, so this one warms up again.
            return self._planned(step) * min(1, 2 * (step - start + 1) / (self.total_steps - start))
        return min(max(1, factor), factor * self._planned(step) / self._planned(start))

    def _planned(self, step: int) -> float:
        return min(self._uncapped(step), (step + 1) / max(1, self.min_warmup_steps))

    def _uncapped(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.name == "step":
            return self.gamma ** sum(step >= milestone for milestone in self.milestones)
        start = max(self.warmup_steps, self.decay_start)
        done = min(1, max(0, step - start) / max(1, self.total_steps - start))
        match self.name:
            case "cosine":
                left = (1 + math.cos(math.pi * done)) / 2
            case "polynomial":
                left = (1 - done) ** self.power
            case _:
                raise ValueError(f"The schedule {self.name!r} has no formula.")
        return self.final_factor + (1 - self.final_factor) * left
