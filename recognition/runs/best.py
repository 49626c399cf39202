"""A run's best step: the figure that decides it, and the record of it in best.json."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from recognition.errors import InputError
from recognition.files import write_text_atomically
from recognition.runs.folder import AVERAGE

FORMAT_VERSION = 1
_LOWER_IS_BETTER = re.compile(r"(?<![a-z])(eer|loss|error|errors)(?![a-z])")


@dataclass(frozen=True)
class Metric:
    key: str
    is_lower_better: bool

    @staticmethod
    def named(key: str, direction: str | None = None) -> "Metric":
        """Without a `direction`, "max" or "min", the figure's own name tells it."""
        by_name = _LOWER_IS_BETTER.search(key.rpartition("/")[2].lower()) is not None
        return Metric(key, by_name if direction is None else direction == "min")

    def winner(self, figures: Mapping[str, float]) -> str:
        """Its own key, or that of the weights' average if that figure is better."""
        return max((self.key, averaged(self.key)), key=lambda key: self._signed(key, figures))

    def merit(self, figures: Mapping[str, float]) -> float:
        """The winner's figure, signed so that higher is better."""
        return self._signed(self.winner(figures), figures)

    def _signed(self, key: str, figures: Mapping[str, float]) -> float:
        if not math.isfinite(figures.get(key, math.nan)):
            return -math.inf
        return -figures[key] if self.is_lower_better else figures[key]


def averaged(key: str) -> str:
    """The key of the same figure for the average of the weights."""
    place, _, figure = key.rpartition("/")
    return f"{place}/{AVERAGE}/{figure}"


@dataclass
class BestSoFar:
    metric: str | None = None
    is_lower_better: bool | None = None
    merit: float | None = None
    step: int | None = None
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def value(self) -> float | None:
        if self.merit is None:
            return None
        return -self.merit if self.is_lower_better else self.merit

    def is_beaten_by(self, metric: Metric, values: Mapping[str, float]) -> bool:
        is_comparable = self.metric == metric.key and self.is_lower_better == metric.is_lower_better
        so_far = self.merit if is_comparable and self.merit is not None else -math.inf
        return metric.merit(values) > so_far

    def take(self, step: int, metric: Metric, values: Mapping[str, float]) -> None:
        self.metric, self.is_lower_better = metric.key, metric.is_lower_better
        self.step, self.merit = step, metric.merit(values)
        self.figures = {
            key: value
            for key, value in values.items()
            if (key.startswith("eval/") or key == metric.key) and math.isfinite(value)
        }

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state)

    def write(self, path: Path, model: str) -> None:
        """`model` is its folder within the run, for storage that has no links."""
        text = json.dumps(
            {"format_version": FORMAT_VERSION, "model": model, **asdict(self)}, indent=1
        )
        with suppress(OSError):
            if path.read_text("ascii") == f"{text}\n":
                return
        write_text_atomically(path, f"{text}\n")

    @staticmethod
    def read(path: Path) -> "BestSoFar | None":
        """None if the run has no such record."""
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("format_version") > FORMAT_VERSION:
                raise InputError(f"{path} is from a later release. Upgrade the package.")
            del stored["model"]
            return BestSoFar(**stored)
        except (OSError, json.JSONDecodeError, LookupError, TypeError, AttributeError):
            return None
