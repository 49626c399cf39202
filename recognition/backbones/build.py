"""From a name and plain arguments to a backbone, with every argument checked."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from recognition.backbones.base import Backbone, Pixels
from recognition.backbones.edgeface import ARCHITECTURES, EdgeFace
from recognition.backbones.ir import IRNet
from recognition.backbones.iresnet import BLOCKS_PER_STAGE, IResNet
from recognition.backbones.mobilefacenet import MobileFaceNet
from recognition.backbones.small import ShallowNet, SmallNet
from recognition.backbones.timm_adapter import TimmBackbone
from recognition.backbones.user_code import OwnBackbone, check_class_name
from recognition.backbones.vit import SHAPES, VisionTransformer
from recognition.errors import InputError

_BUILDERS: dict[str, Callable[..., Backbone]] = {
    **{name: partial(IResNet, blocks=blocks) for name, blocks in BLOCKS_PER_STAGE.items()},
    "mobilefacenet": MobileFaceNet,
    **{name: partial(VisionTransformer, shape) for name, shape in SHAPES.items()},
    "small": SmallNet,
    "shallow": partial(ShallowNet, dropout=0.1, blocks=(1, 1)),
    "timm": TimmBackbone,
    "edgeface": EdgeFace,
    "ir": partial(IRNet, False),
    "ir_original": partial(IRNet, True),
}
BACKBONE_NAMES = tuple(_BUILDERS)
ONNX = "onnx"  # the name in the spec of a network that is built from its stored graph
# Any backbone takes these. A spec has them only if its weights were trained on other pixels.
PIXEL_KEYS = ("color_order", "mean", "std")
_SIZES = ("embedding_dim", "image_size")

_Rule = tuple[Callable[[Any], bool], str]


def _whole(low: int, high: int) -> _Rule:
    return (
        lambda value: type(value) is int and low <= value <= high,
        f"a whole number from {low} to {high}",
    )


def _is_block_list(value: Any) -> bool:
    is_count, _ = _whole(1, 100)
    return isinstance(value, list) and len(value) > 0 and all(map(is_count, value))


def _one_of(*choices: str) -> _Rule:
    return lambda value: value in choices, f"one of {', '.join(choices)}"


def _channel_levels(above: float, wanted: str) -> _Rule:
    def is_level(value: Any) -> bool:
        return type(value) in (int, float) and above < value < math.inf

    return (
        lambda levels: isinstance(levels, list) and len(levels) == 3 and all(map(is_level, levels)),
        wanted,
    )


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


_PLAIN: _Rule = (_is_plain, "a number, a text, true, false, null or a list of these")
_FLAG: _Rule = (lambda value: isinstance(value, bool), "true or false")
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
    "activation_checkpointing": _FLAG,
    "bottleneck": _FLAG,
    "squeeze_excite": _FLAG,
    "low_rank_head": _FLAG,
    "rank_ratio": _RATE,
    "size": _one_of(*ARCHITECTURES),
    "color_order": _one_of("RGB", "BGR"),
    "mean": _channel_levels(-math.inf, "three numbers"),
    "std": _channel_levels(0, "three numbers above 0"),
    "width": _whole(1, 256),
    "scale": _whole(1, 16),
    "blocks": (_is_block_list, "a list of whole numbers from 1 to 100"),
    "model": (lambda value: isinstance(value, str), "the name of a timm model"),
    "pretrained": (lambda value: isinstance(value, bool | str), "true, false or a file's path"),
}


def complete_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Check `build_backbone`'s arguments and fill in the defaults, without building anything."""
    if "type" in spec:
        return _complete_own_spec(spec)
    name = spec.get("name")
    if not isinstance(name, str) or name not in (*_BUILDERS, ONNX):
        raise InputError(f"There is no backbone {name!r}. Choose from: {', '.join(_BUILDERS)}.")
    parameters = inspect.signature(_BUILDERS.get(name, _without_graph)).parameters
    for key in spec:
        if key not in ("name", *parameters, *PIXEL_KEYS):
            raise InputError(
                f"backbone.{key} is not a setting of {name}, which takes: {', '.join(parameters)}."
            )
    complete: dict[str, Any] = {"name": name}
    defaults = {key: parameter.default for key, parameter in parameters.items()}
    for key, value in (defaults | {key: spec[key] for key in spec if key != "name"}).items():
        if isinstance(value, Sequence) and not isinstance(value, str):
            value = list(value)
        _check(key, value, _RULES[key])
        complete[key] = value
    if name in BLOCKS_PER_STAGE:  # The published shapes go by their names alone.
        usual = {"width": defaults["width"], "blocks": list(defaults["blocks"])}
        return {key: value for key, value in complete.items() if (key, value) not in usual.items()}
    return complete


def _without_graph(embedding_dim: int = 512, image_size: int = 112) -> Backbone:
    raise InputError(f"The backbone {ONNX} needs its graph. Set init_from to the .onnx file.")


def _complete_own_spec(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The class is not imported, as the spec may come from a file."""
    check_class_name("backbone.type", spec["type"])
    if spec.get("name") in BACKBONE_NAMES:
        raise InputError(
            f"backbone.type is set on top of the settings of {spec['name']}. Put the class and its "
            "settings in a file of their own, such as backbone/mine.yaml, and choose that."
        )
    complete = {"name": None, "type": None, "embedding_dim": 512, "image_size": 112, **spec}
    complete["name"] = spec["type"]
    for key, value in complete.items():
        _check(key, value, _RULES[key] if key in (*_SIZES, *PIXEL_KEYS) else _PLAIN)
    return complete


def _check(key: str, value: Any, rule: _Rule) -> None:
    is_valid, wanted = rule
    if not is_valid(value):
        raise InputError(f"backbone.{key} is {value!r}, but must be {wanted}.")


def build_backbone(name: str, **arguments: Any) -> Backbone:
    """A new backbone, initialised from torch's global generator.

    All take `embedding_dim`, `image_size`, `dropout` and `activation_checkpointing`. The files in
    configs/backbone/ list the other arguments of each. With `type`, that class is imported.
    """
    spec = complete_spec({"name": name, **arguments})
    pixels = Pixels(**{key: spec.pop(key) for key in PIXEL_KEYS if key in spec})
    name = spec.pop("name")
    backbone: Backbone
    if spec.pop("type", None):
        backbone = OwnBackbone(name, spec.pop("embedding_dim"), spec.pop("image_size"), spec)
    else:
        backbone = _BUILDERS.get(name, _without_graph)(**spec)
    backbone.pixels = pixels
    return backbone
