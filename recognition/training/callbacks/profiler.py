"""A trace of each chosen step, from every rank."""

import logging
from collections.abc import Collection

import torch

from recognition.distributed import failing_together
from recognition.training.callback import Callback, Run

logger = logging.getLogger(__name__)


class Profiler(Callback):
    def __init__(self, steps: Collection[int]) -> None:
        self._steps = steps
        self._profile: torch.profiler.profile | None = None

    def before_step(self, run: Run) -> None:
        if run.step + 1 in self._steps:
            self._profile = torch.profiler.profile()
            self._profile.start()

    def on_step(self, run: Run) -> None:
        if self._profile is None:
            return
        profile, self._profile = self._profile, None
        profile.stop()
        with failing_together():
            trace = run.logs.folder.path / "profile" / f"step-{run.step}-rank-{run.rank}.json"
            trace.parent.mkdir(exist_ok=True)
            profile.export_chrome_trace(str(trace))
        logger.info(f"Wrote the trace of step {run.step:,} to {trace.parent}.")
