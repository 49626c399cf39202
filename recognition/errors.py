"""The error that bad input raises, and the checks and optional imports that raise it."""

import importlib
import math
import operator
from collections.abc import Collection
from numbers import Real
from types import ModuleType


class InputError(ValueError):
    """A fault that the user can fix. The message names the file or setting, the cause and the fix.

    Commands print it without a traceback.
    """


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} cannot be imported ({error}). It comes with the '{extra}' extra: "
            f'run pip install ".[{extra}]" in the checkout.'
        ) from error


def check_range(
    name: str,
    value: object,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> None:
    """Refuse anything but a finite number within the given limits."""
    limits = {
        "at least": (at_least, operator.ge),
        "above": (above, operator.gt),
        "at most": (at_most, operator.le),
        "below": (below, operator.lt),
    }
    given = [(words, limit, holds) for words, (limit, holds) in limits.items() if limit is not None]
    if not (
        isinstance(value, Real)
        and math.isfinite(value)
        and all(holds(value, limit) for _, limit, holds in given)
    ):
        wanted = " and ".join(f"{words} {limit:g}" for words, limit, _ in given) or "finite"
        raise InputError(f"{name} is {value!r}, but must be a number that is {wanted}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Choose from: {', '.join(map(str, choices))}.")
