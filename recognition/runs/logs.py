"""A run's records, to the console, metrics.jsonl, W&B and TensorBoard. Only rank 0 writes them."""

import json
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import TracebackType

import torch
from PIL import Image
from tqdm import tqdm

from recognition.data import read_exclusions, write_exclusions
from recognition.distributed import failing_together, gather_json, rank
from recognition.files import atomic_path
from recognition.runs.folder import RunFolder, records
from recognition.runs.results import ALL_PAIRS_KEY, MARK, SEEN_KEY, Best
from recognition.runs.wandb import Rocs, Tracker
from recognition.terminal import printable_lines

logger = logging.getLogger(__name__)
_FORMATS = {
    "train/loss": "loss {:.3f}",
    "train/loss_teacher": "distance to teacher {:.3f}",
    "train/accuracy": "accuracy {:.1%}",
    "train/lr": "lr {:.2g}",
    "train/samples_per_second": "{:,.0f} samples/s",
}


class Log:
    def __init__(
        self,
        run: RunFolder,
        first_step: int,
        total_steps: int,
        tracker: Callable[[], Tracker],
        best: Best,
        rocs: Callable[[], Rocs],
        tensorboard: bool = False,
        profile_steps: Collection[int] = (),
    ) -> None:
        """`best` is yet to see the run's lines. `rocs` gives those of the latest verification."""
        self._run, self._writes = run, rank() == 0
        self._best, self._rocs, self._profile_steps = best, rocs, profile_steps
        self.stop_signal = 0  # the one that ends this attempt
        self._seconds_to_finish = 60
        self._unreadable: set[str] = set()
        if self._writes:
            self._file = MetricsFile(run.metrics, first_step)
            self._board = Board(run) if tensorboard else None
            self._tracker = tracker()
            for record in records(run.metrics) if self._tracker.is_active else ():
                best.see(record["step"], record)
            self._tracker.summarize(_summary_of(best))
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

    def write(
        self,
        step: int,
        values: Mapping[str, float],
        pictures: Callable[[], Mapping[str, Image.Image]] = dict,
    ) -> None:
        if self._writes:
            self._file.write(step, values)
            self._console.show(step, values)
            if self._board:
                self._board.write(step, values)
            if self._tracker.is_active:
                has_verified = any(key.startswith("eval/") for key in values)
                self._tracker.log(step, values, pictures(), self._rocs() if has_verified else {})
                self._best.see(step, values)
                if self._best.step == step:
                    self._tracker.summarize(_summary_of(self._best))

    @contextmanager
    def profiling(self, step: int) -> Iterator[None]:
        """Each rank writes a trace of the block, if this step is a chosen one."""
        with torch.profiler.profile() if step in self._profile_steps else nullcontext() as profile:
            yield
        if profile is not None:
            with failing_together():
                (folder := self._run.path / "profile").mkdir(exist_ok=True)
                profile.export_chrome_trace(str(folder / f"step-{step}-rank-{rank()}.json"))

    def send_model(self) -> None:
        if self._writes:
            self._tracker.log_model(self._run.model)
            self._seconds_to_finish = 600

    def list_unreadable(self) -> None:
        """A collective: add all ranks' unreadable images to the run's exclusion list."""
        names = {name for of_rank in gather_json(sorted(self._unreadable)) for name in of_rank}
        self._unreadable.clear()
        if self._writes:
            path = self._run.unreadable
            known = read_exclusions(path)[0] if path.exists() else set()
            if names - known:
                write_exclusions(path, sorted(known | names), [])
                logger.warning(
                    f"{len(known | names):,} unreadable image(s) so far were replaced by others. "
                    f"{path} lists them."
                )


def replay(run: RunFolder, tracker: Tracker, best: Best) -> None:
    """Send a finished run's lines again."""
    for record in records(run.metrics):
        step = record.pop("step")
        best.see(step, record)
        tracker.log(
            step, {key: value for key, value in record.items() if value is not None}, {}, {}
        )
    tracker.summarize(_summary_of(best))
    tracker.close(failed=False, patience_seconds=60)


def _summary_of(best: Best) -> dict[str, float]:
    figures = {} if best.step is None else {"step": best.step, **best.figures}
    return {f"best/{key}": value for key, value in figures.items()}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        try:
            tqdm.write(
                f"{'warning: ' if is_warning else ''}{printable_lines(record.getMessage())}", stream
            )
            stream.flush()
        except (OSError, UnicodeError):
            pass  # A closed terminal must not end a run.


@contextmanager
def printing_messages(is_first_rank: bool) -> Iterator[None]:
    """Show the package's messages once: every rank logs the same ones."""
    package = logging.getLogger("recognition")
    handler = _Handler() if is_first_rank else logging.NullHandler()
    previous = package.level, package.propagate
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    package.propagate = False
    try:
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(previous[0])
        package.propagate = previous[1]


class Console:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first_step, self._total_steps = first_step, total_steps
        self._started = time.monotonic()
        self._bar = tqdm(
            total=total_steps, initial=first_step, unit="step", disable=None, dynamic_ncols=True
        )

    def advance(self) -> None:
        self._bar.update()

    def show(self, step: int, values: Mapping[str, float]) -> None:
        position = f"step {step:,}/{self._total_steps:,}"
        parts = [text.format(values[key]) for key, text in _FORMATS.items() if key in values]
        if parts and not self._bar.disable:
            self._bar.set_postfix_str(", ".join(parts))
        elif parts and step > self._first_step:
            pace = (time.monotonic() - self._started) / (step - self._first_step)
            left = tqdm.format_interval(pace * (self._total_steps - step))
            logger.info(f"{position}: {', '.join(parts)}, ETA {left}")
        for key, accuracy in values.items():
            if key.endswith(("/tar_at_nearest_far_1e-4", "/rank_1", ALL_PAIRS_KEY)):
                logger.info(f"{position}: {key.removeprefix('eval/')} {accuracy:.2%}")
            if key.startswith("eval/") and key.endswith("/accuracy"):
                name = key.removeprefix("eval/").removesuffix("/accuracy")
                deviation, auc = values[f"{key}_std"], values[f"eval/{name}/auc"]
                mark = f" ({MARK})" if f"eval/{name}/{SEEN_KEY}" in values else ""
                logger.info(
                    f"{position}: {name} verification accuracy {accuracy:.2%} ± {deviation:.2%}, "
                    f"AUC {auc:.4f}{mark}"
                )

    def close(self) -> None:
        self._bar.close()


class Board:
    """Each start writes TensorBoard's file anew from metrics.jsonl, so no step stands twice."""

    def __init__(self, run: RunFolder) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder, suffix = run.path / "tensorboard", ".recognition"
        for earlier in folder.glob(f"events.*{suffix}"):
            earlier.unlink()
        # The purge is for a TensorBoard that has read the earlier file.
        self.writer = SummaryWriter(str(folder), purge_step=0, flush_secs=5, filename_suffix=suffix)
        for record in records(run.metrics):
            self.write(record.pop("step"), record)

    def write(self, step: int, values: Mapping[str, float | None]) -> None:
        for key, value in values.items():
            if value is not None and math.isfinite(value):
                self.writer.add_scalar(key, value, step)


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
