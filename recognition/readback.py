"""Reading values from a GPU without waiting for the work that is queued behind them."""

from typing import Any

import torch
from torch import Tensor


class Readback:
    """A small tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrived = tensor.to("cpu", non_blocking=True), None
        if not tensor.is_cpu:
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(tensor.device))

    def tolist(self) -> list[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.tolist()
