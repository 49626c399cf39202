"""The one rule for what commands write.

A report replaces an earlier file with its own suffix. Any other output that exists takes
--overwrite. Nothing replaces an input, or a file of a set, a model or a run.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from recognition.cli.arguments import FILE_OR_FOLDER, FOLDER, RESUMED_FOLDER
from recognition.data import ImageSet
from recognition.data.images import has_image_suffix, is_image_name, starts_like_image
from recognition.errors import InputError
from recognition.files import is_partial
from recognition.models.folder import DESCRIPTION_FILE, WEIGHTS_FILE
from recognition.runs.folder import RunLayout

_MODEL_FILES = (DESCRIPTION_FILE, WEIGHTS_FILE)
_BESIDE_RECORDS = ("property", "identities.json", "sources.jsonl")
_SET_SUFFIXES = (".rec", ".idx", ".lst", ".parquet", ".tar")


def check_outputs(arguments: argparse.Namespace) -> None:
    """Before any work is done. `arguments.outputs` has the kind of each argument that names one."""
    paths = {key: path for key in arguments.outputs if (path := getattr(arguments, key))}
    places = [path.resolve() for path in paths.values()]
    for key, path in paths.items():
        if places.count(path.resolve()) > 1:
            raise InputError(f"{path} is another argument of this command. Name two files.")
        check_output(path, arguments.outputs[key], arguments)


def check_output(path: Path, kind: str, arguments: argparse.Namespace) -> None:
    takes_folder = kind in (FOLDER, FILE_OR_FOLDER, RESUMED_FOLDER)
    is_folder = path.is_dir()
    fits = takes_folder if is_folder else path.is_file() and kind not in (FOLDER, RESUMED_FOLDER)
    if path.exists() and not fits:
        found, wanted = "a folder" if is_folder else "in the way", ("file", "folder")[takes_folder]
        raise InputError(f"{path} exists and is {found}. Name a {wanted} to write.")
    if path.name in _MODEL_FILES and not path.exists():  # Its folder would pass for a model.
        raise InputError(f"{path} has the name of a saved model's own file. Choose another.")
    if kind != RESUMED_FOLDER and path.exists():
        if owner := _owner(path, kind, list(_inputs(arguments))):
            raise InputError(f"{path} {owner}, so it is not replaced. Write elsewhere.")
        is_free = all(map(is_partial, path.iterdir())) if is_folder else path.suffix.lower() == kind
        if not (is_free or arguments.overwrite):
            raise InputError(f"{path} exists. Write elsewhere, or replace it with --overwrite.")
    places = [path] if is_folder else path.absolute().parents
    folder = next(place for place in places if place.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot write {path}: {folder} is read-only, or is not a folder. Write elsewhere."
        )


def check_not_among(path: Path, images: ImageSet) -> None:
    """Only the opened set can tell whether a file is one of its images."""
    for index in range(len(images)) if starts_like_image(path) else ():
        with suppress(OSError):
            if path.samefile(images.describe(index)):
                raise InputError(
                    f"{path} is an image of the set, so it is not replaced. Write elsewhere."
                )


def _inputs(arguments: argparse.Namespace) -> Iterator[Path]:
    """Whatever exists of what the other arguments might name, also as name=path."""
    for key, value in vars(arguments).items():
        if key in (*arguments.outputs, "run"):
            continue
        values = value if isinstance(value, list) else [value]
        for text in (str(item) for item in values if isinstance(item, str | Path)):
            for spelling in filter(None, {text, text.partition("=")[2]}):
                with suppress(OSError, ValueError, RuntimeError):
                    yield Path(spelling).expanduser().resolve(strict=True)


def _owner(path: Path, kind: str, inputs: list[Path]) -> str | None:
    if any(path.samefile(source) or source.is_relative_to(path.resolve()) for source in inputs):
        return "is or holds an input of this command"
    # A link, and the file that it leads to.
    for place in (path.parent.resolve() / path.name, path.resolve()):
        suffix = place.suffix.lower()
        if _is_of_a_run(place):
            return "belongs to a run or a model"
        is_beside_records = place.name in _BESIDE_RECORDS and any(place.parent.glob("*.rec"))
        if suffix in _SET_SUFFIXES or is_beside_records:
            return "belongs to a set"
        if place.name == "model.pt" and place.parent in inputs:
            return "is the model in an input of this command"
        if is_image_name(place.name) and any(place.is_relative_to(folder) for folder in inputs):
            return "is an image in an input of this command"
    if kind == path.suffix.lower() == ".csv":
        with path.open(encoding="latin-1") as file:
            cells = file.read(2**16).replace("\0", "").translate(str.maketrans(',;|"', "    "))
        if any(
            has_image_suffix(cell) or cell in ("path", "label") for cell in cells.lower().split()
        ):
            return "lists the images of a set"
    return None


def _is_of_a_run(path: Path) -> bool:
    """A run's folder, its model, a checkpoint, or a file that one of these cannot do without."""
    run = RunLayout.around(path) if path.is_dir() else RunLayout(path.parent)
    if path.is_dir() or path in (run.config, run.metrics, run.class_names):
        return run.config.exists() and run.class_names.exists()
    names = (*_MODEL_FILES, "manifest.json", "thresholds.json", run.class_names.name)
    is_needed = path.name in names or path.suffix == ".safetensors"
    return is_needed and (path.parent / _MODEL_FILES[0]).exists()
