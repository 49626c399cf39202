"""Which model a run's name means: its last, unless verification has spoken against that.

`best` is not always the one. Late in a long run, which step scores best is luck, and the last step
has had the most training.
"""

import json
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from recognition.models.folder import best_model_in, checkpoints_in, latest_model_folder
from recognition.models.remote import model_path

METRICS_FILE = "metrics.jsonl"  # in a run's folder
# On a line of the log: this step is not proven to beat the model that the run began with.
UNPROVEN_KEY = "unproven"
_FOLDS = 10
_CLEAR_LOSS = 2.0  # standard errors

_Line = dict[str, Any]


def find_model_folder(path: str | os.PathLike[str]) -> Path | None:
    """The folder with the model that `path` stands for, or None if it is not one of ours."""
    local = model_path(path)
    return better_than_last(local) or latest_model_folder(local)


def better_than_last(run: Path) -> Path | None:
    """The run's best model, if its last step is unproven or clearly worse."""
    if not (lines := _verified_lines(run)):
        return None
    best, last = _best_model(run, lines), lines[max(lines)]
    if best is None or UNPROVEN_KEY in last:
        return best
    if (step := _step_of(best)) == last["step"] == 0:  # No later step has been judged yet.
        return best
    return best if step in lines and _is_clearly_worse(last, lines[step]) else None


def _verified_lines(run: Path) -> dict[int, _Line]:
    lines = {}
    with suppress(OSError), (run / METRICS_FILE).open("rb") as file:
        for text in file:
            with suppress(ValueError, LookupError, TypeError):  # A kill can leave half a line.
                if b'"eval/' in text:
                    line = json.loads(text)
                    lines[int(line["step"])] = line
    return lines


def _best_model(run: Path, lines: dict[int, _Line]) -> Path | None:
    if best := best_model_in(run):
        return best
    # A copy of an earlier release's run may lack the link, but has the checkpoint all the same.
    saved = checkpoints_in(run)
    steps = [step for step in saved if step in lines and UNPROVEN_KEY not in lines[step]]
    if not steps:
        return None
    return saved[max(steps, key=lambda step: sum(_accuracies(lines[step]).values()))]


def _step_of(model: Path) -> int | None:
    """An average lies within its checkpoint."""
    for folder in (model.resolve(), model.resolve().parent):
        with suppress(OSError, ValueError, LookupError):
            return json.loads((folder / "manifest.json").read_bytes())["step"]
    return None


def _accuracies(line: _Line) -> dict[str, float]:
    """Of the weights themselves, and not of their average."""
    keys = (key for key in line if key.startswith("eval/") and key.endswith("/accuracy"))
    return {key: line[key] for key in keys if "/average/" not in key and line[key] is not None}


def _is_clearly_worse(last: _Line, best: _Line) -> bool:
    """Over all sets together, by the spread of their folds."""
    keys = _accuracies(last).keys() & _accuracies(best).keys()
    loss = sum(best[key] - last[key] for key in keys)
    variance = sum(line.get(f"{key}_std", 0) ** 2 for key in keys for line in (last, best))
    return loss > _CLEAR_LOSS * math.sqrt(variance / _FOLDS)
