"""A run's training curves, from its metrics.jsonl."""

import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recognition.evaluation.seen import MARK, SEEN_KEY
from recognition.run_layout import RunLayout

Curve = list[tuple[float, float]]

_TRAINING_WORDS = ("loss", "accuracy", "lr", "learning_rate", "target_cosine", "embedding_norm")
_MOST_POINTS = 1000

logger = logging.getLogger(__name__)


def training_curves(model_path: Path) -> dict[str, Curve]:
    """(step, value) points by key, for the run that a model lies in; empty if it lies in none."""
    path = model_path.expanduser().resolve()
    metrics = RunLayout.around(path if path.is_dir() else path.parent).metrics
    if not metrics.is_file():
        return {}
    curves: dict[str, Curve] = defaultdict(list)
    for record in records(metrics):
        for key, value in record.items():
            if _is_plotted(key) and isinstance(value, int | float) and math.isfinite(value):
                marked = key.replace("/accuracy", f" ({MARK})/accuracy")
                curves[marked if is_seen(key, record) else key].append((record["step"], value))
    in_order = sorted(curves, key=lambda key: (not key.startswith("train/"), key != "train/loss"))
    return {key: _thinned(curves[key]) for key in in_order}


def records(path: Path) -> Iterator[dict[str, Any]]:
    """The lines of a metrics.jsonl."""
    skipped = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if isinstance(record, dict) and isinstance(record.get("step"), int | float):
                yield record
            elif line.strip():
                skipped.append(number)
    if skipped:
        logger.warning(
            f"{path}: the curves leave out {len(skipped):,} line(s), such as line {skipped[0]}, "
            "that are not a JSON object with a step."
        )


def is_seen(key: str, record: Mapping[str, Any]) -> bool:
    """Whether a figure is that of a set with training people in it."""
    return f"{key.rpartition('/')[0]}/{SEEN_KEY}" in record


def _is_plotted(key: str) -> bool:
    section, *_, word = ["", key] if "/" not in key else key.split("/")
    return (
        word in _TRAINING_WORDS if section == "train" else (section, word) == ("eval", "accuracy")
    )


def _thinned(curve: Curve) -> Curve:
    if len(curve) <= _MOST_POINTS:
        return curve
    means = [part.mean(axis=0) for part in np.array_split(np.array(curve), _MOST_POINTS)]
    return [(float(step), float(value)) for step, value in means]
