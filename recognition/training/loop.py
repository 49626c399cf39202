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
from torch.profiler import record_function

from recognition.config import Config
from recognition.data import Batch, TrainingBatches
from recognition.data.loading.loader import Prefetcher
from recognition.distributed import failing_together, gather_json, rank
from recognition.errors import PassingError, explanation
from recognition.files import remove
from recognition.inference.embedder import Embedder
from recognition.models.folder import add_thresholds
from recognition.models.recommended import UNPROVEN_KEY
from recognition.runs.checkpoints import Checkpoints
from recognition.runs.folder import AVERAGE
from recognition.runs.logs import Log
from recognition.runs.results import averaged, merit, winner
from recognition.training.start.baseline import TRAINING_FACES, Baseline
from recognition.training.state import RunState
from recognition.training.step.teacher import readable_sample
from recognition.training.step.trainer import StepResult, StopRequest
from recognition.training.verification import Verification, collapse_of

logger = logging.getLogger(__name__)
_SECONDS_AFTER_A_SIGNAL = 1
_FACES_WITHOUT_SETS = 64
_STEPS_FOR_STATISTICS = 20  # about as many as BatchNorm's running statistics remember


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
    config: Config
    state: RunState
    progress: Progress
    batches: TrainingBatches
    verification: Verification
    checkpoints: Checkpoints
    log: Log
    baseline: Baseline
    collapse: str | None = field(default=None, init=False)  # as of the latest verification
    save_average: Callable[[Path], None] | None = field(default=None, init=False)  # likewise
    _saved_at: float = field(default_factory=time.monotonic, init=False)
    # A reported window stays until the next step, so that a save in between still holds it.
    _window_is_reported: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.trainer, self._total = self.state.trainer, self.state.trainer.schedule.total_steps
        self._saving = self.config.checkpoint.every_steps, self.config.checkpoint.keep_every_steps
        self._verifying = self.config.eval.every_steps, self.config.eval.large_every_steps

    def run(self, stop: StopRequest) -> int:
        """Train until the end or a stop. Returns the signal that stopped it, or 0."""
        trainer, train, saves = self.trainer, self.config.train, self.config.checkpoint
        first_step, last_step = trainer.steps_done, self._total
        if train.stop_after_steps is not None:
            last_step = min(last_step, train.stop_after_steps)
        self.checkpoints.keep_best(self.progress.best_step)
        self._report()
        feed = Feed(self.batches, self._batches_done(), trainer.device, train.timeout_seconds / 2)
        saves_meanwhile = saves.every_minutes or 0 < saves.every_steps < last_step
        with closing(feed):
            while trainer.steps_done < last_step:
                with self.log.profiling(trainer.steps_done + 1):
                    results = self._step(feed, stop, last_step)
                step = trainer.steps_done
                if any(result.stop_signal or result.abandoned for result in results):
                    return self._save_and_stop(feed, max(result.stop_signal for result in results))
                if step == first_step + 1 < last_step and saves_meanwhile:
                    self.checkpoints.prepare(self.state)  # By now the optimizer has its state.
                if step == last_step or self._is_due(*self._saving):
                    self._save(background=step < last_step)
                elif any(result.wants_save for result in results):
                    self._save(background=True)
                self._report()
        self.checkpoints.wait()
        return 0

    def _is_due(self, *intervals: int) -> bool:
        """Everything is also due at the last step, and an interval of 0 means only then."""
        step = self.trainer.steps_done
        return step == self._total or any(every and step % every == 0 for every in intervals)

    def _batches_done(self) -> int:
        return self.trainer.steps_done + self.checkpoints.parent.data_shift

    def _step(self, feed: Feed, stop: StopRequest, last_step: int) -> list[StepResult]:
        """Launch a step. If any result asks for action, all results up to this step's are read."""
        trainer, minutes = self.trainer, self.config.checkpoint.every_minutes or math.inf
        trainer.stopwatch.lap(None)
        # A step without a batch is how one rank makes all of them stop.
        with record_function("data"):
            batch = None if self.checkpoints.has_failed else feed.take(stop)
        trainer.launch(batch, stop, time.monotonic() > self._saved_at + 60 * minutes)
        if batch is not None:
            self.log.advance(batch.unreadable)
        is_due = self._is_due(self.config.log.every_steps, *self._saving, *self._verifying)
        results = trainer.results(wait=is_due or trainer.steps_done == last_step)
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
        trainer, config, progress = self.trainer, self.config, self.progress
        step, values = trainer.steps_done, {}
        with_large = step > 0 and self._is_due(config.eval.large_every_steps)
        verifying = step == 0 or self._is_due(*self._verifying)
        if verifying:
            values = self.verification.run(trainer.backbone, trainer.device, with_large)
            if step == 0:
                progress.first_accuracies = self.verification.accuracies()
                if config.init_from:
                    self.baseline.load_state_dict(self.witnesses())
            elif trainer.average and (self.verification.sets or with_large):
                values |= self._verify_average(with_large)
            if step > 0 and self.verification.sets and not self._is_proven():
                values[UNPROVEN_KEY] = 1
            elif step > 0 or config.init_from:
                self._keep_if_best(values)
            if rank() == 0 and step > 0:
                self.collapse = collapse_of(trainer, self.batches.dataset)
                if self.collapse and step < self._total:
                    logger.warning(self.collapse)
        if progress.window.steps and self._is_due(config.log.every_steps):
            if progress.window.unreadable:
                self.log.list_unreadable()
            values |= progress.window.summary(trainer.settings.batch_size)
            samples = self._batches_done() * trainer.settings.batch_size
            values["train/epoch"] = samples / len(self.batches.dataset)
            if trainer.guard.is_dynamic:
                values["train/loss_scale"] = trainer.guard.scale
            self._window_is_reported = True
        if values:
            pictures = partial(self.verification.pictures, config.wandb.log_faces)
            self.log.write(step, values, pictures if verifying else dict)

    def witnesses(self) -> Mapping[str, torch.Tensor]:
        """The latest verification's embeddings, or without sets those of some training faces."""
        if self.verification.sets:
            return self.verification.embeddings
        with failing_together():
            faces = readable_sample(self.batches.dataset, _FACES_WITHOUT_SETS)
        embedder = Embedder(self.trainer.backbone, self.trainer.device, self.config.eval.batch_size)
        return {TRAINING_FACES: embedder.unit_embeddings(faces)}

    def _is_proven(self) -> bool:
        metric = self.verification.best_metric or ""
        # Hardening gains on spoiled faces, which the sets may lack. It only must not lose.
        is_hardening = self.config.teacher.sees_originals and not self.config.head.weight
        if is_hardening:
            return self.baseline.is_matched(self.verification.embeddings)
        return self.baseline.is_beaten(self.verification.embeddings, metric)

    def _verify_average(self, with_large: bool) -> dict[str, float]:
        with failing_together(), closing(self.batches.starting_at(0)) as stream:
            batches = list(islice(stream, _STEPS_FOR_STATISTICS))
        network, verification = self.trainer.averaged(batches), self.verification.fresh()
        values = verification.run(network, self.trainer.device, with_large)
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
