"""Optimizers for the centres. They touch only the sampled rows and those rows' state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recognition.distributed import all_reduce, derive_seed, rank
from recognition.errors import InputError, check_choice, check_range
from recognition.head.centers import large_zeros
from recognition.head.kernels import AdamRule, Kernels, SgdRule, without_autocast
from recognition.head.partial_fc import PartialFC


class CenterOptimizer(torch.optim.Optimizer):
    """Its one parameter is a proxy scalar, so schedulers and GradScaler work as usual.

    Leave that proxy out of gradient clipping. With `state_dtype=torch.bfloat16` the moments take
    half the memory, and are rounded stochastically so that small changes add up.

    As with PyTorch's fused optimizers, a step changes nothing while `found_inf` is an fp32 scalar
    other than 0. The host need not know its value.
    """

    found_inf: Tensor | None = None

    def __init__(
        self,
        head: PartialFC,
        defaults: dict[str, Any],
        moments: tuple[str, ...],
        state_dtype: torch.dtype | None,
    ) -> None:
        if not isinstance(head, PartialFC):
            raise InputError(f"{type(self).__name__} takes the PartialFC itself, not parameters.")
        check_range("lr", defaults["lr"], at_least=0)
        check_range("weight_decay", defaults["weight_decay"], at_least=0)
        centers = head.centers
        check_choice("state_dtype", state_dtype, (None, centers.dtype, torch.bfloat16))
        self.head = head
        self._proxy = torch.zeros((), dtype=torch.float32, device=centers.device).requires_grad_()
        super().__init__([self._proxy], defaults)
        for name in moments:
            self.row_state[name] = large_zeros(
                tuple(centers.shape), state_dtype or centers.dtype, centers.device
            )
        head.pending.clear()
        head.pending.proxy = self._proxy

    @property
    def row_state(self) -> dict[str, Tensor]:
        """Tensors with one row for each row of `head.centers`."""
        return self.state[self._proxy]

    def set_rate(self, lr: float) -> None:
        self.param_groups[0]["lr"] = lr

    def unscale(self, scale: float) -> Tensor:
        """Undo loss scaling after backward. Returns a scalar that is finite if the gradient is."""
        return (
            self._proxy.new_zeros(()) if self._proxy.grad is None else self._proxy.grad.div_(scale)
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply what backward has recorded since the last step, and forget it."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        head = self.head
        if head.pending.proxy is not self._proxy:
            raise RuntimeError("A newer centre optimizer has taken over this head. Step that one.")
        if self._proxy.device != head.centers.device:
            raise RuntimeError("The head has moved. Build its optimizer after moving it.")
        if head.pending.passes and self._proxy.grad is not None:
            seed = derive_seed(head.seed, "rounding", head.calls, rank(head.group)) % 2**31
            with torch.no_grad(), without_autocast(head.centers.device):
                self._update(head.pending.passes[0].walk.kernels, self.param_groups[0], seed)
        self.zero_grad()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._proxy.grad = None
        if self.head.pending.proxy is self._proxy:
            self.head.pending.clear()

    def state_dict(self) -> dict[str, Any]:
        rows = {name: self.head.rows_to_save(rows) for name, rows in self.row_state.items()}
        return {**super().state_dict(), "state": {0: rows}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would copy the state, and cast it to the proxy's dtype.
        own, (saved,) = self.row_state, state_dict["state"].values()
        saved = {name: self.head.rows_to_load(rows) for name, rows in saved.items()}
        shapes = [{name: tuple(rows.shape) for name, rows in s.items()} for s in (saved, own)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"The saved state is {shapes[0]}, but this optimizer's is {shapes[1]}. Load it "
                "into the same kind of optimizer, on the rank that saved it."
            )
        super().load_state_dict({**state_dict, "state": {}})
        for name, rows in own.items():
            self.row_state[name] = rows.copy_(saved[name])

    def _update(self, kernels: Kernels, settings: dict[str, Any], seed: int) -> None:
        raise NotImplementedError


class CenterSGD(CenterOptimizer):
    """`torch.optim.SGD` with momentum, on the sampled rows."""

    def __init__(
        self,
        head: PartialFC,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 5e-4,
        *,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        check_range("momentum", momentum, at_least=0, below=1)
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(head, defaults, ("momentum_buffer",), state_dtype)

    def _update(self, kernels: Kernels, settings: dict[str, Any], seed: int) -> None:
        rule = SgdRule(
            self.head.centers,
            self.row_state["momentum_buffer"],
            float(settings["lr"]),
            settings["momentum"],
            settings["weight_decay"],
            seed,
            self.found_inf,
        )
        for rows, gradient, factor in self.head.pending.tiles():
            kernels.sgd(rule, rows, gradient, factor)


class _CenterAdam(CenterOptimizer):
    """Adam's moments. Each row counts its own steps, for the bias correction."""

    def __init__(
        self,
        head: PartialFC,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        state_dtype: torch.dtype | None,
    ) -> None:
        for beta in betas:
            check_range("each of betas", beta, at_least=0, below=1)
        check_range("eps", eps, above=0)
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(head, defaults, ("exp_avg", "exp_avg_sq"), state_dtype)
        self.row_state["step"] = head.centers.new_zeros(len(head.centers), dtype=torch.int32)

    def _rule(self, settings: dict[str, Any], seed: int) -> AdamRule:
        state, (beta1, beta2) = self.row_state, settings["betas"]
        return AdamRule(
            self.head.centers,
            state["exp_avg"],
            state["exp_avg_sq"],
            state["step"],
            beta1,
            beta2,
            settings["eps"],
            settings["weight_decay"],
            seed,
            self.found_inf,
        )


class CenterAdamW(_CenterAdam):
    """`torch.optim.AdamW`, on the sampled rows."""

    def __init__(
        self,
        head: PartialFC,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(head, lr, betas, eps, weight_decay, state_dtype)

    def _update(self, kernels: Kernels, settings: dict[str, Any], seed: int) -> None:
        rule = self._rule(settings, seed)
        rate = rule.centers.new_full((), float(settings["lr"]))
        for rows, gradient, factor in self.head.pending.tiles():
            kernels.adam(rule, rows, gradient, factor, rate)


class CenterLamb(_CenterAdam):
    """`Lamb`, with one trust ratio for the sampled rows of all ranks. `step` is a collective."""

    def __init__(
        self,
        head: PartialFC,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(head, lr, betas, eps, weight_decay, state_dtype)

    def _update(self, kernels: Kernels, settings: dict[str, Any], seed: int) -> None:
        rule, tiles = self._rule(settings, seed), []
        squares = rule.centers.new_zeros(2, dtype=torch.float64)
        for rows, gradient, factor in self.head.pending.tiles():
            squares += kernels.adam(rule, rows, gradient, factor, None).sum(0, dtype=torch.float64)
            tiles.append(rows)
        weight_norm, update_norm = all_reduce(squares, group=self.head.group).sqrt()
        trust = torch.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1.0)
        rate = (float(settings["lr"]) * trust).to(rule.centers.dtype)
        for rows in tiles:
            kernels.adam(rule, rows, None, None, rate)
