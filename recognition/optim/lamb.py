"""LAMB (You et al. 2020, "Large Batch Optimization for Deep Learning")."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from recognition.errors import InputError, check_range

_HALF = (torch.float16, torch.bfloat16)


class Lamb(torch.optim.Optimizer):
    """w ← w − lr · ‖w‖/‖u‖ · u, with u = m̂/(√v̂ + eps) + weight_decay · w, for each tensor.

    The trust ratio ‖w‖/‖u‖ is 1 where either norm is zero. fp16 and bf16 parameters get fp32
    moments and master weights, which `state_dict` keeps.

    Args:
        exclude_from_decay: called with each parameter; True gives it no weight decay.
        always_adapt: False skips the trust ratio where decay is 0, as timm and Paddle do.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        exclude_from_decay: Callable[[Tensor], bool] | None = None,
        always_adapt: bool = True,
    ) -> None:
        self._exclude_from_decay = exclude_from_decay
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "always_adapt": always_adapt})

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_exclude_from_decay": self._exclude_from_decay}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        settings = self.defaults | param_group
        for name in ("lr", "eps", "weight_decay"):
            check_range(name, float(settings[name]), at_least=0)
        for beta in settings["betas"]:
            check_range("each of betas", beta, at_least=0, below=1)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            # A multi-tensor operation takes one device, one dtype and one decay.
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    excluded = self._exclude_from_decay and self._exclude_from_decay(parameter)
                    decay = 0.0 if excluded else group["weight_decay"]
                    alike[decay, parameter.device, parameter.dtype].append(parameter)
            with torch.no_grad():
                for (decay, _, _), parameters in alike.items():
                    self._step_alike(parameters, group, decay)
        return loss

    def _step_alike(self, parameters: list[Tensor], group: dict[str, Any], decay: float) -> None:
        states = [self._state_of(parameter) for parameter in parameters]
        weights = [state.get("master", own) for state, own in zip(states, parameters, strict=True)]
        for state in states:
            state["step"] += 1
        _lamb_update(
            weights,
            [p.grad.to(weights[0].dtype) for p in parameters if p.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [int(state["step"]) for state in states],
            lr=float(group["lr"]),
            betas=group["betas"],
            eps=group["eps"],
            decay=decay,
            adapt=group["always_adapt"] or decay != 0,
        )
        if parameters[0].dtype in _HALF:
            torch._foreach_copy_(parameters, weights)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter.is_complex() or (parameter.grad is not None and parameter.grad.is_sparse):
            raise InputError(
                "Lamb takes real parameters with dense gradients. Use another optimizer."
            )
        state = self.state[parameter]
        if not state:
            if parameter.dtype in _HALF:
                state["master"] = parameter.detach().float()
            state["step"] = torch.tensor(0, device="cpu")
            state["exp_avg"] = torch.zeros_like(state.get("master", parameter))
            state["exp_avg_sq"] = torch.zeros_like(state["exp_avg"])
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The base class would round the fp32 state of half-precision parameters.
        super().load_state_dict({**state_dict, "state": {}})
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        for key, parameter in zip(keys, parameters, strict=True):
            if saved := state_dict["state"].get(key):
                for name, tensor in self._state_of(parameter).items():
                    if name in saved:
                        tensor.copy_(saved[name])


def _lamb_update(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[int],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    decay: float,
    adapt: bool,
) -> None:
    beta1, beta2 = betas
    torch._foreach_lerp_(means, gradients, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
    spreads = torch._foreach_div(squares, [1 - beta2**step for step in steps])
    torch._foreach_sqrt_(spreads)
    torch._foreach_add_(spreads, eps)
    updates = torch._foreach_div(means, [1 - beta1**step for step in steps])
    torch._foreach_div_(updates, spreads)
    if decay != 0:
        torch._foreach_add_(updates, weights, alpha=decay)
    if adapt:
        weight_norms = torch.stack(torch._foreach_norm(weights))
        update_norms = torch.stack(torch._foreach_norm(updates))
        both_positive = (weight_norms > 0) & (update_norms > 0)
        torch._foreach_mul_(updates, (weight_norms / update_norms).where(both_positive, 1).unbind())
    torch._foreach_add_(weights, updates, alpha=-lr)
