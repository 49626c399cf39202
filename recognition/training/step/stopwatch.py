"""Where a step's time goes on this rank. A GPU is timed by its own events, and not waited for."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

WAITING = "waiting"  # the part that is spent on other ranks
CALLBACKS = "callbacks"  # the part that is spent in the user's callbacks


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type != "cpu"
        self._marks: deque[tuple[str | None, Any]] = deque()

    def begin(self, part: str | None) -> None:
        """The time from now on counts for `part`, or with None for no part."""
        mark: Any = time.perf_counter()
        if self._on_gpu:
            mark = torch.cuda.Event(enable_timing=True)
            mark.record()
        self._marks.append((part, mark))

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        interrupted = self._marks[-1][0] if self._marks else None
        self.begin(part)
        yield
        self.begin(interrupted)

    def waiting(self) -> AbstractContextManager[None]:
        return self.timing(WAITING)

    def collect(self) -> dict[str, float]:
        """Seconds by part, for the parts that the device has finished since the last call."""
        seconds: dict[str, float] = defaultdict(float)
        while len(self._marks) > 1 and (not self._on_gpu or self._marks[1][1].query()):
            part, start = self._marks.popleft()
            _, end = self._marks[0]
            if part is not None:
                seconds[part] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return seconds
