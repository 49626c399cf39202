"""Which of a backbone's weights train: frozen layers, and low-rank adapters through peft."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from recognition.backbones import Backbone
from recognition.errors import InputError, import_extra

ALL_BATCH_NORMS = "batchnorm"
_BATCH_NORM = nn.modules.batchnorm._BatchNorm


def layers_named(backbone: Backbone, pattern: str, setting: str) -> list[nn.Module | nn.Parameter]:
    """A pattern names layers or parameters, with * for any text. A layer includes its parts."""
    parts = [(name, layer) for name, layer in backbone.named_modules() if name]
    if pattern.lower() == ALL_BATCH_NORMS:
        return [layer for _, layer in parts if isinstance(layer, _BATCH_NORM)]
    named = [*parts, *backbone.named_parameters()]
    if found := [part for name, part in named if fnmatchcase(name, pattern)]:
        return found
    outer = [name for name, part in parts if name.count(".") < 2 and [*part.parameters()]]
    raise InputError(
        f"{setting} has {pattern!r}, which names no layer of this backbone. Choose from "
        f"{ALL_BATCH_NORMS}, {', '.join(outer[:60])}."
    )


def freeze(backbone: Backbone, patterns: Sequence[str]) -> None:
    frozen = [part for own in patterns for part in layers_named(backbone, own, "train.frozen")]
    for chosen in frozen:
        chosen.requires_grad_(False)
    modules = {inner for part in frozen if isinstance(part, nn.Module) for inner in part.modules()}
    _keep_statistics(backbone, modules)
    if not any(parameter.requires_grad for parameter in backbone.parameters()):
        raise InputError("train.frozen leaves nothing of the backbone to train. Freeze less.")


def add_lora(backbone: Backbone, rank: int, alpha: float) -> None:
    """Adapters go on the linear layers and dense convolutions that train. Then only they do."""
    peft = import_extra("peft", "lora")
    layers = [
        name
        for name, layer in backbone.named_modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
        if layer.get_parameter("weight").requires_grad
    ]
    if not layers:
        raise InputError("train.frozen leaves no layer for adapter=lora. Freeze less.")
    # As an expression, because peft takes the names in a list for endings.
    expression = "|".join(name.replace(".", r"\.") for name in layers)
    settings = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=expression)
    peft.inject_adapter_in_model(settings, backbone)
    _keep_statistics(backbone, set(backbone.modules()))


def has_adapters(backbone: nn.Module) -> bool:
    return hasattr(backbone, "peft_config")


def without_adapters(backbone: Backbone) -> Backbone:
    """The backbone itself, or else a copy whose weights have its adapters merged in."""
    if not has_adapters(backbone):
        return backbone
    merged, adapted = copy.deepcopy(backbone), import_extra("peft.tuners.lora", "lora").LoraLayer
    for name, layer in list(merged.named_modules()):
        if isinstance(layer, adapted):
            layer.merge()
            merged.set_submodule(name, layer.get_base_layer())
    return merged


def _keep_statistics(backbone: Backbone, modules: set[nn.Module]) -> None:
    backbone.frozen_norms += [
        name
        for name, layer in backbone.named_modules()
        if layer in modules and isinstance(layer, _BATCH_NORM)
    ]
    backbone.train(backbone.training)
