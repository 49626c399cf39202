"""Hydra's errors, in words that name the fix."""

import difflib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.plugins.config_source import ConfigSource

from recognition.config import RESERVED_KEYS, SCHEMAS, Config
from recognition.train.overrides import key_of


def explain(error: BaseException, overrides: Sequence[str], folders: Sequence[Path]) -> str:
    """Hydra's message without its internals."""
    text = str(error).split("Config search path:")[0].split("\nSee https://")[0].strip()
    if file := _file_without_package(text, overrides, folders):
        return (
            f'{file} does not start with the line "# @package _global_", so Hydra puts its '
            f"settings under {file.parent.name}, where nothing reads them. Make that its first "
            "line, with no byte order mark before it."
        )
    if huge := [key_of(own) for own in overrides if re.search(r"[=\[,]-?\d{300}", own)]:
        return f"{huge[0]} is too large a number. Give a smaller one."
    if unknown := re.search(r"Could not override '([^']+)'", text):
        return not_a_setting(unknown[1])
    cause = error.__cause__
    if cause is not None and str(cause) not in text:
        text += f"\n{cause}"
    lines = [line.strip() for line in text.splitlines() if "_type=" not in line and line.strip()]
    return "The settings are not valid. " + "\n  ".join(lines)


def not_a_setting(name: str) -> str:
    keys = {key for (group, _), schema in SCHEMAS.items() for key in _keys(schema, group)}
    keys |= {f"{section}.{key}" for section, own in RESERVED_KEYS.items() for key in own}
    close = difflib.get_close_matches(name, keys - {name}, n=1, cutoff=0.75)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"{name} is not a setting of this run.{hint} Add --cfg to list them all."


def _keys(schema: Any, prefix: str | None) -> Iterator[str]:
    for name, field in getattr(schema, "__dataclass_fields__", {}).items():
        key = f"{prefix}.{name}" if prefix else name
        yield key
        yield from _keys(field.type, key)


def _file_without_package(
    message: str, overrides: Sequence[str], folders: Sequence[Path]
) -> Path | None:
    """Among the files that the command or the message names, and whose group is no section."""
    named = re.findall(r"'(\w+)/([\w./-]+)'", message)
    for override in overrides:
        values = override.partition("=")[2].split(",")
        named += [(key_of(override), own) for own in values if re.fullmatch(r"[\w./-]{1,99}", own)]
    for group, option in named:
        if group in Config.__dataclass_fields__ or group.startswith("hydra"):
            continue
        for file in (own / group / f"{option.removesuffix('.yaml')}.yaml" for own in folders):
            if file.is_file():
                start = file.read_text(encoding="utf-8", errors="replace")[:512]
                if ConfigSource._get_header_dict(start)["package"] is None:
                    return file
    return None
