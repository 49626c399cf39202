"""Whether a step counts: the ranks' verdict, what a skipped step must undo, and loss scaling."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from recognition.distributed import Readback, all_reduce, world_size
from recognition.errors import InputError

_FIRST_SCALE = 2.0**12
_LARGEST_SCALE = 2.0**24
_STEPS_BEFORE_GROWTH = 200


@dataclass(frozen=True)
class Notices:
    """What one rank tells the others, or the sum of what all have told."""

    unreadable: int = 0  # images
    stop_signal: int = 0
    wants_save: int = 0
    lacks_batch: int = 0


class Verdict:
    """The device knows the outcome first, and acts on `failed`. The host asks when it suits.

    The step has failed if any rank lacks its batch, or has a value or a `checked` scalar that is
    not finite.
    """

    def __init__(
        self, values: Mapping[str, Tensor], checked: Sequence[Tensor], notices: Notices
    ) -> None:
        self._names = list(values)
        numbers = torch.stack([value.double() for value in (*values.values(), *checked)])
        told = [math.nan if notices.lacks_batch else 0, notices.stop_signal > 0, *astuple(notices)]
        on_host = torch.tensor(told, dtype=torch.float64, device="cpu", pin_memory=numbers.is_cuda)
        sums = all_reduce(torch.cat([numbers, on_host.to(numbers.device, non_blocking=True)]))
        self.failed = (sums * 0).sum() != 0
        self._sums = Readback(sums)

    def outcome(self) -> tuple[dict[str, float], bool, Notices]:
        """The values' means over the ranks, whether the step failed, and all ranks' notices."""
        *sums, stopping, unreadable, signals, wants_save, lacks_batch = self._sums.tolist()
        means = {name: total / world_size() for name, total in zip(self._names, sums, strict=False)}
        # If ranks got different signals, any will do for the exit status.
        stop_signal = round(signals / stopping) if stopping else 0
        notices = Notices(int(unreadable), stop_signal, int(wants_save), int(lacks_batch))
        return means, not all(map(math.isfinite, sums)), notices


class Statistics:
    """Buffers and a copy of them. Each method takes a few launches, however many there are."""

    def __init__(self, buffers: Iterable[Tensor], device: torch.device) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for buffer in buffers:
            if buffer.numel():
                by_dtype.setdefault(buffer.dtype, []).append(buffer)
        self._groups, self._device = list(map(_Alike, by_dtype.values())), device

    def save(self) -> None:
        for group in self._groups:
            torch._foreach_copy_(group.views, group.buffers)
            group.saved.copy_(group.flat)

    def largest(self) -> Tensor:
        """The largest magnitude now, which is not finite if any value is not."""
        floats = [
            buffer
            for group in self._groups
            for buffer in group.buffers
            if buffer.is_floating_point()
        ]
        return torch.nn.utils.get_total_norm(floats, math.inf).to(self._device, non_blocking=True)

    def restore(self, condition: Tensor | None = None) -> None:
        """Go back to the saved values, or only if the boolean scalar `condition` holds."""
        for group in self._groups:
            if condition is None:
                group.flat.copy_(group.saved)
            else:
                torch._foreach_copy_(group.views, group.buffers)
                torch.where(condition, group.saved, group.flat, out=group.flat)
            torch._foreach_copy_(group.buffers, group.views)


class _Alike:
    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers, sizes = buffers, [buffer.numel() for buffer in buffers]
        self.flat, self.saved = buffers[0].new_empty((2, sum(sizes)))
        pieces = zip(self.flat.split(sizes), buffers, strict=True)
        self.views = [piece.view(buffer.shape) for piece, buffer in pieces]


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
                "schedule.warmup_epochs or train.precision=bf16; continue_from keeps the state."
            )
        return True
