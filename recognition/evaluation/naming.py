"""Naming sets and models on a command line: by the stem of the path, or as `name=path`."""

import os
from collections.abc import Iterable
from pathlib import Path

from recognition.errors import InputError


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
    path = Path(source).expanduser()
    if path.name in ("", ".."):
        path = path.resolve()
    return path.name if path.is_dir() else path.stem


def name_models(specs: Iterable[str]) -> dict[str, str]:
    """From each model's name to its path: by default, the shortest ending that tells it apart."""
    named = [split_name(spec) for spec in specs]
    parts = [Path(os.path.abspath(path)).parts for _, path in named]  # noqa: PTH100
    paths: dict[str, str] = {}
    for index, (name, path) in enumerate(named):
        own, others = parts[index], parts[:index] + parts[index + 1 :]
        endings = (own[-length:] for length in range(1, len(own) + 1))
        distinct = (e for e in endings if all(other[-len(e) :] != e for other in others))
        name = name or str(Path(*next(distinct, own[-1:])))
        if name in paths:
            raise InputError(f"Two models are named {name!r}. Name one, as in other={path}")
        paths[name] = path
    return paths
