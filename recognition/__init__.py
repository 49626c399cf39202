"""Face recognition training on a class-sharded Partial FC head. The names here are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recognition.errors import InputError as InputError

# Imported on first use, so that `recognition --help` does not wait for PyTorch.
_MODULE_OF = {
    "InputError": "errors",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'recognition' has no attribute {name!r}")
    return getattr(importlib.import_module(f"recognition.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
