"""Whether a command may write the outputs that it was given. This is checked before any work.

A file that exists takes --overwrite, unless it is an unchanged report of ours. In a folder, only
the command's own files are replaced. An input never is, and nor is a part of a run or a model.
"""

import argparse
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from recognition.cli.arguments import FILE, REPORT, Folder
from recognition.data import ImageSet
from recognition.data.formats.parquet import find_parquet
from recognition.data.formats.recordio import find_rec
from recognition.data.images import is_image_name, starts_like_image
from recognition.data.trees.paths import HUB_TABLES, is_archive_name
from recognition.data.trees.tree import archive_around
from recognition.errors import InputError
from recognition.models.folder import DESCRIPTION_FILE, THRESHOLDS_FILE, WEIGHTS_FILE
from recognition.outputs import OutputFolder, is_our_report
from recognition.outputs.earlier import EMBEDDED, PACKED
from recognition.outputs.record import writer_of
from recognition.runs.checkpoint_files import MANIFEST
from recognition.runs.folder import RunLayout

_MODEL_FILES = (DESCRIPTION_FILE, WEIGHTS_FILE)
# So that a file in the way is found before the work. All are checked again as they are written.
_FORESEEN = {
    "pack": PACKED,
    "split": [f"train/{name}" for name in PACKED],
    "embed": EMBEDDED,
    "import": _MODEL_FILES,
    "bundle": ("model.onnx", "recognizer.py", "README.md", "checks/expected.json"),
    "audit": ("mislabelled.csv", "duplicates.csv", "exclusions.txt", "review.html"),
}


def check_outputs(arguments: argparse.Namespace) -> None:
    """`arguments.outputs` has the kind of each argument that names one."""
    paths = {key: path for key in arguments.outputs if (path := getattr(arguments, key))}
    places = [path.resolve() for path in paths.values()]
    for key, path in paths.items():
        if places.count(path.resolve()) > 1:
            raise InputError(f"{path} is another argument of this command. Name two files.")
        check_output(path, arguments.outputs[key], arguments)


def check_output(path: Path, kind: str | Folder, arguments: argparse.Namespace) -> None:
    if isinstance(kind, Folder) and kind.may_be_file and not path.is_dir():
        kind = FILE
    if path.exists():
        fits = path.is_dir() if isinstance(kind, Folder) else path.is_file()
        if not fits:
            found = "a folder" if path.is_dir() else "in the way"
            wanted = "folder" if isinstance(kind, Folder) else "file"
            raise InputError(f"{path} exists and is {found}. Name a {wanted} to write.")
        if isinstance(kind, Folder):
            _check_folder(path, kind, arguments)
        else:
            _check_file(path, kind, arguments)
    elif path.name in _MODEL_FILES:  # Its folder would pass for a model.
        raise InputError(f"{path} has the name of a saved model's own file. Choose another.")
    places = [path] if path.is_dir() else path.absolute().parents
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
                raise _protected(path, "is an image of the set")


def _check_folder(path: Path, kind: Folder, arguments: argparse.Namespace) -> None:
    # A file of edits may lie in the folder of the merge that takes it.
    inputs = _inputs(arguments, but="decisions")
    if kind.command != "align" and any(source.is_relative_to(path.resolve()) for source in inputs):
        raise _protected(path, "is or holds an input of this command")
    if _is_run(RunLayout.around(path.resolve())):
        raise _protected(path, "belongs to a run")
    if kind.command not in _FORESEEN:  # It carries on in its folder, and checks that itself.
        return
    folder = OutputFolder(path, kind.command)
    folder.check_replaceable(_FORESEEN[kind.command])
    if not (folder.is_empty or arguments.overwrite):
        wish = "replace this command's files in it" if folder.names else "write beside its files"
        raise InputError(f"{path} exists. Write elsewhere, or {wish} with --overwrite.")


def _check_file(path: Path, kind: str, arguments: argparse.Namespace) -> None:
    inputs = list(_inputs(arguments))
    # A link, and the file that it leads to.
    for place in (path.parent.resolve() / path.name, path.resolve()):
        if any(_is_read_with(source, place) for source in inputs):
            raise _protected(path, "is an input of this command, or a part of one")
        if _is_of_a_run_or_model(place):
            raise _protected(path, "belongs to a run or a model")
        if command := writer_of(place):
            raise _protected(path, f"is a part of what `{command}` wrote")
    if not (arguments.overwrite or (kind == REPORT and is_our_report(path))):
        raise InputError(f"{path} exists. Write elsewhere, or replace it with --overwrite.")


def _protected(path: Path, reason: str) -> InputError:
    return InputError(f"{path} {reason}, so it is not replaced. Write elsewhere.")


def _inputs(arguments: argparse.Namespace, but: str = "") -> Iterator[Path]:
    """Whatever exists of what the other arguments might name, also as name=path."""
    for key, value in vars(arguments).items():
        if key in (*arguments.outputs, "run", but):
            continue
        values = value if isinstance(value, list) else [value]
        for text in (str(item) for item in values if isinstance(item, str | Path)):
            for spelling in filter(None, {text, text.partition("=")[2]}):
                with suppress(OSError, ValueError, RuntimeError):
                    path = Path(spelling).expanduser()
                    yield (archive_around(path) or path).resolve(strict=True)


def _is_read_with(source: Path, file: Path) -> bool:
    """Whether opening `source` as a set or a model reads this file."""
    if source.samefile(file) or file in (source / "model.pt", source / "model.onnx"):
        return True
    if not file.is_relative_to(source if source.is_dir() else source.parent):
        return False
    if rec := find_rec(source):
        return file in (rec, rec.with_suffix(".idx"), *map(rec.with_name, PACKED))
    is_of_a_tree = is_image_name(file.name) or is_archive_name(file.name) or file.name in HUB_TABLES
    return source.is_dir() and (is_of_a_tree or file in find_parquet(source))


def _is_run(run: RunLayout) -> bool:
    return run.config.exists() and run.class_names.exists()


def _is_of_a_run_or_model(file: Path) -> bool:
    run = RunLayout(file.parent)
    if file in (run.config, run.metrics, run.class_names, run.parent) and _is_run(run):
        return True
    names = (*_MODEL_FILES, MANIFEST, THRESHOLDS_FILE, run.class_names.name)
    is_needed = file.name in names or file.suffix == ".safetensors"
    return is_needed and (file.parent / DESCRIPTION_FILE).exists()
