"""Where a step's time goes, measured without waiting for a GPU."""

import time
from collections import defaultdict, deque
from typing import Any

import torch


class Stopwatch:
    """`lap(part)` gives `part` the time since the last lap."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type != "cpu"
        self._marks: deque[tuple[str | None, Any]] = deque()

    def lap(self, part: str | None) -> None:
        """With None, the time counts for no part."""
        mark: Any = time.perf_counter()
        if self._on_gpu:
            mark = torch.cuda.Event(enable_timing=True)
            mark.record()
        self._marks.append((part, mark))

    def collect(self) -> dict[str, float]:
        """Seconds by part, for the laps that the device has finished since the last call."""
        seconds: dict[str, float] = defaultdict(float)
        while len(self._marks) > 1 and (not self._on_gpu or self._marks[1][1].query()):
            (_, start), (part, end) = self._marks.popleft(), self._marks[0]
            if part is not None:
                seconds[part] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return seconds
