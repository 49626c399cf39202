"""Averages over the steps between two log lines, and the file that records them."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from recognition.files import atomic_path
from recognition.training.step.trainer import StepResult


@dataclass
class Window:
    """The steps since the last line. Checkpoints hold it, so a resume logs the same means."""

    steps: int = 0
    skipped: int = 0
    unreadable: int = 0
    lr: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    def add(self, result: StepResult) -> None:
        self.steps += 1
        self.skipped += not result.values
        self.unreadable += result.unreadable
        self.lr = result.lr
        for totals, values in ((self.sums, result.values), (self.seconds, result.seconds)):
            for name, value in values.items():
                totals[name] = totals.get(name, 0.0) + value

    def summary(self, batch_size: int) -> dict[str, float]:
        values = {name: total / (self.steps - self.skipped) for name, total in self.sums.items()}
        values |= {"lr": self.lr, "skipped_steps": self.skipped}
        values |= {"unreadable_images": self.unreadable}
        if seconds := sum(self.seconds.values()):
            values["samples_per_second"] = self.steps * batch_size / seconds
            values |= {f"time_share_{part}": own / seconds for part, own in self.seconds.items()}
        return {f"train/{name}": value for name, value in values.items()}


class MetricsFile:
    """One JSON object a line, and one line a step."""

    def __init__(self, path: Path, first_step: int) -> None:
        """Drops the lines from `first_step` on, as they are about to be written again."""
        self._path = path
        with atomic_path(path) as partial, partial.open("wb") as kept:
            for line in path.read_bytes().splitlines() if path.exists() else []:
                with suppress(ValueError, KeyError, TypeError):  # A kill can leave half a line.
                    if json.loads(line)["step"] < first_step:
                        kept.write(line + b"\n")

    def write(self, step: int, values: Mapping[str, float]) -> None:
        record = {key: value if math.isfinite(value) else None for key, value in values.items()}
        try:
            with self._path.open("a", encoding="ascii") as file:
                file.write(json.dumps({"step": step, **record}) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(
                f"{self._path} could not be written ({error.strerror}). If the disk is full, free "
                "some space and run the same command again."
            ) from error
