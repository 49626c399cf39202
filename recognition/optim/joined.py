"""Two optimizers over different parameters, which the trainer steps and saves as one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class Joined(Optimizer):
    """Its groups and its state are those of its parts. Both skip a step on `found_inf`."""

    found_inf: Tensor | None = None

    def __init__(self, main: Optimizer, other: Optimizer) -> None:
        super().__init__([*main.param_groups, *other.param_groups], {})
        self.defaults = main.defaults | {"fused": True}
        self._parts = main, other
        for part in self._parts:
            self.state.update(part.state)
            part.state = self.state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part in self._parts:
            part.found_inf = self.found_inf  # type: ignore[attr-defined]
            part.step()
        return loss
