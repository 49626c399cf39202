"""LAMB (You et al. 2020, "Large Batch Optimization for Deep Learning")."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from recognition.distributed import all_reduce
from recognition.errors import InputError, check_range
from recognition.optim.stacks import Stacks, laid_out_like

_HALF = (torch.float16, torch.bfloat16)


class Lamb(torch.optim.Optimizer):
    """w ← w − lr · ‖w‖/‖u‖ · u, with u = m̂/(√v̂ + eps) + weight_decay · w, for each tensor.

    The trust ratio ‖w‖/‖u‖ is 1 where either norm is zero. fp16 and bf16 parameters get fp32
    moments and master weights, which `state_dict` keeps. As with PyTorch's fused optimizers, a
    step changes nothing while `found_inf` is an fp32 scalar of 1. With FSDP2 it is a collective.

    Args:
        exclude_from_decay: called with each parameter; True gives it no weight decay.
        always_adapt: False skips the trust ratio where decay is 0, as timm and Paddle do.
    """

    found_inf: Tensor | None = None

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
        self._scratch: dict[tuple[int, ...], Stacks] = {}  # by the weights that it serves
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "always_adapt": always_adapt})

    def __getstate__(self) -> dict[str, Any]:
        extra: dict[str, Any] = {"_exclude_from_decay": self._exclude_from_decay, "_scratch": {}}
        return {**super().__getstate__(), **extra}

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
        earlier, self._scratch = self._scratch, {}
        for group in self.param_groups:
            # A multi-tensor operation takes one device, one dtype and one decay.
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    excluded = self._exclude_from_decay and self._exclude_from_decay(parameter)
                    decay = 0.0 if excluded else group["weight_decay"]
                    layout = getattr(parameter, "device_mesh", None), _placements(parameter)
                    alike[decay, parameter.device, parameter.dtype, layout].append(parameter)
            with torch.no_grad():
                for (decay, *_), parameters in alike.items():
                    key = tuple(map(id, parameters))
                    scratch = earlier.get(key) or Stacks(self._weights(parameters))
                    self._scratch[key] = scratch
                    self._step_alike(parameters, scratch, group, decay)
        return loss

    def _weights(self, parameters: list[Tensor]) -> list[Tensor]:
        return [_local(self._state_of(weight).get("master", weight)) for weight in parameters]

    def _step_alike(
        self, parameters: list[Any], updates: Stacks, group: dict[str, Any], decay: float
    ) -> None:
        weights = self._weights(parameters)
        states = [self.state[parameter] for parameter in parameters]
        gradients = (_local(parameter.grad) for parameter in parameters)
        # From zero and at a rate of −1, an AdamW step leaves m̂/(√v̂ + eps).
        updates.flat.zero_()
        adamw(
            updates.views,
            list(map(laid_out_like, gradients, updates.views)),
            [_local(state["exp_avg"]) for state in states],
            [_local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            found_inf=self.found_inf,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=-1.0,
            weight_decay=0.0,
            eps=group["eps"],
            maximize=False,
        )
        if decay != 0:
            torch._foreach_add_(updates.views, weights, alpha=decay)
        if group["always_adapt"] or decay != 0:
            _apply_trust_ratios(updates, weights, parameters[0])
        if self.found_inf is not None:
            updates.flat.masked_fill_(self.found_inf != 0, 0)
        torch._foreach_add_(weights, updates.views, alpha=-float(group["lr"]))
        if parameters[0].dtype in _HALF:
            torch._foreach_copy_(list(map(_local, parameters)), weights)

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        if parameter.is_complex() or (parameter.grad is not None and parameter.grad.is_sparse):
            raise InputError(
                "Lamb takes real parameters with dense gradients. Use another optimizer."
            )
        state = self.state[parameter]
        if not state:
            if parameter.dtype in _HALF:
                state["master"] = parameter.detach().float()
            state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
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


def _placements(tensor: Tensor) -> tuple[Any, ...]:
    """A DTensor's. Importing that class would slow every start."""
    return getattr(tensor, "placements", ())


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if _placements(tensor) else tensor


def _apply_trust_ratios(updates: Stacks, weights: list[Tensor], sample: Any) -> None:
    tensors = [
        tensors[position] for tensors in (weights, updates.views) for position in updates.order
    ]
    of_weights, of_updates = norms = torch.stack(torch._foreach_norm(tensors)).view(2, -1, 1)
    for axis, placement in enumerate(_placements(sample)):
        if not placement.is_replicate():
            squares = torch.empty_like(norms)
            squares[:, updates.order] = norms.square()  # Uneven shards sort otherwise on each rank.
            all_reduce(squares, group=sample.device_mesh.get_group(axis))
            norms.copy_(squares[:, updates.order].sqrt())
    ratios = (of_weights / of_updates).where((of_weights > 0) & (of_updates > 0), 1)
    # A multi-tensor product with a scalar for each tensor would launch once for each.
    for stack, ratios_of_stack in zip(
        updates.stacks, ratios.split(list(map(len, updates.stacks))), strict=True
    ):
        stack *= ratios_of_stack
