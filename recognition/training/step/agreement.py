"""The one small collective by which all ranks take the same decisions about a step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from recognition.distributed import all_reduce, world_size
from recognition.readback import Readback


@dataclass(frozen=True)
class Notices:
    """What one rank tells the others, or the sum of what all have told."""

    unreadable: int = 0  # images
    stop_signal: int = 0
    wants_save: int = 0
    lacks_batch: int = 0


class Agreement:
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
        means = {name: own / world_size() for name, own in zip(self._names, sums, strict=False)}
        # If ranks got different signals, any will do for the exit status.
        stop_signal = round(signals / stopping) if stopping else 0
        notices = Notices(int(unreadable), stop_signal, int(wants_save), int(lacks_batch))
        return means, not all(map(math.isfinite, sums)), notices
