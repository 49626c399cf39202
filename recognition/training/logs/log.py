"""Sends each record to the console, metrics.jsonl and W&B. Only rank 0 writes."""

import logging
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType

from PIL import Image

from recognition.data import read_exclusions, write_exclusions
from recognition.distributed import gather_json, rank
from recognition.evaluation.report.history import records
from recognition.evaluation.report.runs import Best
from recognition.training.logs.console import Console
from recognition.training.logs.jsonl import MetricsFile
from recognition.training.logs.wandb import Rocs, Tracker
from recognition.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Log:
    def __init__(
        self,
        run: RunFolder,
        first_step: int,
        total_steps: int,
        tracker: Callable[[], Tracker],
        best: Best,
        rocs: Callable[[], Rocs],
    ) -> None:
        """`best` is yet to see the run's lines. `rocs` gives those of the latest verification."""
        self._run, self._writes = run, rank() == 0
        self._best, self._rocs = best, rocs
        self.stop_signal = 0  # the one that ends this attempt
        self._seconds_to_finish = 60
        self._unreadable: set[str] = set()
        if self._writes:
            self._file = MetricsFile(run.metrics, first_step)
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
            if self._tracker.is_active:
                has_verified = any(key.startswith("eval/") for key in values)
                self._tracker.log(step, values, pictures(), self._rocs() if has_verified else {})
                self._best.see(step, values)
                if self._best.step == step:
                    self._tracker.summarize(_summary_of(self._best))

    def send_model(self) -> None:
        if self._writes:
            self._tracker.log_model(self._run.model)
            self._seconds_to_finish = 600

    def list_unreadable(self) -> None:
        """A collective: add all ranks' unreadable images to the run's exclusion list."""
        names = {name for own in gather_json(sorted(self._unreadable)) for name in own}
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
        tracker.log(step, {key: own for key, own in record.items() if own is not None}, {}, {})
    tracker.summarize(_summary_of(best))
    tracker.close(failed=False, patience_seconds=60)


def _summary_of(best: Best) -> dict[str, float]:
    figures = {} if best.step is None else {"step": best.step, **best.figures}
    return {f"best/{key}": value for key, value in figures.items()}
