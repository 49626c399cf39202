"""Muon (Jordan et al. 2024) for convolution filters, beside SGD for all other parameters.

PyTorch's Muon refuses filters, and works in bf16, which many CPUs have to emulate.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from recognition.optim.sgd import Sgd
from recognition.optim.stacks import Stacks, laid_out_like

# Five rounds of this odd polynomial take any singular value in [0.002, 1] to between 0.68 and 1.21.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ROUNDS = 5


class Muon(Sgd):
    """SGD, whose `filters` step along their orthogonalised Nesterov momentum instead.

    `groups` are SGD's, and hold the other parameters. The filters shrink by `filter_lr` ×
    `filter_decay` a step. A step overwrites their gradients. In memory a filter comes after
    the one before it, as it does in the contiguous and the channels-last layout.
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
        super().__init__([*groups, last], lr, momentum, weight_decay)
        self._scratch: tuple[list[int], Stacks] | None = None

    def _before_update(self) -> None:
        super()._before_update()
        filters = [own for own in self.param_groups[-1]["params"] if own.grad is not None]
        if not filters:
            return
        if self._scratch is None or self._scratch[0] != list(map(id, filters)):
            self._scratch = list(map(id, filters)), Stacks(filters)
        ahead, momentum = self._scratch[1], self.defaults["momentum"]
        # From zero and at a rate of −1, an SGD step leaves its own direction.
        ahead.flat.zero_()
        sgd(
            ahead.views,
            [laid_out_like(own.grad, own) for own in filters],
            [self._zeros_at_first(own, "velocity") for own in filters],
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
        torch._foreach_copy_([own.grad for own in filters], ahead.views)


def _orthogonalize(stacks: list[Tensor]) -> None:
    """Keep each matrix's singular vectors, and give each row a length of about 1, in place.

    The matrices' shorter sides are equal. Zeros that make the longer ones equal too change nothing.
    """
    wide = [own.mT if own.shape[1] > own.shape[2] else own for own in stacks]
    counts, longest = [len(own) for own in wide], max(own.shape[2] for own in wide)
    batch = wide[0].new_zeros((sum(counts), wide[0].shape[1], longest))
    for own, padded in zip(wide, batch.split(counts), strict=True):
        padded[:, :, : own.shape[2]] = own
    linear, cubic, quintic = _COEFFICIENTS
    batch /= torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True).clamp_(min=1e-7)
    for _ in range(_ROUNDS):
        gram = torch.bmm(batch, batch.mT)
        batch = batch.baddbmm(
            gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), batch, beta=linear
        )
    for stack, own, padded in zip(stacks, wide, batch.split(counts), strict=True):
        torch.mul(padded[:, :, : own.shape[2]], math.sqrt(stack.shape[1] / own.shape[1]), out=own)
