"""What runs' folders say: their settings, curves and results, alone and side by side."""

import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml  # type: ignore[import-untyped]
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recognition.errors import InputError
from recognition.models.recommended import UNPROVEN_KEY
from recognition.runs.best import BestSoFar, Metric
from recognition.runs.folder import RunLayout, records

logger = logging.getLogger(__name__)
Curve = list[tuple[float, float]]
_PLOTTED_FIGURES = ("loss", "accuracy", "lr", "learning_rate", "target_cosine", "embedding_norm")
_MOST_POINTS = 1000
ALL_PAIRS_KEY = "all_pairs_tar_at_far_1e-3"
MARK, SEEN_KEY = "trained on these people", "trained_on_these_people"


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, Any]
    is_finished: bool
    step: int  # the last that was logged
    loss: float | None  # likewise
    best: BestSoFar


def is_accuracy(key: str) -> bool:
    return key.startswith("eval/") and key.endswith("/accuracy")


def find_runs(folders: Iterable[Path]) -> list[Path]:
    """The runs in and below these folders, each once."""
    found: dict[Path, Path] = {}
    for folder in folders:
        below: list[Path] = []
        for place, inner, _ in os.walk(folder):
            linked = [Path(place, name) for name in inner if Path(place, name).is_symlink()]
            below += filter(_is_run, [Path(place), *linked])
            if _is_run(Path(place)):
                inner[:] = [name for name in inner if _is_run(Path(place, name))]
        if not below and not folder.is_file():  # A shell's * also matches files.
            raise InputError(
                f"{folder.absolute()} holds no run. Name a folder with config.yaml and "
                "metrics.jsonl, or one above it."
            )
        for path in sorted(below):
            found.setdefault(path.resolve(), path)
    if not found:
        raise InputError("Only files were named. Name the folders of runs, or one above them.")
    return list(found.values())


def read_run(path: Path) -> Run:
    layout = RunLayout(path)
    try:
        settings: Any = OmegaConf.to_container(OmegaConf.load(layout.config))
        best = BestSoFar.read(layout.best_record) or _best_by_lines(layout, settings)
    except (ValueError, yaml.YAMLError, OmegaConfBaseException, LookupError, TypeError) as error:
        raise InputError(
            f"{layout.config} is not a run's settings ({error}). Leave that folder out, or start "
            "its run again, which writes the file anew."
        ) from error
    step, loss = 0, None
    for record in records(layout.metrics):
        step, loss = record["step"], _numbers(record).get("train/loss", loss)
    return Run(path, settings, layout.model.is_dir(), step, loss, best)


def best_of(run: RunLayout) -> BestSoFar:
    return read_run(run.path).best


def _best_by_lines(run: RunLayout, settings: Mapping[str, Any]) -> BestSoFar:
    """Up to ee93380, a run had no best.json, and its lines tell which step was chosen."""
    key, best = settings["checkpoint"]["best_metric"], BestSoFar()
    first_step = 0 if settings.get("init_from") else 1
    if settings.get("continue_from"):
        first_step = json.loads(run.parent.read_bytes())["step"]
    for record in map(_numbers, records(run.metrics, warns=False)):
        accuracies = sorted(filter(is_accuracy, record), key=lambda key: is_seen(key, record))
        if accuracies and not key:
            of_all_pairs = accuracies[0].removesuffix("accuracy") + ALL_PAIRS_KEY
            key = of_all_pairs if of_all_pairs in record else accuracies[0]
        may_win = key and record["step"] >= first_step and UNPROVEN_KEY not in record
        if may_win and best.is_beaten_by(Metric.named(key), record):
            best.take(int(record["step"]), Metric.named(key), record)
    return best


def short_names(runs: Sequence[Run]) -> list[str]:
    """Their paths, without the part that all share."""
    paths = [Path(os.path.abspath(run.path)) for run in runs]  # noqa: PTH100 (links keep names)
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Those with two values. A key that only one optimizer has, say, is no difference itself."""
    keys = dict.fromkeys(key for run in settings for key in run if key != "output_dir")
    values = {key: [run[key] for run in settings if key in run] for key in keys}
    return [key for key, found in values.items() if any(value != found[0] for value in found)]


def results(runs: Sequence[Run], every_figure: bool) -> dict[str, list[Any]]:
    """Columns by title. The figures are those of each run's best step."""
    deciding = {run.best.metric for run in runs}
    keys = dict.fromkeys(key for run in runs for key in run.best.figures)
    columns: dict[str, list[Any]] = {
        "state": ["finished" if run.is_finished else "unfinished" for run in runs],
        "step": [run.step for run in runs],
        "train/loss": [run.loss for run in runs],
    }
    if keys:
        columns["best_step"] = [run.best.step for run in runs]
    return columns | {
        key: [run.best.figures.get(key) for run in runs]
        for key in keys
        if every_figure or is_accuracy(key) or key in deciding or key.endswith(SEEN_KEY)
    }


def _is_run(folder: Path) -> bool:
    layout = RunLayout(folder)
    return os.path.isfile(layout.config) and os.path.isfile(layout.metrics)  # noqa: PTH113


def _numbers(values: Mapping[str, Any]) -> dict[str, float]:
    return {
        key: value
        for key, value in values.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }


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


def is_seen(key: str, record: Mapping[str, Any]) -> bool:
    """Whether a figure is that of a set with training people in it."""
    return f"{key.rpartition('/')[0]}/{SEEN_KEY}" in record


def _is_plotted(key: str) -> bool:
    section, *_, word = ["", key] if "/" not in key else key.split("/")
    return (
        word in _PLOTTED_FIGURES if section == "train" else (section, word) == ("eval", "accuracy")
    )


def _thinned(curve: Curve) -> Curve:
    if len(curve) <= _MOST_POINTS:
        return curve
    means = [part.mean(axis=0) for part in np.array_split(np.array(curve), _MOST_POINTS)]
    return [(float(step), float(value)) for step, value in means]
