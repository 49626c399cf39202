"""A run's records, to the console, metrics.jsonl, W&B and TensorBoard. Only rank 0 writes them."""

import fnmatch
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any

from PIL import Image

from recognition.data import read_exclusions, write_exclusions
from recognition.distributed import gather_json, rank
from recognition.files import atomic_path
from recognition.runs.best import BestSoFar
from recognition.runs.console import Console
from recognition.runs.folder import RunFolder, records
from recognition.runs.results import best_of
from recognition.runs.wandb import Rocs, Tracker

logger = logging.getLogger(__name__)
Pictures = Mapping[str, Image.Image]
_MOST_REPLAYED_LINES = 5000


class Log:
    def __init__(
        self,
        folder: RunFolder,
        first_step: int,
        total_steps: int,
        tracker: Callable[[], Tracker],
        tensorboard: bool = False,
    ) -> None:
        self.folder, self._writes = folder, rank() == 0
        self.stop_signal = 0  # the one that ends this attempt
        self._seconds_to_finish = 60
        self._unreadable: set[str] = set()
        self._attached: tuple[Callable[[], Pictures], Callable[[], Rocs]] = dict, dict
        self._written: tuple[int, Mapping[str, float]] = -1, {}
        if self._writes:
            self._file = LinesFile(folder.metrics, first_step)
            folder.metrics.touch()
            self._board = Board(folder) if tensorboard else None
            self._tracker = tracker()
            self._console = Console(first_step, total_steps)

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if self._writes:
            self._console.close()
            if self._board:
                self._board.writer.close()
            failed = error is not None
            self._tracker.close(
                failed=failed,
                patience_seconds=5 if failed else self._seconds_to_finish,
                stop_signal=self.stop_signal,
            )

    def advance(self, unreadable: Iterable[str]) -> None:
        self._unreadable.update(unreadable)
        if self._writes:
            self._console.advance()

    def attach(self, pictures: Callable[[], Pictures], rocs: Callable[[], Rocs]) -> None:
        """For W&B, with the next line. They are made only if it is on."""
        self._attached = pictures, rocs

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """A step that has a line already gets another, with the values that are new."""
        last_step, last_values = self._written
        self._written = step, values
        if step == last_step:
            values = {key: value for key, value in values.items() if key not in last_values}
        if not (self._writes and values):
            return
        self.folder.check_held()
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        self._file.append({"step": step, **finite})
        self._console.show(step, values)
        if self._board:
            self._board.write(step, values)
        (pictures, rocs), self._attached = self._attached, (dict, dict)
        if step == last_step and last_values:  # W&B takes each step only once.
            self._tracker.summarize(values)
        elif self._tracker.is_active:
            self._tracker.log(step, values, pictures(), rocs())

    def summarize_best(self, best: BestSoFar) -> None:
        if self._writes:
            self._tracker.summarize(_summary_of(best))

    def send_model(self) -> None:
        if self._writes:
            self._tracker.log_model(self.folder.model)
            self._seconds_to_finish = 600

    def list_unreadable(self) -> None:
        """A collective: add all ranks' unreadable images to the run's exclusion list."""
        names = {name for of_rank in gather_json(sorted(self._unreadable)) for name in of_rank}
        self._unreadable.clear()
        if self._writes:
            path = self.folder.unreadable
            known = read_exclusions(path)[0] if path.exists() else set()
            if names - known:
                write_exclusions(path, sorted(known | names), [])
                logger.warning(
                    f"{len(known | names):,} unreadable image(s) so far were replaced by others. "
                    f"{path} lists them."
                )


def replay(run: RunFolder, tracker: Tracker) -> None:
    """Send a finished run's lines again."""
    for record in records(run.metrics):
        step = record.pop("step")
        values = {key: value for key, value in record.items() if value is not None}
        tracker.log(step, values, {}, {})
    tracker.summarize(_summary_of(best_of(run)))
    tracker.close(failed=False, patience_seconds=60)


def _summary_of(best: BestSoFar) -> dict[str, float]:
    figures = {} if best.step is None else {"step": best.step, **best.figures}
    return {f"best/{key}": value for key, value in figures.items()}


class Board:
    """Each start writes TensorBoard's file anew from metrics.jsonl, so no step stands twice."""

    def __init__(self, run: RunFolder) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder, suffix = run.path / "tensorboard", ".recognition"
        folder.mkdir(exist_ok=True)
        for earlier in fnmatch.filter(run.names_in(folder), f"events.*{suffix}"):
            run.delete(folder / earlier)
        self._event, self._summary = Event, Summary
        file = folder / f"events.out.tfevents.{time.time_ns() // 1000}{suffix}"
        self.writer = RecordWriter(file.open("wb"))
        self._add(file_version="brain.Event:2")
        # This makes a TensorBoard that has read the earlier file forget it.
        self._add(step=0, session_log=SessionLog(status=SessionLog.START))
        lines = list(records(run.metrics))
        # TensorBoard shows 1,000 points of a curve, and checksums each record slowly.
        stride = 1 + len(lines) // _MOST_REPLAYED_LINES
        for number, record in enumerate(lines):
            if number % stride == 0 or not all(
                key.startswith(("train/", "step")) for key in record
            ):
                self.write(record.pop("step"), record)

    def write(self, step: int, values: Mapping[str, float | None]) -> None:
        scalars = [
            self._summary.Value(tag=key, simple_value=value)
            for key, value in values.items()
            if value is not None and math.isfinite(value)
        ]
        self._add(step=step, summary=self._summary(value=scalars))

    def _add(self, **fields: Any) -> None:
        self.writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self.writer.flush()


class LinesFile:
    """One JSON object a line, each with a `step`."""

    def __init__(self, path: Path, first_step: int) -> None:
        """Drops the lines from `first_step` on, as they are about to be written again."""
        self._path = path
        if not path.exists():
            return
        with atomic_path(path) as partial, partial.open("wb") as kept:
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):  # A kill can leave half a line.
                    if json.loads(line)["step"] < first_step:
                        kept.write(line + b"\n")

    def append(self, record: Mapping[str, Any]) -> None:
        try:
            with self._path.open("a", encoding="ascii") as file:
                file.write(json.dumps(record) + "\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise OSError(
                f"{self._path} could not be written ({error.strerror}). If the disk is full, free "
                "some space and run the same command again."
            ) from error
