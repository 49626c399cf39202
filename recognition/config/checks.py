"""Limits that many settings share."""

from typing import Any

from recognition.errors import InputError, check_range

# Far above any use, and low enough that a product of two such settings fits in fp32.
HUGE = 1e15
LONGEST_WAIT = 1e9  # seconds; a process group's clock overflows soon after


def check_keys(section: str, settings: object, *names: str, **limits: float) -> None:
    """Each is null, or a number within the limits of `check_range`."""
    for name in names:
        if (value := getattr(settings, name)) is not None:
            check_range(f"{section}.{name}", value, **limits)


def check_paths(name: str, paths: Any) -> None:
    listed = paths if isinstance(paths, list) else [paths]
    if not all(path is None or isinstance(path, str) for path in listed):
        raise InputError(f"{name} is {paths!r}. Give a path, or a list of paths.")
