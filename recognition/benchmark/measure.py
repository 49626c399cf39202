"""Timing, and peak memory. Measuring a CPU's memory needs Linux."""

import ctypes
import gc
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch

from recognition.distributed import barrier, gather_json

_CALLS_ON_A_GPU = 4
Result = TypeVar("Result")
Row: TypeAlias = dict[str, Any]  # figures by the names that the table and --json give them


def timed(function: Callable[..., Result], *arguments: object) -> tuple[Result, float]:
    """What the function returns, and the seconds that it took this process."""
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """On the slowest rank. The ranks start together, and no barrier is timed."""
    barrier()
    if device.type == "cpu":
        return max(gather_json(timed(work)[1]))
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()  # As in training, the host is then ahead of the GPU if it can be.
    first.record()
    for _ in range(_CALLS_ON_A_GPU):
        work()
    last.record()
    last.synchronize()
    return max(gather_json(first.elapsed_time(last) / 1000 / _CALLS_ON_A_GPU))


def interleaved(
    works: Mapping[str, Callable[[], object]], repeats: int, device: torch.device
) -> dict[str, list[float]]:
    """Each work's times, taken in turns so that a change in the machine's load reaches all."""
    rounds = [
        {name: seconds_of(work, device) for name, work in works.items()} for _ in range(2 + repeats)
    ]
    return {name: [times[name] for times in rounds[2:]] for name in works}


def median_milliseconds(times: list[float]) -> float:
    return 1000 * statistics.median(times)


def median_ratio(times: list[float], baselines: list[float]) -> float:
    return statistics.median(seconds / base for seconds, base in zip(times, baselines, strict=True))


class PeakMemory:
    """The most memory held since this was made, over what was held then."""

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
        return process_peak_bytes()


def process_peak_bytes() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """So that the peak memory is the function's own, with PyTorch's."""
    spawn, threads = multiprocessing.get_context("spawn"), (torch.get_num_threads(),)
    with ProcessPoolExecutor(1, spawn, torch.set_num_threads, threads) as pool:
        return pool.submit(function, *arguments).result()
