"""The tensors in a .safetensors file or a pickle. No code that a file names is run."""

import pickletools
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
_PICKLES_OF_OLD_FORMAT = 4  # before PyTorch 1.6: three of headers, and then the content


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
            inert = [(_Inert, name) for name in _named_in(path)]
            with torch.serialization.safe_globals(inert):  # type: ignore[arg-type]
                # Python 2 stored NumPy's bytes as text.
                encoding = "utf-8" if zipfile.is_zipfile(path) else "latin1"
                return torch.load(file, map_location="cpu", weights_only=True, encoding=encoding)
        except Exception as error:  # A pickle can raise nearly anything.
            raise InputError(
                f"{path} cannot be read as a state dict ({type(error).__name__}). {_why(path)}"
            ) from error


def _named_in(path: Path) -> list[str]:
    """The classes and functions that a file names."""
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:
        steps = [step for _ in range(_PICKLES_OF_OLD_FORMAT) for step in pickletools.genops(file)]
    names = {str(name).replace(" ", ".") for opcode, name, _ in steps if opcode.name == "GLOBAL"}
    return [
        name.replace("__builtin__", "builtins").replace("copy_reg", "copyreg") for name in names
    ]


def _why(path: Path) -> str:
    with path.open("rb") as file:
        if file.read(2) == b"PK" and not zipfile.is_zipfile(path):
            return "It is cut short or damaged. Copy it again."
    return (
        "It may be another kind of file, such as TorchScript, or hold Python objects, which are "
        "never unpickled. If it has the size that it should, save its weights with "
        "torch.save(network.state_dict(), path), or export it to ONNX."
    )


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
