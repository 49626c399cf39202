"""Warns once if all ranks keep waiting for their loaders. `RankWatch` names a single slow rank."""

import logging

from recognition.training.callback import Callback, Run

logger = logging.getLogger(__name__)
_LARGE_SHARE = 1 / 3
PATIENCE_SECONDS = 10  # of waiting, without a healthy line of the log in between


class LoaderWatch(Callback):
    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._last_line: int | None = None  # its step
        self._waited = 0.0
        self._has_warned = False

    def on_step(self, run: Run) -> None:
        figures = run.line.values
        if self._has_warned or "train/time_share_data" not in figures:
            return
        previous_line, self._last_line = self._last_line, run.step
        if previous_line is None:  # The first line includes the loaders' start.
            return
        share = figures["train/time_share_data"]
        # Where only some loaders are slow, the other ranks show that time as waiting.
        if share < max(_LARGE_SHARE, 2 * figures["train/time_share_waiting"]):
            self._waited = 0.0
            return
        images = (run.step - previous_line) * self._batch_size
        self._waited += share * images / figures["train/samples_per_second"]
        if self._waited >= PATIENCE_SECONDS:
            self._has_warned = True
            logger.warning(
                f"The run spends {share:.0%} of its time waiting for images. If this host has "
                "cores to spare, resume with a higher data.workers. Otherwise keep the set packed "
                "and on a local disk, and time any augmentation of your own."
            )
