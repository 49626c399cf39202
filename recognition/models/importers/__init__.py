"""Other programs' weight files. Each module here knows one family's layout."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recognition.errors import InputError
from recognition.models.importers import arcface_torch

_FAMILIES = (arcface_torch,)


def import_weights(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The arguments of `build_backbone`, and the weights under that backbone's names."""
    weights = _read_tensors(path)
    for family in _FAMILIES:
        with suppress(LookupError):
            return family.detect_spec(weights), weights
    raise InputError(
        f"{path} holds none of the arcface_torch networks that can be loaded "
        f"({', '.join(arcface_torch.NETWORKS)}); its first parameters are {list(weights)[:3]}. "
        "Export it to ONNX with the code that trained it, and give that file."
    )


def _read_tensors(path: Path) -> dict[str, Tensor]:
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
    wrappers = re.compile(r"^(module\.|_orig_mod\.)+")  # of DDP and torch.compile
    return {wrappers.sub("", name): tensor for name, tensor in content.items()}
