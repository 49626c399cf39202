"""metrics.jsonl, the run's record of every logged value."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from recognition.files import atomic_path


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
