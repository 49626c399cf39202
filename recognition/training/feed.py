"""The batches of a run, with a limit on how long each is waited for."""

import time

import torch

from recognition.data import Batch, TrainingBatches
from recognition.data.loading.loader import Prefetcher
from recognition.distributed import gather_json
from recognition.errors import explanation
from recognition.training.step.trainer import StopRequest

_SECONDS_AFTER_A_SIGNAL = 1


class Feed:
    def __init__(
        self, batches: TrainingBatches, step: int, device: torch.device, patience_seconds: float
    ) -> None:
        self._source, self._patience_seconds = batches.dataset.source, patience_seconds
        self._prefetcher = Prefetcher(batches, step, device)
        self._has_ended = False
        self._failure: str | None = None

    def take(self, stop: StopRequest) -> Batch | None:
        """None once the loader has failed or stalled, or is too slow for a run that must stop."""
        start, batch = time.monotonic(), None

        def keep_waiting() -> bool:
            limit = _SECONDS_AFTER_A_SIGNAL if stop.number else self._patience_seconds
            return time.monotonic() - start < limit

        try:
            batch = None if self._has_ended else self._prefetcher.take(keep_waiting)
        except Exception as error:
            self._failure = explanation(error) or f"Loading a batch failed: {error!r}"
        if batch is None and not (self._failure or stop.number):
            self._failure = (
                f"No batch came from {self._source} in {self._patience_seconds:g} s, which is half "
                "of train.timeout_seconds. Check that its storage answers."
            )
        self._has_ended = batch is None
        return batch

    def failure(self) -> str | None:
        """That of the first rank that has one. All ranks call it."""
        return next(filter(None, gather_json(self._failure)), None)

    def close(self) -> None:
        self._prefetcher.close()
