"""The user's callbacks. What one rank logs or asks for in them holds for all ranks."""

from collections.abc import Mapping
from typing import Any

import torch

from recognition.distributed import (
    all_reduce,
    collective_device,
    gather_json,
    timing_waits,
    world_size,
)
from recognition.training.callback import Callback, Run
from recognition.training.step.stopwatch import CALLBACKS


class UsersCallbacks(Callback):
    """Each may be any object with some of `Callback`'s methods."""

    def __init__(self, callbacks: Mapping[str, Any]) -> None:
        self.by_name = callbacks

    def have(self, hook: str) -> bool:
        inherited = getattr(Callback, hook)
        return any(
            getattr(type(own), hook, inherited) is not inherited for own in self.by_name.values()
        )

    def on_start(self, run: Run) -> None:
        self._tell("on_start", run)

    def before_step(self, run: Run) -> None:
        self._tell_and_time("before_step", run)

    def on_step(self, run: Run) -> None:
        self._tell_and_time("on_step", run)

    def on_verified(self, run: Run) -> None:
        self._tell("on_verified", run)

    def on_end(self, run: Run) -> None:
        self._tell("on_end", run)

    def _tell_and_time(self, hook: str, run: Run) -> None:
        """What runs at each step is part of the run's speed."""
        if not self.have(hook):
            return
        stopwatch = run.state.trainer.stopwatch
        with stopwatch.timing(CALLBACKS), timing_waits(stopwatch.waiting):
            self._tell(hook, run)

    def _tell(self, hook: str, run: Run) -> None:
        if not self.have(hook):
            return
        before = run.metrics
        for callback in self.by_name.values():
            if hasattr(callback, hook):
                getattr(callback, hook)(run)
        if world_size() > 1:
            logged = {
                key: value for key, value in run.metrics.items() if before.get(key) is not value
            }
            _share(run, logged)


def _share(run: Run, logged: Mapping[str, float]) -> None:
    has_news = torch.tensor([float(bool(logged) or run.is_stopping)], device=collective_device())
    if all_reduce(has_news).item():
        for values, is_stopping in reversed(gather_json([logged, run.is_stopping])):
            run.log(values)
            run.is_stopping |= is_stopping
