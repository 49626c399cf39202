"""Reading a batch's images at the same time, where storage is slow to answer."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")

_THREADS = 16
_NOTICEABLE_WAIT_SECONDS = 3e-4


def map_overlapping(read: Callable[[int], Result], indices: Sequence[int]) -> Iterator[Result]:
    """`map(read, indices)`. Threads cost time, so they start only once reads keep waiting."""
    waits = 0
    for done, index in enumerate(indices, start=1):
        idle = time.perf_counter() - time.thread_time()
        result = read(index)
        waits += time.perf_counter() - time.thread_time() - idle > _NOTICEABLE_WAIT_SECONDS
        yield result
        # A busy CPU also makes a read wait, but seldom.
        if waits >= 2 and 4 * waits > done:
            yield from _in_threads(read, indices[done:])
            return


def _in_threads(read: Callable[[int], Result], indices: Sequence[int]) -> list[Result]:
    results: list[Any] = [None] * len(indices)
    errors: list[Exception] = []

    def work(first: int) -> None:
        try:
            results[first::_THREADS] = [read(index) for index in indices[first::_THREADS]]
        except Exception as error:
            errors.append(error)

    # Not a ThreadPoolExecutor: Python would wait at its exit for a read that never returns.
    firsts = range(min(_THREADS, len(indices)))
    threads = [threading.Thread(target=work, args=(first,), daemon=True) for first in firsts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return results
