"""Users' classes, as MODULE.CLASS. Settings may name any, and a stored model only allowed ones."""

import importlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from recognition.errors import InputError

_allowed: ContextVar[frozenset[str]] = ContextVar("allowed classes", default=frozenset())


@contextmanager
def allowing_code(names: str | Iterable[str]) -> Iterator[None]:
    """Within the block, stored models may name these classes."""
    token = _allowed.set(_allowed.get().union([names] if isinstance(names, str) else names))
    try:
        yield
    finally:
        _allowed.reset(token)


def check_allowed(stored_spec: Mapping[str, Any], source: object) -> None:
    """It imports nothing."""
    if (name := stored_spec.get("type")) and name not in _allowed.get():
        raise InputError(
            f"{source} is built by the class {name}, and loading it would run that code. If you "
            f"trust it, add --allow-code {name}, or in Python allow_code=[{name!r}]."
        )


def check_class_name(setting: str, name: object) -> None:
    parts = name.split(".") if isinstance(name, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise InputError(f"{setting} is {name!r}. Give module.Class.")


def import_class(section: str, name: str, base: type = object, base_name: str = "") -> type[Any]:
    """The class that `section`.type names."""
    module, _, attribute = name.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError, SyntaxError) as error:
        raise InputError(
            f"{section}.type is {name}, which cannot be imported ({error}). Give module.Class, and "
            "put the module on PYTHONPATH."
        ) from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        wanted = f"a subclass of {base_name}" if base_name else "a class"
        raise InputError(f"{section}.type is {name}. Name {wanted}.")
    return kind


def takes(kind: type, key: str) -> bool:
    parameters = inspect.signature(kind).parameters
    return key in parameters or any(own.kind is own.VAR_KEYWORD for own in parameters.values())


def instantiate(section: str, kind: type[Any], arguments: Mapping[str, Any]) -> Any:
    """`arguments` are the section's keys, which errors name."""
    parameters = inspect.signature(kind).parameters
    for key, value in arguments.items():
        if not takes(kind, key):
            raise InputError(
                f"{section}.{key} is not a setting of {kind.__name__}, which takes: "
                f"{', '.join(parameters) or 'none'}."
            )
        is_flag = key in parameters and isinstance(parameters[key].default, bool)
        if is_flag and not isinstance(value, bool):
            raise InputError(f"{section}.{key} is {value!r}, but must be true or false.")
    try:
        return kind(**arguments)
    except (ValueError, TypeError) as error:
        raise InputError(f"{section}: {error}") from error
