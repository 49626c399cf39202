"""Muon (Jordan et al. 2024) for convolution filters, beside SGD for all other parameters.

PyTorch's Muon refuses filters, and works in bf16, which many CPUs have to emulate.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Five rounds of this odd polynomial take any singular value in [0.002, 1] to between 0.68 and 1.21.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ROUNDS = 5


class Muon(torch.optim.SGD):
    """SGD, whose `filters` step along their orthogonalised Nesterov momentum instead.

    `groups` are SGD's, and hold the other parameters. The filters shrink by `filter_lr` ×
    `filter_decay` a step. A step overwrites their gradients.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        filters: list[Tensor],
        *,
        lr: float,
        momentum: float,
        weight_decay: float,
        filter_lr: float,
        filter_decay: float,
    ) -> None:
        last = {"params": filters, "lr": filter_lr, "weight_decay": filter_decay, "momentum": 0.0}
        super().__init__([*groups, last], lr, momentum, weight_decay=weight_decay, fused=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        momentum = self.defaults["momentum"]
        for weight in self.param_groups[-1]["params"]:
            if (gradient := weight.grad) is None:
                continue
            state = self.state[weight]
            if "velocity" not in state:
                state["velocity"] = torch.zeros_like(weight)
            state["velocity"].mul_(momentum).add_(gradient)
            ahead = gradient.add(state["velocity"], alpha=momentum)
            gradient.copy_(_orthogonalized(ahead.flatten(1)).reshape(weight.shape))
        super().step()
        return loss


def _orthogonalized(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values that give each row a length of about 1."""
    rows, columns = matrix.shape
    if rows > columns:
        return _orthogonalized(matrix.T).T * math.sqrt(rows / columns)
    linear, cubic, quintic = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix
