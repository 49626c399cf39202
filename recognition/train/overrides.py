"""From overrides as people type them to Hydra's grammar."""

import re
from collections.abc import Iterable, Sequence

_PATH_KEYS = (
    *("data.root", "data.exclude", "data.images", "eval.sets", "init_from", "output_dir"),
    *("teacher.model", "teacher.data", "train.frozen", "hydra.run.dir", "hydra.sweep.dir"),
    "allow_code",
)
_OWN_SECTIONS = ("backbone", "augmentation", "loss")
# A value in quotes, or a list with such an item.
_QUOTED_VALUE = re.compile(r"(\[(.*,)?)?\s*['\"]")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")


def in_hydras_grammar(overrides: Sequence[str], sweeping: bool = False) -> list[str]:
    """In a sweep, a comma parts two paths. Otherwise it belongs to the path."""
    result, typed = [], keys_of(overrides)
    for override in overrides:
        key, equals, value = override.partition("=")
        if key in ("+experiment", "++experiment"):  # Hydra's manual adds it; here it is listed.
            key = "experiment"
        section, dot, _ = key.partition(".")
        if dot and section in _OWN_SECTIONS and f"{section}.type" in typed:
            key = f"++{key}"  # Only the user's class knows its keys.
        is_sweep = sweeping and not key.startswith("hydra.")
        if key in _PATH_KEYS and not _QUOTED_VALUE.match(value):
            equals = "="
            if not (is_sweep and value.startswith("choice(")):
                values = _COMMA_OUTSIDE_BRACKETS.split(value) if is_sweep else [value]
                value = ",".join(_quoted_paths(key, own) for own in values)
        result.append(key + equals + value)
    return result


def keys_of(overrides: Iterable[str]) -> frozenset[str]:
    return frozenset(key_of(own) for own in overrides)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + (m[2] and "\\'"), text) + "'"


def _quoted_paths(key: str, value: str) -> str:
    """Hydra's grammar refuses "=", brackets and most non-ASCII letters in a bare path."""
    if value in ("null", "[]"):
        return value
    if value.startswith("[") and value.endswith("]"):
        paths = [path.strip() for path in value[1:-1].split(",")]
    elif key in ("eval.sets", "train.frozen", "allow_code"):
        paths = [value] if value else []
    else:
        return quoted(value)
    return f"[{','.join(path if path == 'null' else quoted(path) for path in paths)}]"
