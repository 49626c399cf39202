"""Models and runs at URLs. Only their small files are fetched until a large one is needed."""

import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from recognition.errors import InputError
from recognition.storage import is_url, outline

_OF_A_RUN = ("config.yaml", "metrics.jsonl", "best.json", "parent.json")
_OF_A_MODEL = ("model.json", "thresholds.json", "manifest.json", "kept.txt")
_CHECKPOINT = re.compile(r"(.*/)?checkpoints/step-[0-9]+(?=/)")
_WITHIN_A_RUN = re.compile(
    r"(\w+://.+?)/(best|model|inherited|average|checkpoints/step-[0-9]+(/average)?)"
)


def outline_of(keys: Iterable[str]) -> list[str]:
    """The files that tell what runs and models there are. A checkpoint needs its manifest."""
    small = {key for key in keys if PurePosixPath(key).name in (*_OF_A_RUN, *_OF_A_MODEL)}
    return [
        key
        for key in sorted(small)
        if (checkpoint := _CHECKPOINT.match(key)) is None
        or f"{checkpoint[0]}/manifest.json" in small
    ]


def run_outline(url: str) -> Path | None:
    """Of the runs at and below a URL."""
    return outline(url, outline_of)


def model_path(model: str | os.PathLike[str]) -> Path:
    """The path itself, or for a URL the same place in an outline."""
    if not is_url(model):
        return Path(model).expanduser()
    url = str(model).rstrip("/")
    folder, _, name = url.rpartition("/")
    if name in ("model.json", "model.safetensors") and outline(f"{folder}/model.json", outline_of):
        url = folder
    within = _WITHIN_A_RUN.fullmatch(url)
    is_in_run = within and outline(f"{within[1]}/config.yaml", list)
    if within and is_in_run and (run := run_outline(within[1])):
        return run / within[2]
    if (path := run_outline(url)) is None:
        raise InputError(f"{model} does not exist. Check the URL.")
    return path
