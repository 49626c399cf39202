"""arcface_torch's model.pt: a pickled state dict, whose names and shapes our backbones share."""

import json
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recognition.backbones.iresnet import BLOCKS_PER_STAGE
from recognition.backbones.vit import WIDTH_AND_DEPTH
from recognition.errors import InputError
from recognition.models.description import METADATA_KEY, describe
from recognition.models.folder import plain_weights

_SHARED_BACKBONES = (*BLOCKS_PER_STAGE, "mobilefacenet", *WIDTH_AND_DEPTH)


def read_arcface_torch(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The detected spec and the weights of a model.pt or a checkpoint_gpu_0.pt."""
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(
                f"{path} cannot be read as a state dict ({type(error).__name__}). It is damaged, "
                "is another kind of file, or holds Python objects, which are never unpickled. "
                "Save the weights with torch.save(network.state_dict(), path)."
            ) from error
    if isinstance(content, Mapping):
        content = content.get("state_dict_backbone", content.get("state_dict", content))
    if not isinstance(content, Mapping) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in content.items()
    ):
        raise InputError(f"{path} is not a state dict. Give arcface_torch's model.pt.")
    weights = {_without_wrappers(name): tensor for name, tensor in content.items()}
    try:
        return _detect_spec(weights), weights
    except LookupError as error:
        raise InputError(
            f"{path} holds none of the arcface_torch networks that can be loaded "
            f"({', '.join(_SHARED_BACKBONES)}); its first parameters are {list(weights)[:3]}. "
            "Export it to ONNX with the code that trained it, and give that file."
        ) from error


def write_arcface_torch(path: Path, backbone: nn.Module, spec: Mapping[str, Any]) -> None:
    if spec["name"] not in _SHARED_BACKBONES or backbone.image_size != 112:
        raise InputError(
            f"arcface_torch has no {spec['name']} for images of {backbone.image_size} pixels: it "
            f"has {', '.join(_SHARED_BACKBONES)}, at 112. Use --format onnx."
        )
    state: Any = OrderedDict(plain_weights(backbone))
    # An extra key would fail a strict load; the metadata that every state dict carries does not.
    state._metadata = vars(backbone.state_dict())["_metadata"]
    state._metadata[METADATA_KEY] = {"description": json.dumps(describe(spec))}
    with path.open("wb") as file:
        torch.save(state, file)


def _without_wrappers(name: str) -> str:
    """A parameter's name without the prefixes of DDP and torch.compile."""
    while name.startswith(("module.", "_orig_mod.")):
        name = name.partition(".")[2]
    return name


def _detect_spec(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Raises a LookupError for an unknown network."""

    def children(prefix: str) -> int:
        names = (name.removeprefix(prefix) for name in weights if name.startswith(prefix))
        return len({name.partition(".")[0] for name in names})

    if "pos_embed" in weights:
        shape = (weights["pos_embed"].shape[2], children("blocks."))
        name = {known: name for name, known in WIDTH_AND_DEPTH.items()}[shape]
        return {"name": name, "embedding_dim": weights["feature.2.weight"].shape[0]}
    if "conv_sep.layers.0.weight" in weights:
        is_plain_convolution = "layers.1.layers.0.weight" in weights
        first = 1 if is_plain_convolution else children("layers.1.layers.")
        return {
            "name": "mobilefacenet",
            "embedding_dim": weights["features.layers.2.weight"].shape[0],
            "scale": weights["layers.0.layers.0.weight"].shape[0] // 64,
            "blocks": [first, *(children(f"layers.{stage}.layers.") for stage in (3, 5, 7))],
        }
    names: dict[tuple[int, ...], str] = {known: name for name, known in BLOCKS_PER_STAGE.items()}
    blocks = tuple(children(f"layer{stage}.") for stage in (1, 2, 3, 4))
    return {"name": names[blocks], "embedding_dim": weights["fc.weight"].shape[0]}
