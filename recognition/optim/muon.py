"""Muon: matrices step along their orthogonalised momentum.

PyTorch's own refuses filters, and works in bf16, which many CPUs have to emulate.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from recognition.optim.sgd import Sgd
from recognition.optim.stacks import Stacks, laid_out_like

# Five rounds of this odd polynomial take any singular value in [0.002, 1] to between 0.68 and 1.21.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ROUNDS = 5
_SMALLEST_SIDE = 64  # Smaller squares are padded with zeros, so that they share their launches.
_SHORTEST_ROW = 0.1  # So that a layer that starts at zero moves too.


class Muon(Sgd):
    """SGD, in which the weights of `matrix_groups` follow their orthogonalised Nesterov momentum.

    `groups` are SGD's, and hold the other parameters. A filter counts as one row of a matrix. Each
    row moves by about its group's `lr` a step, and shrinks by `lr` × `weight_decay`. If
    `is_relative`, the move is a share of the length that the layer's rows began with, so that one
    rate suits every way of drawing the first weights.

    A step overwrites the matrices' gradients. In memory a row comes after the one before it, as it
    does in the contiguous and the channels-last layout.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        matrix_groups: list[dict[str, Any]],
        lr: float,
        momentum: float,
        weight_decay: float,
        is_relative: bool = False,
    ) -> None:
        plain_steps = [group | {"momentum": 0.0} for group in matrix_groups]
        super().__init__([*groups, *plain_steps], lr, momentum, weight_decay)
        self._matrices = [weight for group in matrix_groups for weight in group["params"]]
        self._is_relative = is_relative
        self._scratch: tuple[list[int], Stacks] | None = None

    def _before_update(self) -> None:
        super()._before_update()
        weights = [weight for weight in self._matrices if weight.grad is not None]
        if not weights:
            return
        directions = self._nesterov_momentum(weights)
        by_side: dict[int, list[Tensor]] = {}
        for stack, shape in zip(directions.stacks, directions.shapes, strict=True):
            matrices = stack.view(len(stack), shape[0], -1)
            side = max(_SMALLEST_SIDE, min(matrices.shape[1:]))
            by_side.setdefault(side, []).append(matrices)
        for stacks in by_side.values():
            _orthogonalize(stacks)
        if self._is_relative:
            torch._foreach_mul_(directions.views, list(map(self._first_row_length, weights)))
        torch._foreach_copy_([weight.grad for weight in weights], directions.views)

    def _nesterov_momentum(self, weights: list[Tensor]) -> Stacks:
        if self._scratch is None or self._scratch[0] != list(map(id, weights)):
            self._scratch = list(map(id, weights)), Stacks(weights)
        directions, momentum = self._scratch[1], self.defaults["momentum"]
        # From zero and at a rate of −1, an SGD step leaves its own direction.
        directions.flat.zero_()
        sgd(
            directions.views,
            [laid_out_like(weight.grad, weight) for weight in weights],  # type: ignore[arg-type]
            [self._zeros_at_first(weight, "velocity") for weight in weights],
            fused=True,
            found_inf=self.found_inf,
            weight_decay=0,
            momentum=momentum,
            lr=-1,
            dampening=0,
            nesterov=momentum > 0,
            maximize=False,
        )
        return directions

    def _first_row_length(self, weight: Tensor) -> float:
        state = self.state[weight]
        if "row_length" not in state:
            state["row_length"] = max(_SHORTEST_ROW, float(weight.flatten(1).norm(dim=1).mean()))
        return state["row_length"]


def _orthogonalize(stacks: list[Tensor]) -> None:
    """Keep each matrix's singular vectors, and give each row a length of about 1, in place.

    Each round multiplies a matrix by a polynomial of its Gram matrix. So the rounds can run on
    those small squares alone, and be applied at the end.
    """
    wide = [stack.mT if stack.shape[1] > stack.shape[2] else stack for stack in stacks]
    counts, side = [len(stack) for stack in wide], max(stack.shape[1] for stack in wide)

    def unpadded(squares: Tensor) -> list[Tensor]:
        parts = zip(squares.split(counts), wide, strict=True)
        return [part[:, : stack.shape[1], : stack.shape[1]] for part, stack in parts]

    grams = wide[0].new_zeros((sum(counts), side, side))
    with _without_tf32():
        torch._foreach_copy_(unpadded(grams), [matrices @ matrices.mT for matrices in wide])
        whitenings = unpadded(_whitening(grams))
    results = []
    for stack, matrices, whitening in zip(stacks, wide, whitenings, strict=True):
        to_unit_rows = math.sqrt(stack.shape[1] / matrices.shape[1])
        results.append(matrices.baddbmm(whitening, matrices, beta=0, alpha=to_unit_rows))
    torch._foreach_copy_(wide, results)


def _whitening(gram: Tensor) -> Tensor:
    """About the inverse square root of each matrix."""
    linear, cubic, quintic = _COEFFICIENTS
    trace = gram.diagonal(dim1=1, dim2=2).sum(1).clamp_(min=1e-14)[:, None, None]
    gram = gram / trace
    product = torch.diag_embed(trace.rsqrt()[:, 0].expand(-1, gram.shape[1]))
    for rounds_left in reversed(range(_ROUNDS)):
        # The round's polynomial is `linear` + `rest`.
        rest = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        product = product.baddbmm(rest, product, beta=linear)
        if rounds_left:
            gram = gram.baddbmm(rest, gram, beta=linear)
            gram = gram.baddbmm(gram, rest, beta=linear)
    return product


@contextmanager
def _without_tf32() -> Iterator[None]:
    """The rounds magnify the squares' rounding 20,000 times, which TF32 would not survive."""
    matmul: Any = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
