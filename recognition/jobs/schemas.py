"""From Hydra's nodes to the typed, frozen settings."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass, make_dataclass
from typing import Any

from omegaconf import MISSING as NOT_SET
from omegaconf import OmegaConf, ValidationError

from recognition.backbones import BACKBONE_NAMES
from recognition.config import (
    OPTIMIZERS,
    RESERVED_KEYS,
    SCHEDULES,
    AdapterConfig,
    Config,
    DataConfig,
    flattened,
)
from recognition.config.comparing import escaped
from recognition.config.own_classes import AUGMENTATION
from recognition.errors import InputError, check_choice

_KINDS_BY_NAME: dict[str, Mapping[str, Any]] = {"optimizer": OPTIMIZERS, "schedule": SCHEDULES}


def defaults_of(kind: Any) -> dict[str, Any]:
    """Hydra composes plain values, so that a file and a command can both add a class's keys."""
    return {field.name: _default_of(field) for field in fields(kind)}


def _default_of(field: Field[Any]) -> Any:
    if is_dataclass(field.default_factory):
        return defaults_of(field.default_factory)
    return field.default if field.default_factory is MISSING else field.default_factory()


# By (group, name): the defaults that a YAML file builds on, if its defaults list names them.
BASES: dict[tuple[str | None, str], dict[str, Any]] = {
    (None, "schema"): defaults_of(Config),
    ("data", "base"): defaults_of(DataConfig),
    ("augmentation", "base"): AUGMENTATION,
    ("adapter", "base"): defaults_of(AdapterConfig),
    ("optimizer", "base_sgd"): defaults_of(OPTIMIZERS["sgd"]),
    ("optimizer", "base_muon"): defaults_of(OPTIMIZERS["muon"]),
    ("optimizer", "base_adam"): defaults_of(OPTIMIZERS["adamw"]),
    **{("schedule", f"base_{name}"): defaults_of(kind) for name, kind in SCHEDULES.items()},
}


def checked(composed: Any, stated: frozenset[str]) -> Config:
    """From composed settings without Hydra's own section."""
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    kinds = {field.name: field.type for field in fields(Config)}
    if unknown := sorted(values.keys() - kinds.keys()):
        raise InputError(not_a_setting(unknown[0]))
    for name, kind in kinds.items():
        if _is_section(kind) and not isinstance(values.get(name), dict):
            raise InputError(f"{name} is {values.get(name)!r}, but must be a section of settings.")
    values["backbone"] = _backbone(values["backbone"], stated)
    for name, by_name in _KINDS_BY_NAME.items():
        check_choice(f"{name}.name", values[name].get("name"), list(by_name))
        kinds[name] = by_name[values[name]["name"]]
    values["optimizer"] = _optimizer(values["optimizer"], kinds["optimizer"])
    plain = {key: value for key, value in values.items() if not _is_section(kinds[key])}
    values |= _in_their_types("", Config, plain)
    for name, kind in kinds.items():
        if isinstance(kind, type) and is_dataclass(kind):
            values[name] = kind(**_in_their_types(f"{name}.", kind, values[name]))
    return Config(**values, stated=stated)


def _is_section(kind: Any) -> bool:
    return is_dataclass(kind) or kind == dict[str, Any]


def _backbone(section: dict[str, Any], stated: frozenset[str]) -> dict[str, Any]:
    """A class replaces the group's option, of which only the sizes still mean something."""
    if "backbone.type" not in stated or section.get("name") not in BACKBONE_NAMES:
        return section
    kept = stated | {"backbone.embedding_dim", "backbone.image_size"}
    return {key: value for key, value in section.items() if f"backbone.{key}" in kept}


def _optimizer(section: dict[str, Any], kind: Any) -> dict[str, Any]:
    known = {key: value for key, value in section.items() if key in defaults_of(kind)}
    arguments = {key: value for key, value in section.items() if key not in known}
    for key in ("lr_factors", "arguments"):
        if not isinstance(known.setdefault(key, {}), dict):
            raise InputError(f"optimizer.{key} is {known[key]!r}. Write it as {{name:value}}.")
    arguments |= known["arguments"]
    if arguments and not section.get("type"):
        raise InputError(not_a_setting(f"optimizer.{next(iter(arguments))}"))
    # A layer's name may have dots, at which an override is cut.
    return known | {"lr_factors": flattened(known["lr_factors"]), "arguments": arguments}


def _in_their_types(prefix: str, kind: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    typed: dict[str, Any] = {}
    types = {field.name: field.type for field in fields(kind)}
    for key, value in values.items():
        if key not in types:
            raise InputError(not_a_setting(f"{prefix}{key}"))
        typed[key] = _converted(f"{prefix}{key}", types[key], value)
    lacking = [key for key, value in (defaults_of(kind) | typed).items() if value == NOT_SET]
    if lacking and kind is not Config:
        raise InputError(
            f"{prefix}{lacking[0]} is not set. Give it a value, or choose a whole option with "
            f"{prefix[:-1]}= and not with {prefix}name=."
        )
    return typed


def _converted(key: str, kind: Any, value: Any) -> Any:
    """OmegaConf knows how a number, a flag or a text may be spelt."""
    if kind is Any or (kind == dict[str, Any] and isinstance(value, dict)):
        return value
    holder = OmegaConf.structured(make_dataclass("Setting", [("value", kind)]))
    try:
        holder.value = escaped(value)
    except (ValidationError, OverflowError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"The settings are not valid. {key} is {value!r}: {cause}") from error
    converted: Any = OmegaConf.to_container(holder, resolve=True)
    return converted["value"]


def not_a_setting(name: str) -> str:
    keys = {key for (group, _), base in BASES.items() for key in _keys(base, group)}
    keys |= {f"{section}.{key}" for section, reserved in RESERVED_KEYS.items() for key in reserved}
    close = difflib.get_close_matches(name, keys - {name}, n=1, cutoff=0.75)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"{name} is not a setting of this run.{hint} Add --cfg to list them all."


def _keys(values: Mapping[str, Any], prefix: str | None) -> Iterator[str]:
    for name, value in values.items():
        key = f"{prefix}.{name}" if prefix else name
        yield key
        if isinstance(value, Mapping):
            yield from _keys(value, key)
