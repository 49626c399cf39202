"""The training loop: steps, with checkpoints, verification and log lines between them."""

import logging
import math
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from recognition.data import Batch, TrainingBatches
from recognition.data.loading.loader import Prefetcher
from recognition.distributed import failing_together, gather_json, rank
from recognition.errors import PassingError, explanation
from recognition.files import remove
from recognition.models.folder import add_thresholds
from recognition.runs.checkpoints import Checkpoints
from recognition.runs.folder import AVERAGE
from recognition.runs.logs import Log
from recognition.runs.results import averaged, merit, winner
from recognition.training.state import RunState
from recognition.training.step.trainer import StepResult, StopRequest, Trainer
from recognition.training.verification import Verification, collapse_of

logger = logging.getLogger(__name__)
_SECONDS_AFTER_A_SIGNAL = 1
_STEPS_FOR_STATISTICS = 20  # about as many as BatchNorm's running statistics remember


@dataclass(frozen=True)
class Intervals:
    """In steps. Everything is also due at the last step, and 0 means only then."""

    total: int
    log: int
    verification: int
    checkpoint: int
    stop_after: int | None = None
    checkpoint_seconds: float | None = None  # since the last save
    batch_seconds: float = 900  # the longest wait for a batch

    def is_due(self, interval: int, step: int) -> bool:
        return step == self.total or (interval > 0 and step % interval == 0)

    def any_is_due(self, step: int) -> bool:
        return any(
            self.is_due(interval, step)
            for interval in (self.log, self.verification, self.checkpoint)
        )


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
            values |= {
                f"time_share_{part}": spent / seconds for part, spent in self.seconds.items()
            }
        return {f"train/{name}": value for name, value in values.items()}


class Feed:
    def __init__(
        self, batches: TrainingBatches, step: int, device: torch.device, patience_seconds: float
    ) -> None:
        self._source, self._patience_seconds = batches.dataset.source, patience_seconds
        self._prefetcher = Prefetcher(batches, step, device)
        self._has_ended = False
        self._failure: str | None = None

    def take(self, stop: StopRequest) -> Batch | None:
        """None once the loader has failed or stalled, or is too slow for a run that must stop."""
        start, batch = time.monotonic(), None

        def keep_waiting() -> bool:
            limit = _SECONDS_AFTER_A_SIGNAL if stop.number else self._patience_seconds
            return time.monotonic() - start < limit

        try:
            batch = None if self._has_ended else self._prefetcher.take(keep_waiting)
        except Exception as error:
            self._failure = explanation(error) or f"Loading a batch failed: {error!r}"
        if batch is None and not (self._failure or stop.number):
            self._failure = (
                f"No batch came from {self._source} in {self._patience_seconds:g} s, which is half "
                "of train.timeout_seconds. Check that its storage answers."
            )
        self._has_ended = batch is None
        return batch

    def failure(self) -> str | None:
        """That of the first rank that has one. All ranks call it."""
        return next(filter(None, gather_json(self._failure)), None)

    def close(self) -> None:
        self._prefetcher.close()


@dataclass
class Progress:
    """The loop's own state. It is saved before a step is reported, so a resume reports it again."""

    window: Window = field(default_factory=Window)
    best_metric: str | None = None
    best_merit: float | None = None
    best_step: int | None = None
    first_accuracies: dict[str, float] = field(default_factory=dict)  # by set, at step 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self).update(state, window=Window(**state["window"]))


