"""The error that bad input raises, and optional imports that raise it."""

import importlib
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
