"""Loss scaling for fp16, and the limit on non-finite steps."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from recognition.errors import InputError

_FIRST_SCALE = 2.0**12
_LARGEST_SCALE = 2.0**24
_STEPS_BEFORE_GROWTH = 200


@dataclass
class StepGuard:
    """Follows the one decision that all ranks take, for backbone and head, at each step.

    GradScaler would decide for each optimizer and rank apart, and wait for the GPU each time.
    """

    scale: float = 1.0
    is_dynamic: bool = False
    clean_steps: int = 0  # since the scale last changed
    failures_in_a_row: int = 0

    @staticmethod
    def for_fp16() -> "StepGuard":
        return StepGuard(_FIRST_SCALE, is_dynamic=True)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # With train.precision=auto, another device may need loss scaling, or no longer need it.
        if state["is_dynamic"] == self.is_dynamic:
            vars(self).update(state)

    def after_update(self) -> None:
        self.failures_in_a_row = 0
        if self.is_dynamic:
            self.clean_steps += 1
            if self.clean_steps >= _STEPS_BEFORE_GROWTH:
                self.scale, self.clean_steps = min(2 * self.scale, _LARGEST_SCALE), 0

    def after_skip(self, loss_is_finite: bool, step: int, limit: int) -> bool:
        """Whether it was a failure. An overflow while the scale can still fall is routine."""
        if self.is_dynamic and loss_is_finite and self.scale > 2.0**-8:
            self.scale, self.clean_steps = self.scale / 2, 0
            return False
        self.failures_in_a_row += 1
        if self.failures_in_a_row >= limit:
            raise InputError(
                f"The loss or its gradient was not finite in {self.failures_in_a_row} steps in a "
                f"row, up to step {step}. Those steps were skipped, and the checkpoints are "
                "intact. Start a new run with a lower optimizer.lr, a longer "
                "schedule.warmup_epochs or train.precision=bf16; init_from can name a checkpoint."
            )
        return True
