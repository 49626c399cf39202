"""PyTorch's fused SGD made safe for a skipped first step, and Muon, which builds on it.

PyTorch's Muon refuses filters, and works in bf16, which many CPUs have to emulate.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from recognition.optim.stacks import Stacks, laid_out_like

# Five rounds of this odd polynomial take any singular value in [0.002, 1] to between 0.68 and 1.21.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ROUNDS = 5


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


class Muon(Sgd):
    """SGD, whose `filters` step along their orthogonalised Nesterov momentum instead.

    `groups` are SGD's, and hold the other parameters. The filters shrink by their group's `lr` ×
    `weight_decay` a step. A step overwrites their gradients. In memory a filter comes after
    the one before it, as it does in the contiguous and the channels-last layout.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        filter_groups: list[dict[str, Any]],
        lr: float,
        momentum: float,
        weight_decay: float,
    ) -> None:
        plain_steps = [group | {"momentum": 0.0} for group in filter_groups]
        super().__init__([*groups, *plain_steps], lr, momentum, weight_decay)
        self._filters = [weight for group in filter_groups for weight in group["params"]]
        self._scratch: tuple[list[int], Stacks] | None = None

    def _before_update(self) -> None:
        super()._before_update()
        filters = [weight for weight in self._filters if weight.grad is not None]
        if not filters:
            return
        if self._scratch is None or self._scratch[0] != list(map(id, filters)):
            self._scratch = list(map(id, filters)), Stacks(filters)
        ahead, momentum = self._scratch[1], self.defaults["momentum"]
        # From zero and at a rate of −1, an SGD step leaves its own direction.
        ahead.flat.zero_()
        sgd(
            ahead.views,
            [laid_out_like(weight.grad, weight) for weight in filters],
            [self._zeros_at_first(weight, "velocity") for weight in filters],
            fused=True,
            found_inf=self.found_inf,
            weight_decay=0,
            momentum=momentum,
            lr=-1,
            dampening=0,
            nesterov=momentum > 0,
            maximize=False,
        )
        by_side: dict[int, list[Tensor]] = {}
        for stack, shape in zip(ahead.stacks, ahead.shapes, strict=True):
            matrices = stack.view(len(stack), shape[0], -1)
            by_side.setdefault(min(matrices.shape[1:]), []).append(matrices)
        for stacks in by_side.values():
            _orthogonalize(stacks)
        torch._foreach_copy_([weight.grad for weight in filters], ahead.views)


def _orthogonalize(stacks: list[Tensor]) -> None:
    """Keep each matrix's singular vectors, and give each row a length of about 1, in place.

    The matrices' shorter sides are equal. Zeros that make the longer ones equal too change nothing.
    """
    wide = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    counts, longest = [len(stack) for stack in wide], max(stack.shape[2] for stack in wide)
    batch = wide[0].new_zeros((sum(counts), wide[0].shape[1], longest))
    for matrices, padded in zip(wide, batch.split(counts), strict=True):
        padded[:, :, : matrices.shape[2]] = matrices
    linear, cubic, quintic = _COEFFICIENTS
    batch /= torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True).clamp_(min=1e-7)
    for _ in range(_ROUNDS):
        gram = torch.bmm(batch, batch.mT)
        batch = batch.baddbmm(
            gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), batch, beta=linear
        )
    for stack, matrices, padded in zip(stacks, wide, batch.split(counts), strict=True):
        torch.mul(
            padded[:, :, : matrices.shape[2]],
            math.sqrt(stack.shape[1] / matrices.shape[1]),
            out=matrices,
        )
