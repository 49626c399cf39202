"""Users' classes: importing those that are allowed, and making a backbone of one."""

import copy
import importlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from recognition.backbones.base import Backbone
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
    return key in parameters or any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )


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


class OwnBackbone(Backbone):
    """The class gets `arguments`, and `embedding_dim` and `image_size` if it takes them."""

    def __init__(
        self, name: str, embedding_dim: int, image_size: int, arguments: Mapping[str, Any]
    ) -> None:
        super().__init__(embedding_dim, image_size)
        kind = import_class("backbone", name, nn.Module, "torch.nn.Module")
        sizes = {"embedding_dim": embedding_dim, "image_size": image_size}
        wanted = {key: value for key, value in sizes.items() if takes(kind, key)}
        self.network = instantiate("backbone", kind, {**wanted, **arguments})
        if not list(self.network.parameters()):
            raise InputError(f"backbone: {name} has no parameters. Name a network that can train.")
        images = torch.zeros(2, 3, image_size, image_size)
        self._check_output(name, images)
        self.takes_channels_last = _runs_channels_last(self.network, images)

    def extract(self, images: Tensor) -> Tensor:
        return self.network(images if self.takes_channels_last else images.contiguous())

    def project(self, features: Tensor) -> Tensor:
        return features

    @torch.no_grad()
    def _check_output(self, name: str, images: Tensor) -> None:
        """This pass also gives lazy layers their shapes."""
        try:
            found = self.network.eval()(images)
        except (RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"backbone: {name} fails on images of shape {tuple(images.shape)}: {error}. Mend "
                "its forward method, or set backbone.image_size."
            ) from error
        self.network.train()
        if not isinstance(found, Tensor) or found.dim() != 2 or len(found) != len(images):
            shown = tuple(found.shape) if isinstance(found, Tensor) else f"a {type(found).__name__}"
            raise InputError(
                f"backbone: {name} gives {shown} for 2 images. Return one tensor, with a row for "
                "each image."
            )
        if found.shape[1] != self.embedding_dim:
            raise InputError(
                f"backbone.embedding_dim is {self.embedding_dim}, but {name} gives embeddings of "
                f"{found.shape[1]} numbers. Set backbone.embedding_dim={found.shape[1]}."
            )


@torch.no_grad()
def _runs_channels_last(network: nn.Module, images: Tensor) -> bool:
    """The common `features.view(len(features), -1)` does not."""
    layout: dict[str, Any] = {"memory_format": torch.channels_last}
    try:
        copy.deepcopy(network).eval().to(**layout)(images.contiguous(**layout))
    except RuntimeError:
        return False
    return True
