"""Interleaved timing, and peak memory."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch

from recognition.distributed import barrier, gather_json


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Until the slowest rank is done."""
    _wait(device)
    start = time.perf_counter()
    work()
    _wait(device)
    return max(gather_json(time.perf_counter() - start))


def interleaved(
    works: Mapping[str, Callable[[], object]], repeats: int, device: torch.device
) -> dict[str, list[float]]:
    """Each work's times, taken in turns so that a change in the machine's load reaches all."""
    rounds = [
        {name: seconds_of(work, device) for name, work in works.items()} for _ in range(2 + repeats)
    ]
    return {name: [times[name] for times in rounds[2:]] for name in works}


def median_ratio(times: list[float], baselines: list[float]) -> float:
    return statistics.median(own / base for own, base in zip(times, baselines, strict=True))


class PeakMemory:
    """The most memory held since this was made, over what was held then. A CPU needs Linux."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        gc.collect()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        else:
            with suppress(OSError, AttributeError):
                ctypes.CDLL("libc.so.6").malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        self._before = self._peak()

    def bytes(self) -> int:
        return self._peak() - self._before

    def _peak(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    barrier()
