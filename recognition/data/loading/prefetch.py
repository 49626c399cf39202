"""Batches from a thread, so that the trainer neither collects them nor is stuck with a read."""

import queue
import threading
from collections.abc import Callable
from contextlib import closing, suppress

import torch

from recognition.data.loading.loader import Batch, TrainingBatches

_BATCHES_AHEAD = 2


class Prefetcher:
    """The batches from `step` on."""

    def __init__(self, batches: TrainingBatches, step: int, device: torch.device) -> None:
        self._ready: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
        # Without workers the thread decodes, and ahead of time it would compete with the step.
        self._wanted = threading.Semaphore(_BATCHES_AHEAD if batches.workers else 0)
        self._closed = threading.Event()
        arguments = (batches, step, device)
        self._thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
        self._thread.start()

    def take(self, keep_waiting: Callable[[], bool] = lambda: True) -> Batch | None:
        """The next batch, or None if `keep_waiting` ends the wait. Raises the loader's errors."""
        self._wanted.release()
        while True:
            with suppress(queue.Empty):
                found = self._ready.get(timeout=0.2)
                if isinstance(found, Exception):
                    raise found
                return found
            if not keep_waiting():
                return None

    def close(self) -> None:
        """Ends the workers. A read that never returns is left behind."""
        self._closed.set()
        self._wanted.release()
        self._thread.join(2)

    def _serve(self, batches: TrainingBatches, step: int, device: torch.device) -> None:
        try:
            if device.type == "cuda":  # Pinning memory would otherwise take some of GPU 0's.
                torch.cuda.set_device(device.index or 0)
            with closing(batches.starting_at(step, self._closed)) as stream:
                while self._wanted.acquire() and not self._closed.is_set():
                    self._ready.put(next(stream))
        except Exception as error:
            self._ready.put(error)
