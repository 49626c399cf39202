"""The training figures of the log: means over the steps since the line before."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from recognition.distributed import gather_json
from recognition.training.callback import Callback, Run
from recognition.training.step.results import StepResult
from recognition.training.step.stopwatch import CALLBACKS, WAITING


@dataclass
class Window:
    steps: int = 0
    skipped: int = 0
    unreadable: int = 0
    lr: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)  # this rank's, by part

    def add(self, result: StepResult) -> None:
        self.steps += 1
        self.skipped += not result.values
        self.unreadable += result.unreadable
        self.lr = result.lr
        for totals, values in ((self.sums, result.values), (self.seconds, result.seconds)):
            for name, value in values.items():
                totals[name] = totals.get(name, 0.0) + value


class Progress(Callback):
    def __init__(self, every_steps: int) -> None:
        self._every_steps, self._window = every_steps, Window()

    def on_start(self, run: Run) -> None:
        self._log_if_due(run)  # A signal may have come just before.

    def on_step(self, run: Run) -> None:
        for result in run.results:
            self._window.add(result)
        self._log_if_due(run)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._window)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._window = Window(**state)

    def _log_if_due(self, run: Run) -> None:
        window, trainer = self._window, run.state.trainer
        if not (window.steps and run.is_due(self._every_steps)):
            return
        if window.unreadable:
            run.logs.list_unreadable()
        counted, batch_size = window.steps - window.skipped, trainer.settings.batch_size
        values = {name: total / counted for name, total in window.sums.items()}
        values |= {"lr": window.lr, "skipped_steps": window.skipped}
        values["unreadable_images"] = window.unreadable
        values |= _speed(window.steps * batch_size, gather_json(window.seconds))
        samples = (run.step + run.checkpoints.parent.data_shift) * batch_size
        values["epoch"] = samples / len(run.dataset)
        if trainer.guard.is_dynamic:
            values["loss_scale"] = trainer.guard.scale
        run.log({f"train/{name}": value for name, value in values.items()})
        self._window = Window()


def _speed(samples: int, of_ranks: list[dict[str, float]]) -> dict[str, float]:
    """The shares are means over the ranks."""
    seconds: Counter[str] = Counter({WAITING: 0, CALLBACKS: 0})
    for own in of_ranks:
        seconds.update(own)
    if not (total := seconds.total()):
        return {}
    work = [sum(own.values()) - own.get(WAITING, 0) for own in of_ranks]
    return {
        "samples_per_second": samples * len(of_ranks) / total,
        **{f"time_share_{part}": spent / total for part, spent in seconds.items()},
        "slowest_rank": work.index(max(work)),
    }
