"""Making the user's own classes that the settings name."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from recognition.backbones.user_code import import_class, instantiate, takes
from recognition.config import RESERVED_KEYS, Config, OwnClass
from recognition.errors import InputError
from recognition.head import Margin

_HOOKS = ("on_start", "before_step", "on_step", "on_verified", "on_end")


def own_function(own: OwnClass, **given: Any) -> Any:
    """An object that can be called. Its class gets `given` beside the section's keys."""
    kind = import_class(own.section, own.type)
    names = inspect.signature(kind).parameters
    taken = [key for key in names if key in RESERVED_KEYS.get(own.section, ("type",))]
    if taken := taken + [key for key in given if key in own.arguments]:
        raise InputError(
            f"{own.section}.{taken[0]} is the trainer's own setting, so {own.type} would not get "
            "it. Give that argument another name."
        )
    if missing := [key for key in given if not takes(kind, key)]:
        raise InputError(
            f"{own.section}: {own.type} must take {missing[0]}, as it is built with that."
        )
    function = instantiate(own.section, kind, {**given, **own.arguments})
    if not callable(function):
        raise InputError(f"{own.section}: {own.type} cannot be called. Give it a __call__ method.")
    return function


def own_callbacks(config: Config, given: Sequence[Any]) -> dict[str, Any]:
    """Those of the settings and the `given` ones, by the names of their saved states."""
    callbacks = {}
    for name, own in config.own_callbacks.items():
        kind = import_class(own.section, own.type)
        callbacks[f"callback {name} ({own.type})"] = instantiate(own.section, kind, own.arguments)
    for number, callback in enumerate(given):
        namesakes = sum(type(other).__name__ == type(callback).__name__ for other in given[:number])
        callbacks[f"callback {type(callback).__name__} {namesakes + 1}"] = callback
    for name, callback in callbacks.items():
        if isinstance(callback, type):
            raise InputError(
                f"{callback.__name__} is a class. Give an object: {callback.__name__}()."
            )
        misspelt = [hook for hook in dir(callback) if hook.startswith("on_") and hook not in _HOOKS]
        if misspelt or not any(hasattr(callback, hook) for hook in _HOOKS):
            cause = f"has {misspelt[0]}, which nothing calls" if misspelt else "has no hook"
            raise InputError(f"The {name} {cause}. The hooks are {', '.join(_HOOKS)}.")
    return callbacks


def build_margin(section: Mapping[str, Any]) -> Margin:
    arguments = dict(section)
    name = str(arguments.pop("type", None))
    if arguments.get("straight_through", True) is None:
        del arguments["straight_through"]
    kind = import_class("margin", name, Margin, "recognition.Margin")
    margin: Margin = instantiate("margin", kind, arguments)
    if any(parameter.requires_grad for parameter in margin.parameters()):
        raise InputError(f"margin: {name} has parameters, which nothing trains. Make them buffers.")
    return margin


def has_gradient_choice(section: Mapping[str, Any]) -> bool:
    """Whether it is a built-in margin that takes `straight_through`."""
    kind = type(build_margin(section))
    takes_it = "straight_through" in inspect.signature(kind).parameters
    return takes_it and kind.__module__ == Margin.__module__
