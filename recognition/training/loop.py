"""The training loop: it steps, tells its callbacks, saves and stops."""

import logging
import math
import signal
import time
from collections.abc import Sequence
from contextlib import closing

from torch.profiler import record_function

from recognition.config import Config
from recognition.data import TrainingBatches
from recognition.errors import PassingError
from recognition.runs.checkpoints import Checkpoints
from recognition.runs.logs import Log
from recognition.training.callback import Callback, Line, Run
from recognition.training.feed import Feed
from recognition.training.state import RunState
from recognition.training.step.results import StepResult
from recognition.training.step.trainer import StopRequest

logger = logging.getLogger(__name__)


class Loop:
    """`waits_at` has the intervals of steps at which the callbacks need all results so far."""

    def __init__(
        self,
        config: Config,
        callbacks: Sequence[Callback],
        waits_at: Sequence[int],
        *,
        state: RunState,
        batches: TrainingBatches,
        checkpoints: Checkpoints,
        logs: Log,
        line: Line,
    ) -> None:
        self._config, self._callbacks = config, callbacks
        self._saves_at = config.checkpoint.every_steps, config.checkpoint.keep_every_steps
        self._waits_at = (*waits_at, *self._saves_at)
        self._trainer, self._checkpoints = state.trainer, checkpoints
        self._saved_at = time.monotonic()
        self.run = Run(
            state=state,
            batches=batches,
            checkpoints=checkpoints,
            logs=logs,
            line=line,
            tell=self._tell,
        )
        self._last_step = self.run.total_steps
        if config.train.stop_after_steps is not None:
            self._last_step = min(self._last_step, config.train.stop_after_steps)

    def train(self, stop: StopRequest) -> int:
        """Until the end or a stop. Returns the signal that stopped it, or 0."""
        run, first_step = self.run, self.run.step
        self._tell("on_start")
        run.logs.write(run.step, run.metrics)
        position = run.step + self._checkpoints.parent.data_shift
        patience = self._config.train.timeout_seconds / 2
        with closing(Feed(run.batches, position, run.device, patience)) as feed:
            while run.step < self._last_step and not run.is_stopping:
                self._tell("before_step")
                results = self._step(feed, stop)
                if run.results or not run.is_interrupted:
                    self._tell("on_step")
                if run.is_interrupted:
                    return self._save_and_stop(feed, max(own.stop_signal for own in results))
                if run.step == first_step + 1:
                    self._prepare_to_save()  # By now the optimizer has its state.
                if run.will_save:
                    self._save()
                run.logs.write(run.step, run.metrics)
        self._checkpoints.wait()
        if run.is_stopping:
            self._checkpoints.save(run.state)
        self._tell("on_end")
        run.logs.write(run.step, run.metrics)
        return 0

    def _tell(self, hook: str) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self.run)

    def _step(self, feed: Feed, stop: StopRequest) -> list[StepResult]:
        """Launch a step. If any result asks for action, all results up to this step's are read."""
        run, trainer, step_before = self.run, self._trainer, self.run.step
        trainer.stopwatch.begin("data")
        # A step without a batch is how one rank makes all of them stop.
        with record_function("data"):
            batch = None if self._checkpoints.has_failed else feed.take(stop)
        minutes = self._config.checkpoint.every_minutes or math.inf
        wants_save = time.monotonic() > self._saved_at + 60 * minutes
        trainer.launch(batch, stop, wants_save)
        if batch is not None:
            run.logs.advance(batch.unreadable)
        is_last = run.step == self._last_step
        results = trainer.results(wait=is_last or run.is_due(*self._waits_at))
        if any(result.interrupts or result.wants_save for result in results):
            results += trainer.results(wait=True)
        run.results = [result for result in results if not result.abandoned]
        run.is_interrupted = any(result.interrupts for result in results)
        is_wanted = any(result.wants_save for result in results)
        run.will_save = is_last or is_wanted or run.is_due(*self._saves_at)
        if run.step > step_before:
            run.line.clear()
        return results

    def _prepare_to_save(self) -> None:
        saving, run = self._config.checkpoint, self.run
        saves_meanwhile = saving.every_minutes or 0 < saving.every_steps < self._last_step
        if saves_meanwhile and run.step < self._last_step:
            self._checkpoints.prepare(run.state)

    def _save(self) -> None:
        run = self.run
        in_background = run.step < self._last_step and not run.is_interrupted
        may_skip = in_background and not run.is_due(self._config.checkpoint.keep_every_steps)
        if may_skip and self._checkpoints.is_behind():
            logger.warning(
                f"Step {run.step:,} is not saved, as the last save is still being tried."
            )
            return
        self._checkpoints.save(run.state, background=in_background)
        self._saved_at = time.monotonic()
        run.logs.list_unreadable()

    def _save_and_stop(self, feed: Feed, stop_signal: int) -> int:
        step, failure = self.run.step, feed.failure()
        if step or not failure:
            self._save()
        if failure:
            saved = f"\nStep {step:,} is saved, and the same command resumes the run."
            raise PassingError(failure + (saved if step else ""))
        name = signal.Signals(stop_signal).name
        logger.info(f"{name}: saved step {step:,}. The same command resumes the run.")
        return stop_signal
