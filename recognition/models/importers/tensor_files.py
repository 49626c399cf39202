"""The tensors in a .safetensors file or a pickle. No code that a file names is run."""

import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from recognition.errors import InputError

_DEEPEST_NESTING = 8


class _Inert:
    """Stands in for every class and function that a pickle names, such as a loop's settings."""

    def __new__(cls, *arguments: object) -> Any:
        # PyTorch lets a pickle set items only on real dicts, and a dict's subclass starts empty.
        return super().__new__(cls) if arguments else OrderedDict()

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_content(path: Path) -> object:
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        try:
            if path.suffix.lower() == ".safetensors":
                return safetensors.torch.load_file(path)
            named = []
            if zipfile.is_zipfile(path):  # PyTorch cannot list the names in its older format.
                named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            with torch.serialization.safe_globals([(_Inert, name) for name in named]):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(
                f"{path} cannot be read as a state dict ({type(error).__name__}). It is damaged, "
                "is another kind of file, or holds Python objects, which are never unpickled. "
                "Save the weights with torch.save(network.state_dict(), path)."
            ) from error


def named_tensors(content: object) -> dict[str, Tensor]:
    """By their dotted paths through nested dicts and lists, without DDP's and compile's parts."""
    seen: set[int] = set()

    def walk(value: object, path: list[str], depth: int) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            yield ".".join(part for part in path if part not in ("module", "_orig_mod")), value
        elif isinstance(value, Mapping | list | tuple) and depth and id(value) not in seen:
            seen.add(id(value))
            for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(inner, [*path, *str(key).split(".")], depth - 1)

    return dict(walk(content, [], _DEEPEST_NESTING))
