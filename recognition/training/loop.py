"""The training loop: steps, with checkpoints, verification and log lines between them."""

import logging
import signal
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

from recognition.data import TrainingBatches
from recognition.data.loading.prefetch import Prefetcher
from recognition.training.checkpoint.state import RunState
from recognition.training.checkpoint.store import Checkpoints
from recognition.training.logs.log import Log
from recognition.training.logs.window import Window
from recognition.training.step.trainer import Trainer
from recognition.training.stopping import StopRequest
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Intervals:
    """In steps. Everything is also due at the last step, and 0 means only then."""

    total: int
    log: int
    verification: int
    checkpoint: int
    stop_after: int | None = None

    def is_due(self, interval: int, step: int) -> bool:
        return step == self.total or (interval > 0 and step % interval == 0)

    def any_is_due(self, step: int) -> bool:
        return any(self.is_due(own, step) for own in (self.log, self.verification, self.checkpoint))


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

    def run(self, stop: StopRequest) -> int:
        """Train until the end or a stop. Returns the signal that stopped it, or 0."""
        trainer, intervals = self.trainer, self.intervals
        last_step = intervals.total
        if intervals.stop_after is not None:
            last_step = min(last_step, intervals.stop_after)
        self._report()
        with closing(Prefetcher(self.batches, trainer.steps_done, trainer.device)) as batches:
            while trainer.steps_done < last_step:
                trainer.stopwatch.lap(None)
                batch = batches.take()
                trainer.launch(batch, stop)
                self.log.advance(batch.unreadable if batch else [])
                step = trainer.steps_done
                results = trainer.results(wait=step == last_step or intervals.any_is_due(step))
                stop_signal = max((result.stop_signal for result in results), default=0)
                for result in results + (trainer.results(wait=True) if stop_signal else []):
                    self.progress.window.add(result)

                stopping = stop_signal or step == last_step
                if stopping or intervals.is_due(intervals.checkpoint, step):
                    self._save()
                if stop_signal:
                    name = signal.Signals(stop_signal).name
                    logger.info(f"{name}: saved step {step:,}. The same command resumes the run.")
                    return stop_signal
                self._report()
        return 0

    def _save(self) -> None:
        if self.progress.window.unreadable:
            self.log.list_unreadable()
        self.checkpoints.save(self.state)
        self.checkpoints.prune(self.progress.best_step)

    def _report(self) -> None:
        """Verify and write a line, where this step is due for them."""
        trainer, intervals, progress = self.trainer, self.intervals, self.progress
        step, values = trainer.steps_done, {}
        verifying = step == 0 or intervals.is_due(intervals.verification, step)
        if verifying:
            values = self.verification.run(trainer.backbone, trainer.device)
            if step == 0:
                progress.first_accuracies = self.verification.accuracies()
            if step > 0 or self.starts_trained:
                self._keep_if_best(self.verification.merit(values))
        if step > 0 and intervals.is_due(intervals.log, step):
            if progress.window.unreadable:
                self.log.list_unreadable()
            values |= progress.window.summary(trainer.settings.batch_size)
            values["train/epoch"] = step * trainer.settings.batch_size / len(self.batches.dataset)
            if trainer.guard.is_dynamic:
                values["train/loss_scale"] = trainer.guard.scale
            progress.window = Window()
        if values and verifying:
            self.log.write(step, values, lambda: self.verification.pictures(self.log_faces))
        elif values:
            self.log.write(step, values)

    def _keep_if_best(self, merit: float | None) -> None:
        progress, metric = self.progress, self.verification.best_metric
        best = progress.best_merit if progress.best_metric == metric else None
        if merit is not None and (best is None or merit > best):
            self.checkpoints.save(self.state)
            progress.best_metric, progress.best_merit = metric, merit
            progress.best_step = self.trainer.steps_done
            self.checkpoints.prune(progress.best_step)
