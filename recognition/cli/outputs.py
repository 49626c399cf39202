"""The one rule for the files that commands write.

An output may replace an earlier output of its kind, but never a file of a set, a model or a run.
"""

import argparse
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from recognition.errors import InputError
from recognition.run_layout import RunLayout

if TYPE_CHECKING:
    from recognition.data import ImageSet

_PICTURES = (".png", ".jpg", ".jpeg")
_MODELS = (".onnx", ".pt", ".pth")
_STORED = (
    *(".rec", ".idx", ".lst", ".bin", ".parquet", ".tar", ".tgz", ".gz", ".csv", ".tsv"),
    *(".safetensors", ".ckpt", ".npy", ".npz", *_MODELS),
)
# Spelled here, as the modules that write them would make every command wait for PyTorch.
_MODEL_FILES = ("model.json", "model.safetensors")
_BESIDE_RECORDS = ("property", "identities.json", "sources.jsonl")


class _Kind(NamedTuple):
    suffixes: tuple[str, ...]  # those of sets and models that such an output may have
    is_earlier: Callable[[Path], bool]


def check_outputs(arguments: argparse.Namespace) -> None:
    """Before any work is done."""
    values = vars(arguments)
    inputs = [path for key in values.keys() - _KINDS.keys() for path in _paths_in(values[key])]
    outputs = {key: values[key] for key in _KINDS if values.get(key)}
    places = [path.resolve() for path in outputs.values()]
    for key, path in outputs.items():
        if places.count(path.resolve()) > 1:
            raise InputError(f"{path} is another argument of this command. Name two files.")
        if path.is_file() and (owner := _owner(path, _KINDS[key], inputs)):
            raise InputError(f"{path} {owner}, so it is not replaced. Write to a new file.")
        if path.name in _MODEL_FILES:  # Its folder would pass for a model.
            raise InputError(f"{path} has the name of a saved model's own file. Choose another.")


def check_not_among(path: Path, images: "ImageSet") -> None:
    """For a picture, which only the opened set can tell from one of its own."""
    for index in range(len(images)) if path.is_file() else ():
        with suppress(OSError):
            if path.samefile(images.describe(index)):
                raise InputError(
                    f"{path} is an image of the set, so it is not replaced. Write to a new file."
                )


def _paths_in(value: object) -> Iterator[Path]:
    """Whatever exists of what an argument might name, also as name=path."""
    for own in value if isinstance(value, list) else [value]:
        texts = {str(own), str(own).partition("=")[2]} if isinstance(own, str | Path) else set()
        for text in filter(None, texts):
            with suppress(OSError, ValueError, RuntimeError):
                yield Path(text).expanduser().resolve(strict=True)


def _owner(path: Path, kind: _Kind, inputs: list[Path]) -> str | None:
    from recognition.data.images import is_image_name

    if any(map(path.samefile, inputs)):
        return "is another argument of this command"
    # A link, and the file that it leads to.
    for own in (path.parent.resolve() / path.name, path.resolve()):
        is_stored = own.suffix.lower() in _STORED or is_image_name(own.name)
        if _is_of_a_run(own):
            return "belongs to a run or a model"
        if own.name in _BESIDE_RECORDS and any(own.parent.glob("*.rec")):
            return "belongs to a packed set"
        if not own.stat().st_size or kind.is_earlier(own):
            continue
        if is_stored and own.suffix.lower() not in kind.suffixes:
            return "seems to belong to a set or a model"
        if folder := next((folder for folder in own.parents if folder in inputs), None):
            return f"lies in {folder}, which this command reads, and is no earlier output"
    return None


def _is_of_a_run(path: Path) -> bool:
    run = RunLayout(path.parent)
    if path in (run.config, run.metrics, run.class_names):
        return run.config.exists() and run.class_names.exists()
    own_files = (*_MODEL_FILES, "manifest.json", run.class_names.name)
    return path.name in own_files and (path.parent / _MODEL_FILES[0]).exists()


def _is_report(path: Path) -> bool:
    """Of `data check`, or by set as `evaluate` has it, or by photograph as `identify` has it."""
    with suppress(ValueError, RecursionError):
        if _begins(path, b"{") and isinstance(found := json.loads(path.read_bytes()), dict):
            kinds = set(map(type, found.values()))
            return {"source", "format"} <= found.keys() or kinds in ({dict}, {list})
    return False


def _is_exclusion_list(path: Path) -> bool:
    from recognition.data.text.exclusions import EXCLUSIONS_TITLE

    return _begins(path, EXCLUSIONS_TITLE.strip().encode())


def _is_embeddings_or_model(path: Path) -> bool:
    if path.suffix.lower() != ".npz":  # `data cluster` refuses every list that exists.
        return path.suffix.lower() in (*_MODELS, ".csv")
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "embeddings.npy" in archive.namelist()
    return False


def _begins(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


_PICTURE = _Kind(_PICTURES, lambda path: path.suffix.lower() in _PICTURES)
# By the argument that names the output.
_KINDS = {
    "json": _Kind((), _is_report),
    "report": _Kind((), lambda path: _begins(path, b"<!doctype html>")),
    "write_exclusions": _Kind((), _is_exclusion_list),
    "csv": _Kind((), lambda path: _begins(path, b"run,")),
    "contact_sheet": _PICTURE,
    "plot": _PICTURE,
    "out": _Kind((".npz", *_MODELS), _is_embeddings_or_model),
    "dest": _Kind(_MODELS, _is_embeddings_or_model),
}
