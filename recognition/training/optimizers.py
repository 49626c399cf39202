"""The optimizers that the settings describe, and their state by parameter name."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from recognition.backbones import Backbone
from recognition.backbones.user_code import import_class, instantiate
from recognition.config import AdamConfig, HeadConfig, MuonConfig, OptimizerConfig, SgdConfig
from recognition.errors import InputError
from recognition.head import CenterAdamW, CenterLamb, CenterOptimizer, CenterSGD, PartialFC
from recognition.optim import Joined, Lamb, Muon, Sgd
from recognition.training import pace
from recognition.training.step.adapters import layers_named
from recognition.training.step.trainer import skips_on_device

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OFFERED_TO_OWN_CLASS = ("weight_decay", "momentum", "betas", "eps")
_Group = dict[str, Any]


def build_optimizer(
    section: OptimizerConfig,
    backbone: Backbone,
    of_loss: list[nn.Parameter] | None = None,
    muon_rates: Mapping[str, float] | None = None,
) -> Optimizer:
    """`of_loss` are the parameters of the loss's terms, which get no weight decay.

    With `muon_rates`, which `pace=fast` gives, the section's optimizer trains all but the matrices.
    """
    trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    factors = _factors(section.lr_factors, backbone)
    if muon_rates is None:
        return _sections_optimizer(section, trained, of_loss, factors)
    matrices, rate = pace.matrices_of(backbone), muon_rates["lr"]
    group = {"params": [weight for weight in trained if weight in matrices], **muon_rates}
    others = [weight for weight in trained if weight not in matrices]
    if not group["params"] or not others:
        raise InputError(
            "pace=fast needs a backbone that trains both convolutions or linear layers and other "
            "parameters, such as biases. Leave pace=fast out, or freeze less."
        )
    groups = _split_by_factor([group], factors, rate)
    muon = Muon([], groups, rate, pace.MOMENTUM, muon_rates["weight_decay"], is_relative=True)
    return Joined(_sections_optimizer(section, others, of_loss, factors), muon)


def _sections_optimizer(
    section: OptimizerConfig,
    trained: list[nn.Parameter],
    of_loss: list[nn.Parameter] | None,
    factors: Mapping[Tensor, float],
) -> Optimizer:
    filters = []
    if isinstance(section, MuonConfig) and not section.type:
        filters = [weight for weight in trained if weight.dim() == 4]
        trained = [weight for weight in trained if weight.dim() != 4]
    groups = _decay_groups(section, trained)
    if of_loss:
        groups.append({"params": of_loss, "weight_decay": 0.0})
    groups = _split_by_factor(groups, factors, section.lr)
    if section.type:
        return _own_optimizer(section, groups)
    if isinstance(section, MuonConfig):
        filter_lr = section.lr * section.filter_lr_factor
        filter_group = {"params": filters, "lr": filter_lr, "weight_decay": section.filter_decay}
        filter_groups = _split_by_factor([filter_group], factors, filter_lr)
        return Muon(groups, filter_groups, section.lr, section.momentum, section.weight_decay)
    if isinstance(section, SgdConfig):
        return Sgd(groups, section.lr, section.momentum, section.weight_decay)
    assert isinstance(section, AdamConfig)
    betas = (section.betas[0], section.betas[1])
    if section.name == "adamw":
        return torch.optim.AdamW(
            groups, section.lr, betas, section.eps, section.weight_decay, fused=True
        )
    return Lamb(groups, section.lr, betas, section.eps, section.weight_decay)


def _decay_groups(section: OptimizerConfig, parameters: list[nn.Parameter]) -> list[_Group]:
    if section.decay_vectors:
        return [{"params": parameters}]
    return [
        {"params": [weight for weight in parameters if weight.dim() > 1]},
        {"params": [weight for weight in parameters if weight.dim() <= 1], "weight_decay": 0.0},
    ]


def _factors(patterns: Mapping[str, float], backbone: Backbone) -> dict[Tensor, float]:
    """Where patterns overlap, the one that names the fewest parameters counts."""
    named = []
    for pattern, factor in sorted(patterns.items()):
        parts = layers_named(backbone, pattern, "optimizer.lr_factors")
        inner = (part.parameters() if isinstance(part, nn.Module) else [part] for part in parts)
        named.append(({weight for weights in inner for weight in weights}, factor))
    named.sort(key=lambda pair: -len(pair[0]))
    return {weight: factor for weights, factor in named for weight in weights}


def _split_by_factor(
    groups: list[_Group], factors: Mapping[Tensor, float], lr: float
) -> list[_Group]:
    if not factors:
        return groups
    split = []
    for group in groups:
        by_factor: dict[float, list[Tensor]] = {}
        for weight in group["params"]:
            by_factor.setdefault(factors.get(weight, 1), []).append(weight)
        split += [group | {"params": own, "lr": lr * factor} for factor, own in by_factor.items()]
    return split


def _own_optimizer(section: OptimizerConfig, groups: list[_Group]) -> Optimizer:
    assert section.type is not None
    kind = import_class("optimizer", section.type, Optimizer, "torch.optim.Optimizer")
    closure = inspect.signature(kind.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(
            f"optimizer.type is {section.type}, which needs to compute the loss again within a "
            "step. Choose one whose step() needs no closure."
        )
    names = list(inspect.signature(kind).parameters)
    offered = {key: value for key, value in asdict(section).items() if key in _OFFERED_TO_OWN_CLASS}
    arguments = {key: value for key, value in offered.items() if key in names} | section.arguments
    # Optimizers take tuples, which YAML does not have.
    arguments = {
        key: tuple(own) if isinstance(own, list) else own for key, own in arguments.items()
    }
    groups = [group for group in groups if group["params"]]
    return instantiate("optimizer", kind, {names[0]: groups, "lr": section.lr, **arguments})


def build_center_optimizer(
    section: OptimizerConfig, overrides: HeadConfig, head: PartialFC, is_fast: bool = False
) -> CenterOptimizer:
    usual_lr = section.lr * (pace.CENTER_RATE_FACTOR if is_fast else 1)
    lr = usual_lr if overrides.lr is None else overrides.lr
    decay = section.weight_decay if overrides.weight_decay is None else overrides.weight_decay
    dtype = DTYPES[overrides.state_dtype]
    if isinstance(section, SgdConfig):
        return CenterSGD(head, lr, section.momentum, decay, state_dtype=dtype)
    assert isinstance(section, AdamConfig)
    kind = CenterAdamW if section.name == "adamw" else CenterLamb
    betas = (section.betas[0], section.betas[1])
    return kind(head, lr, betas, section.eps, decay, state_dtype=dtype)


class OptimizerState:
    """An optimizer's state as `parameter/key`, which does not depend on its groups' order."""

    _OF_GROUPS = "(groups)"  # Some optimizers count their steps there.

    def __init__(self, optimizer: Optimizer, parameters: Mapping[str, nn.Parameter]) -> None:
        self._optimizer, self._parameters = optimizer, parameters
        self._first_groups = [dict(group) for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        state = {
            f"{name}/{key}": value
            for name, parameter in self._parameters.items()
            for key, value in self._optimizer.state.get(parameter, {}).items()
            if value is not None
        }
        changes = [
            {
                key: value
                for key, value in group.items()
                if key != "lr" and first.get(key) is not value
            }
            for first, group in zip(self._first_groups, self._optimizer.param_groups, strict=True)
        ]
        return state | {self._OF_GROUPS: changes} if any(changes) else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        groups = self._optimizer.param_groups
        trained = {parameter for group in groups for parameter in group["params"]}
        for group, changes in zip(groups, state.get(self._OF_GROUPS, ()), strict=False):
            group.update(changes)
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            # A continued run may train fewer parameters.
            if path != self._OF_GROUPS and (parameter := self._parameters[name]) in trained:
                self._optimizer.state[parameter][key] = self._placed(key, value, parameter)

    def _placed(self, key: str, value: Any, parameter: Tensor) -> Any:
        if isinstance(value, list):
            return [self._placed(key, item, parameter) for item in value]
        if not isinstance(value, Tensor):
            return value
        if value.dim() and value.shape == parameter.shape:
            # Fused optimizers take the state to be laid out like its parameter.
            dtype = parameter.dtype if value.is_floating_point() else value.dtype
            return torch.empty_like(parameter, dtype=dtype).copy_(value)
        if key == "step" and skips_on_device(self._optimizer):
            value = value.float()  # The first release's LAMB counted in whole numbers.
        stays_on_host = not value.dim() and not skips_on_device(self._optimizer)
        return value.to("cpu" if stays_on_host else parameter.device, copy=True)
