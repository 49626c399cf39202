"""From what a user names as a set or a model to its name and its protocol."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypeAlias

from recognition.data import PairSet
from recognition.errors import InputError
from recognition.evaluation.protocols.all_pairs import AllPairs
from recognition.evaluation.protocols.identification import Identification
from recognition.evaluation.protocols.ijb import is_ijb, open_ijb
from recognition.evaluation.protocols.pair_verification import (
    PairVerification,
    open_checked_pairs,
)
from recognition.evaluation.protocols.templates import TemplateSet
from recognition.evaluation.protocols.tinyface import open_tinyface, tinyface_images
from recognition.storage import local_path

# Each has `run(embedder, title)`, which all ranks call together for the same outcome. A third
# argument is another embedder, for the gallery or the first image of each pair.
# `with_faces(finder)` aligns its images, and `unchecked_images()` are those taken to be aligned.
EvaluationSet: TypeAlias = PairVerification | AllPairs | TemplateSet | Identification


def open_evaluation_set(
    source: str, images: str | None = None, one_to_many: bool = False
) -> EvaluationSet:
    """`images` is the folder of a pair list's images, if they are not near it."""
    folder = local_path(source).absolute()
    if is_ijb(folder):
        return open_ijb(folder, one_to_many)
    if root := tinyface_images(folder):
        return open_tinyface(root)
    return PairVerification(open_checked_pairs(source, images))


def split_name(spec: str) -> tuple[str | None, str]:
    """The explicit name, if there is one, and the path. A path that exists may hold a "="."""
    name, equals, path = spec.partition("=")
    if not equals or "/" in name or Path(spec).exists():
        return None, spec
    if not name or not path:
        raise InputError(f"{spec!r} lacks a {'path' if name else 'name'}. Write name=path.")
    return name, path


def name_sets(specs: Iterable[str]) -> dict[str, str]:
    """From each set's name to its path."""
    paths: dict[str, str] = {}
    for spec in map(str, specs):
        name, path = split_name(spec)
        name = name or _default_name(path)
        if name in paths:
            raise InputError(
                f"Two sets are named {name!r}: {paths[name]} and {path}. "
                f"Give one another name, as in other={path}"
            )
        paths[name] = path
    return paths


def _default_name(source: str) -> str:
    if source.startswith("demo:"):
        return "demo"
    path = local_path(source)
    if path.name in ("", ".."):
        path = path.resolve()
    return path.name if path.is_dir() else path.stem


def name_models(specs: Iterable[str]) -> dict[str, str]:
    """From each model's name to its path: by default, the shortest ending that tells it apart."""
    named = [split_name(spec) for spec in specs]
    parts = [Path(os.path.abspath(path)).parts for _, path in named]  # noqa: PTH100
    paths: dict[str, str] = {}
    for index, (name, path) in enumerate(named):
        whole, others = parts[index], parts[:index] + parts[index + 1 :]
        endings = (whole[-length:] for length in range(1, len(whole) + 1))
        distinct = (e for e in endings if all(other[-len(e) :] != e for other in others))
        name = name or str(Path(*next(distinct, whole[-1:])))
        if name in paths:
            raise InputError(f"Two models are named {name!r}. Name one, as in other={path}")
        paths[name] = path
    return paths


def open_verification_sets(specs: Iterable[str]) -> dict[str, PairSet]:
    """Open and check sets given as `path` or `name=path`. It holds no collective."""
    return {name: open_checked_pairs(path) for name, path in name_sets(specs).items()}
