"""From a name and plain arguments to a backbone, with every argument checked."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from recognition.backbones.base import Backbone
from recognition.backbones.iresnet import BLOCKS_PER_STAGE, IResNet
from recognition.backbones.mobilefacenet import MobileFaceNet
from recognition.backbones.small import ShallowNet, SmallNet
from recognition.backbones.timm_adapter import TimmBackbone
from recognition.backbones.vit import WIDTH_AND_DEPTH, VisionTransformer
from recognition.errors import InputError

_BUILDERS: dict[str, Callable[..., Backbone]] = {
    **{name: partial(IResNet, blocks) for name, blocks in BLOCKS_PER_STAGE.items()},
    "mobilefacenet": MobileFaceNet,
    **{name: partial(VisionTransformer, *shape) for name, shape in WIDTH_AND_DEPTH.items()},
    "small": SmallNet,
    "shallow": partial(ShallowNet, dropout=0.1, blocks=(1, 1)),
    "timm": TimmBackbone,
}
BACKBONE_NAMES = tuple(_BUILDERS)

_Rule = tuple[Callable[[Any], bool], str]


def _whole(low: int, high: int) -> _Rule:
    return (
        lambda value: type(value) is int and low <= value <= high,
        f"a whole number from {low} to {high}",
    )


def _is_block_list(value: Any) -> bool:
    is_count, _ = _whole(1, 100)
    return isinstance(value, list) and len(value) > 0 and all(map(is_count, value))


_RATE: _Rule = (
    lambda value: type(value) in (int, float) and 0 <= value < 1,
    "at least 0 and below 1",
)
_RULES: dict[str, _Rule] = {
    "embedding_dim": _whole(2, 16384),
    "image_size": _whole(16, 1024),
    "dropout": _RATE,
    "drop_path": _RATE,
    "mask_ratio": _RATE,
    "activation_checkpointing": (lambda value: isinstance(value, bool), "true or false"),
    "width": _whole(1, 256),
    "scale": _whole(1, 16),
    "blocks": (_is_block_list, "a list of whole numbers from 1 to 100"),
    "model": (lambda value: isinstance(value, str), "the name of a timm model"),
    "pretrained": (lambda value: isinstance(value, bool | str), "true, false or a file's path"),
}


def complete_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Check `build_backbone`'s arguments and fill in the defaults, without building anything."""
    name = spec.get("name")
    if not isinstance(name, str) or name not in _BUILDERS:
        raise InputError(f"There is no backbone {name!r}. Choose from: {', '.join(_BUILDERS)}.")
    parameters = inspect.signature(_BUILDERS[name]).parameters
    for key in spec:
        if key != "name" and key not in parameters:
            raise InputError(
                f"backbone.{key} is not a setting of {name}, which takes: {', '.join(parameters)}."
            )
    complete: dict[str, Any] = {"name": name}
    for key, parameter in parameters.items():
        value = spec.get(key, parameter.default)
        if isinstance(value, Sequence) and not isinstance(value, str):
            value = list(value)
        is_valid, wanted = _RULES[key]
        if not is_valid(value):
            raise InputError(f"backbone.{key} is {value!r}, but must be {wanted}.")
        complete[key] = value
    return complete


def build_backbone(name: str, **arguments: Any) -> Backbone:
    """A new backbone, initialised from torch's global generator.

    All take `embedding_dim`, `image_size`, `dropout` and `activation_checkpointing`. The files in
    configs/backbone/ list the other arguments of each.
    """
    spec = complete_spec({"name": name, **arguments})
    return _BUILDERS[spec.pop("name")](**spec)
