"""Decides which step is `best`, and keeps its checkpoint."""

import logging
from pathlib import Path

from recognition.config import Config
from recognition.models.folder import add_thresholds
from recognition.models.recommended import UNPROVEN_KEY
from recognition.runs.best import BestSoFar, Metric
from recognition.runs.folder import AVERAGE
from recognition.training.callback import Callback, Run
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)


class BestModel(Callback):
    def __init__(self, config: Config, verification: Verification, best: BestSoFar) -> None:
        self._verification, self._best = verification, best
        self._start_may_win = bool(config.init_from)
        key, direction = verification.best_metric, config.checkpoint.best_direction
        self._metric = None if key is None else Metric.named(key, direction)
        self._has_been_logged = False

    def on_start(self, run: Run) -> None:
        if self._metric:
            which = "lowest" if self._metric.is_lower_better else "highest"
            choice = f"the trained step with the {which} {self._metric.key}"
            if self._start_may_win:
                choice += ", or the starting model if no step proves better"
            logger.info(f"`best` will be {choice}.")
        run.checkpoints.keep_best(self._best)
        run.logs.summarize_best(self._best)
        self.on_step(run)

    def on_step(self, run: Run) -> None:
        if self._metric is None or not (run.line.values or run.line.verified):
            return
        values = run.metrics
        self._has_been_logged |= self._metric.key in values
        may_win = UNPROVEN_KEY not in values and (run.step > 0 or self._start_may_win)
        if may_win and self._best.is_beaten_by(self._metric, values):
            self._best.take(run.step, self._metric, values)
            self._keep(run, with_average=self._metric.winner(values) != self._metric.key)
            run.logs.summarize_best(self._best)

    def on_end(self, run: Run) -> None:
        if (
            self._metric
            and run.is_finished
            and not self._has_been_logged
            and self._best.step is None
        ):
            logger.warning(
                f"Nothing has logged {self._metric.key}, so the run has no `best`. Give "
                "checkpoint.best_metric a key that a callback passes to run.log."
            )

    def _keep(self, run: Run, with_average: bool) -> None:
        is_verified = run.line.verified is not None and run.rank == 0
        thresholds = self._verification.thresholds() if is_verified else ()
        save_average = self._verification.save_average if with_average else None

        def complete(checkpoint: Path) -> None:
            if thresholds:
                add_thresholds(checkpoint, thresholds)
            (save_average or run.logs.folder.delete)(checkpoint / AVERAGE)

        run.checkpoints.save_as_best(run.state, self._best, complete)