@dataclass
class Loop:
    trainer: Trainer
    batches: TrainingBatches
    verification: Verification
    checkpoints: Checkpoints
    state: RunState
    log: Log
    intervals: Intervals
    progress: Progress
    log_faces: bool = False
    starts_trained: bool = False  # if so, step 0 competes for best
    collapse: str | None = field(default=None, init=False)  # as of the latest verification
    save_average: Callable[[Path], None] | None = field(default=None, init=False)  # likewise
    _saved_at: float = field(default_factory=time.monotonic, init=False)
    # A reported window stays until the next step, so that a save in between still holds it.
    _window_is_reported: bool = field(default=False, init=False)

    def run(self, stop: StopRequest) -> int:
        """Train until the end or a stop. Returns the signal that stopped it, or 0."""
        trainer, intervals = self.trainer, self.intervals
        last_step = intervals.total
        if intervals.stop_after is not None:
            last_step = min(last_step, intervals.stop_after)
        self.checkpoints.keep_best(self.progress.best_step)
        self._report()
        feed = Feed(self.batches, trainer.steps_done, trainer.device, intervals.batch_seconds)
        first_step = trainer.steps_done
        saves_meanwhile = intervals.checkpoint_seconds or 0 < intervals.checkpoint < last_step
        with closing(feed):
            while trainer.steps_done < last_step:
                results = self._step(feed, stop, last_step)
                step = trainer.steps_done
                if any(result.stop_signal or result.abandoned for result in results):
                    return self._save_and_stop(feed, max(result.stop_signal for result in results))
                if step == first_step + 1 < last_step and saves_meanwhile:
                    self.checkpoints.prepare(self.state)  # By now the optimizer has its state.
                if step == last_step or intervals.is_due(intervals.checkpoint, step):
                    self._save(background=step < last_step)
                elif any(result.wants_save for result in results):
                    self._save(background=True)
                self._report()
        self.checkpoints.wait()
        return 0

    def _step(self, feed: Feed, stop: StopRequest, last_step: int) -> list[StepResult]:
        """Launch a step. If any result asks for action, all results up to this step's are read."""
        trainer, seconds = self.trainer, self.intervals.checkpoint_seconds
        trainer.stopwatch.lap(None)
        # A step without a batch is how one rank makes all of them stop.
        batch = None if self.checkpoints.has_failed else feed.take(stop)
        trainer.launch(
            batch, stop, seconds is not None and time.monotonic() > self._saved_at + seconds
        )
        if batch is not None:
            self.log.advance(batch.unreadable)
        step = trainer.steps_done
        results = trainer.results(wait=step == last_step or self.intervals.any_is_due(step))
        if any(result.stop_signal or result.abandoned or result.wants_save for result in results):
            results += trainer.results(wait=True)
        for result in (result for result in results if not result.abandoned):
            if self._window_is_reported:
                self.progress.window, self._window_is_reported = Window(), False
            self.progress.window.add(result)
        return results

    def _save_and_stop(self, feed: Feed, stop_signal: int) -> int:
        step, failure = self.trainer.steps_done, feed.failure()
        if step or not failure:
            self._save(background=False)
        if failure:
            saved = f"\nStep {step:,} is saved, and the same command resumes the run."
            raise PassingError(failure + (saved if step else ""))
        name = signal.Signals(stop_signal).name
        logger.info(f"{name}: saved step {step:,}. The same command resumes the run.")
        return stop_signal

    def _save(self, background: bool) -> None:
        self.checkpoints.save(self.state, background=background)
        self._saved_at = time.monotonic()
        if self.progress.window.unreadable:
            self.log.list_unreadable()

    def _report(self) -> None:
        """Verify and write a line, where this step is due for them."""
        trainer, intervals, progress = self.trainer, self.intervals, self.progress
        step, values = trainer.steps_done, {}
        verifying = step == 0 or intervals.is_due(intervals.verification, step)
        if verifying:
            values = self.verification.run(trainer.backbone, trainer.device)
            if step == 0:
                progress.first_accuracies = self.verification.accuracies()
            elif trainer.average and (self.verification.sets or step == intervals.total):
                values |= self._verify_average()
            if step > 0 or self.starts_trained:
                self._keep_if_best(values)
            if rank() == 0 and step > 0:
                self.collapse = collapse_of(trainer, self.batches.dataset)
                if self.collapse and step < intervals.total:
                    logger.warning(self.collapse)
        if step > 0 and intervals.is_due(intervals.log, step):
            if progress.window.unreadable:
                self.log.list_unreadable()
            values |= progress.window.summary(trainer.settings.batch_size)
            values["train/epoch"] = step * trainer.settings.batch_size / len(self.batches.dataset)
            if trainer.guard.is_dynamic:
                values["train/loss_scale"] = trainer.guard.scale
            self._window_is_reported = True
        if values:
            pictures = partial(self.verification.pictures, self.log_faces)
            self.log.write(step, values, pictures if verifying else dict)

    def _verify_average(self) -> dict[str, float]:
        with failing_together(), closing(self.batches.starting_at(0)) as stream:
            batches = list(islice(stream, _STEPS_FOR_STATISTICS))
        network, verification = self.trainer.averaged(batches), self.verification.fresh()
        values = verification.run(network, self.trainer.device)
        self.save_average = lambda folder: self.state.save_model(
            network, verification.thresholds(), folder
        )
        return {averaged(key): value for key, value in values.items()}

    def _keep_if_best(self, values: Mapping[str, float]) -> None:
        progress, metric = self.progress, self.verification.best_metric
        best = progress.best_merit if progress.best_metric == metric else None
        if (reached := merit(metric, values)) <= (-math.inf if best is None else best):
            return
        self.checkpoints.save(self.state, background=True)
        progress.best_metric, progress.best_merit = metric, reached
        progress.best_step = self.trainer.steps_done
        thresholds = self.verification.thresholds() if rank() == 0 else ()
        save_average = self.save_average if winner(metric, values) != metric else None

        def complete(checkpoint: Path) -> None:
            if thresholds:
                add_thresholds(checkpoint, thresholds)
            (save_average or remove)(checkpoint / AVERAGE)

        self.checkpoints.keep_best(progress.best_step, complete)
