"""Sends each record to the console, metrics.jsonl and W&B. Only rank 0 writes."""

import logging
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType

from PIL import Image

from recognition.data import read_exclusions, write_exclusions
from recognition.distributed import gather_json, rank
from recognition.training.logs.console import Console
from recognition.training.logs.jsonl import MetricsFile
from recognition.training.logs.wandb import Tracker
from recognition.training.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Log:
    def __init__(
        self, run: RunFolder, first_step: int, total_steps: int, tracker: Callable[[], Tracker]
    ) -> None:
        self._run, self._writes = run, rank() == 0
        self._unreadable: set[str] = set()
        if self._writes:
            self._file = MetricsFile(run.metrics, first_step)
            self._tracker = tracker()
            self._console = Console(first_step, total_steps)

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if self._writes:
            self._console.close()
            failed = error is not None
            self._tracker.close(failed=failed, patience_seconds=5 if failed else 60)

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
                self._tracker.log(step, values, pictures())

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
