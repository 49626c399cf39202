"""PyTorch's fused SGD, made safe for a skipped first step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Sgd(torch.optim.SGD):
    """PyTorch's own leaves the momentum uninitialised if `found_inf` skips its first step."""

    found_inf: Tensor | None = None

    def __init__(
        self, groups: list[dict[str, Any]], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(groups, lr, momentum, weight_decay=weight_decay, fused=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._before_update()
        super().step()
        return loss

    def _before_update(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                if group["momentum"] and parameter.grad is not None:
                    self._zeros_at_first(parameter, "momentum_buffer")

    def _zeros_at_first(self, parameter: Tensor, key: str) -> Tensor:
        state = self.state[parameter]
        if key not in state:
            state[key] = torch.zeros_like(parameter)
        return state[key]
