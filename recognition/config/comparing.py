"""Settings as flat keys and as text, and which of them a resumed run and its ranks must share."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from omegaconf import OmegaConf

from recognition.config.whole import Config

# Data and teacher are compared by content, and not by path.
_FREE = (
    *("name", "output_dir", "allow_code", "data", "wandb", "teacher.model", "teacher.data"),
    *("backbone.activation_checkpointing", "head.logit_budget_mb", "head.fused"),
    *("train.device", "train.max_skipped_steps", "train.timeout_seconds"),
    *("train.compile", "train.cuda_graphs"),
)
_FREE_TO_CHANGE = (  # when a run resumes
    *(*_FREE, "eval", "checkpoint", "log", "train.stop_after_steps", "train.accumulate"),
    *("train.channels_last", "train.sync_batchnorm", "train.average", "callbacks"),
)
# Any other key might decide which collectives a rank calls, and a difference would hang the job.
_FREE_ON_EACH_HOST = (*_FREE, "eval.sets", "checkpoint.keep")


def must_match(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key: what a resumed run must share with its checkpoint."""
    return _without(flattened(settings), _FREE_TO_CHANGE)


def settings_that_ranks_share(config: Config) -> dict[str, Any]:
    return _without(flattened(asdict(config)), _FREE_ON_EACH_HOST)


def _without(settings: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """`names` are keys, or whole sections."""
    return {
        key: value
        for key, value in settings.items()
        if key not in names and key.partition(".")[0] not in names
    }


def as_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(escaped(asdict(config)))


def escaped(value: Any) -> Any:
    """So that a ${ in a path is not read back as an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def section_of(flat: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key.partition(".")[2]: flat[key] for key in flat if key.startswith(f"{name}.")}
