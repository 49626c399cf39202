"""Finding the network in other programs' weight files."""

import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from recognition.errors import InputError
from recognition.models.description import METADATA_KEY, Facts, StoredModel, parse_description
from recognition.models.importers.families import FAMILIES, Family
from recognition.models.importers.tensor_files import named_tensors, read_content

# Where a loop keeps the network that it trains, beside other copies.
_USUAL_PLACES = ("state_dict_backbone.", "state_dict.")
_AVERAGED_COPY = re.compile(r"(?<![a-z])(ema|swa)(?![a-z])")
# What a loop saves beside the network, at the same level. EdgeFace's own head is no such thing.
_TRAINING_PART = re.compile(
    r"(?i)head(?!\.(norm|fc)\.)|class|criterion|kernel|loss|margin|metric|opt|sched|lr_sched|"
    r"scaler|grad_scaler|amp\b|logit|cent(er|re)|protot|softmax|(partial|parallel|p)_?fc|"
    r"(arc|cos|ada|mag|sphere)_?(face|margin)|(weight|w)$|.*(rng|random)_state"
)


def import_weights(path: Path) -> StoredModel:
    content = read_content(path)
    tensors = named_tensors(content)
    if not tensors:
        raise InputError(
            f"{path} is not a state dict: it holds no tensors, or only within Python objects, "
            "which are never unpickled. Save them with torch.save(network.state_dict(), path)."
        )
    found = {
        name.removesuffix(marker): family
        for name in tensors
        for family in FAMILIES
        for marker in family.markers
        if f".{name}".endswith(f".{marker}")
    }
    if not found:
        raise _unknown(path, tensors)
    prefix = _choose_network(path, found, tensors)
    others = tuple(other for other in found if other != prefix and other.startswith(prefix))
    weights = {
        name: tensor
        for name, tensor in _below(prefix, tensors).items()
        if not _TRAINING_PART.match(name) and not (prefix + name).startswith(others)
        if tensor.dim() or "." in name  # A loop's counters, such as the epoch.
    }
    if "output_layer.3.weight" in weights:  # An IR network has no `fc`, so that holds centres.
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("fc.")}
    if "pos_embed" in weights:  # CVLface leaves this out if it masks no patches.
        weights.setdefault("mask_token", torch.zeros(1, 1, *weights["pos_embed"].shape[2:]))
    try:
        spec, is_certain = found[prefix].detect_spec(weights, prefix)
    except (LookupError, ValueError, TypeError) as error:
        raise _unknown(path, weights) from error
    return StoredModel(
        spec, weights, _exported_facts(content, path) or Facts(pixels_are_assumed=not is_certain)
    )


def _exported_facts(content: object, path: Path) -> Facts | None:
    """What `recognition export` wrote beside the weights."""
    try:
        text = vars(content)["_metadata"][METADATA_KEY]["description"]
    except (LookupError, TypeError):
        return None
    return parse_description(text, path).facts


def _below(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name[len(prefix) :]: tensor for name, tensor in tensors.items() if name.startswith(prefix)
    }


def _choose_network(path: Path, found: Mapping[str, Family], tensors: Mapping[str, Tensor]) -> str:
    """The prefix of the one network that the file stands for."""
    prefixes = list(found)
    for place in _USUAL_PLACES:
        prefixes = [prefix for prefix in prefixes if prefix.startswith(place)] or prefixes
    prefixes = [
        prefix for prefix in prefixes if not _AVERAGED_COPY.search(prefix.lower())
    ] or prefixes
    first, *others = (_below(prefix, tensors) for prefix in prefixes)
    if all(
        other.keys() == first.keys() and all(torch.equal(other[key], first[key]) for key in first)
        for other in others
    ):
        return prefixes[0]
    raise InputError(
        f"{path} holds {len(prefixes)} different networks, under "
        f"{' and '.join(map(repr, prefixes))}. Save the one that you mean to a file of its own."
    )


def _unknown(path: Path, tensors: Mapping[str, Tensor]) -> InputError:
    first = ", ".join(
        f"{name!r} {tuple(tensor.shape)}" for name, tensor in list(tensors.items())[:3]
    )
    advice = "Export it to ONNX with the code that trained it, and give that file."
    if path.suffix == ".safetensors":
        advice += " If this package saved it, it has no model.json beside it: copy its folder."
    return InputError(
        f"{path} holds an unknown network: {len(tensors):,} tensors, beginning with {first}. "
        f"These can be loaded: {'; '.join(family.networks for family in FAMILIES)}. {advice}"
    )
