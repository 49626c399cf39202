"""Warns of a run that ends worse than it began."""

import logging
from collections.abc import Mapping
from typing import Any

from recognition.config import Config
from recognition.runs.best import BestSoFar
from recognition.training.callback import Callback, Run
from recognition.training.start.baseline import LIKELY_LOSS, Baseline
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)
_SMALL_DROP = 0.01  # On few people, even a ruinous drop can pass for luck.


class RegressionCheck(Callback):
    def __init__(
        self, config: Config, verification: Verification, baseline: Baseline, best: BestSoFar
    ) -> None:
        self._config, self._verification = config, verification
        self._baseline, self._best = baseline, best
        self._first_accuracies: dict[str, float] = {}  # by set, at step 0

    def on_verified(self, run: Run) -> None:
        if run.step == 0:
            self._first_accuracies = self._verification.accuracies()

    def on_end(self, run: Run) -> None:
        if not run.is_finished:
            return
        # A fine-tune ends near its start, and so often a little below it by luck.
        gains = self._baseline.gains(self._verification.embeddings)
        within_luck = {name for name, gain in gains.items() if gain > LIKELY_LOSS}
        for name, last in self._verification.accuracies().items():
            first = self._first_accuracies.get(name, 0)
            if last < first - (_SMALL_DROP if name in within_luck else 1e-9):
                logger.warning(
                    f"The run ends worse than it began on {name}: its accuracy fell from "
                    f"{first:.2%} to {last:.2%}. {self._where_best_is(run)}{self._advice()}"
                )

    def state_dict(self) -> dict[str, Any]:
        return {"first_accuracies": self._first_accuracies}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first_accuracies = state["first_accuracies"]

    def _where_best_is(self, run: Run) -> str:
        if self._best.step is None or self._best.step == run.step:
            return ""
        kept = run.logs.folder.checkpoint(self._best.step)
        return f"The best checkpoint is {kept if kept.exists() else run.logs.folder.best}. "

    def _advice(self) -> str:
        if self._config.init_from:
            return (
                "The model forgets less with a lower optimizer.lr, or with a higher teacher.weight "
                "in experiment=finetune."
            )
        return "Train for longer, or on more people. If the loss did not fall, lower optimizer.lr."
