"""Reading in parallel: forked workers that run ahead of their consumer, and threads for slow disks.

torchrun signals a whole process group, so workers must ignore the signals that stop a run, to let
the trainer save. DataLoader and ProcessPoolExecutor end their workers with TERM or wait for them,
so with either, a process that exits while a worker is busy hangs.
"""

import gc
import logging
import os
import signal
import stat
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

from recognition.errors import InputError
from recognition.terminal import progress

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
TASKS_AHEAD = 3  # for each worker, counting the result that the consumer holds
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# Images a task. Photographs take long, so that larger tasks would leave workers idle at the end.
FACES_AT_ONCE, PHOTOS_AT_ONCE = 128, 8
_THREADS = 16
_NOTICEABLE_WAIT_SECONDS = 3e-4


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_workers(
    function: Callable[[int], Result],
    tasks: range,
    workers: int,
    cancelled: threading.Event | None = None,
) -> Generator[Result, None, None]:
    """`map(function, tasks)`, in this process if `workers` is 0. Closing it ends the workers.

    A task starts only once the consumer has moved past the one `workers * TASKS_AHEAD` before it.
    `function` must not use PyTorch, whose threads do not survive a fork. A worker that dies is
    replaced, so a task may run twice. Another thread can end the results with `cancelled`.
    """
    if workers == 0:
        yield from map(function, tasks)
        return
    owner = os.getpid()
    children: list[_Worker] = []
    try:
        for number in range(min(workers, len(tasks))):
            children.append(_Worker(function, tasks[number::workers]))
        for position in range(len(tasks)):
            turn = position % workers
            for is_retry in (False, True):
                with suppress(EOFError, OSError):
                    while not children[turn].connection.poll(0.1):
                        if cancelled is not None and cancelled.is_set():
                            return
                    failure, result = children[turn].connection.recv()
                    break
                death = f"A data worker {children[turn].end()}"
                if is_retry:
                    raise InputError(
                        f"{death}, and so did the one before it, at the same images. If the system "
                        "ran out of memory, use fewer workers."
                    )
                logger.warning(f"{death}. Another takes its place.")
                children[turn] = _Worker(function, tasks[position::workers])
            if failure is not None:
                raise failure(result)
            yield result
            with suppress(OSError):  # A dead worker is found at its next turn.
                children[turn].connection.send_bytes(b"")
    finally:
        if os.getpid() == owner:
            for child in children:
                child.kill()
            for child in children:
                child.end()


class _Worker:
    def __init__(self, function: Callable[[int], object], tasks: range) -> None:
        self.connection, theirs = Pipe()
        parent = os.getpid()
        # Blocked across the fork, so that none arrives before the worker ignores it.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._pid = os.fork()
            if self._pid == 0:
                _work(function, tasks, theirs, parent)
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    def kill(self) -> None:
        if not self.connection.closed:  # Once it has ended, its number may be another process's.
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    def end(self) -> str:
        """Says how it ended."""
        status = 0
        if not self.connection.closed:
            self.kill()
            self.connection.close()
            with suppress(ChildProcessError):
                status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return f"died of {signal.Signals(-status).name}" if status < 0 else "died"


def _work(
    function: Callable[[int], object], tasks: range, connection: Connection, parent: int
) -> NoReturn:
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # Collecting the parent's objects would copy their pages, and could free CUDA tensors.
        gc.freeze()
        _let_go_of_pipes()
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        try:
            for position, task in enumerate(tasks):
                if position >= TASKS_AHEAD:
                    connection.recv_bytes()
                connection.send((None, function(task)))
        except InputError as error:
            connection.send((InputError, str(error)))
        except Exception:
            connection.send((RuntimeError, f"A data worker failed:\n{traceback.format_exc()}"))
        # Leaving with unread messages could reset the connection before our results are read.
        while True:
            connection.recv_bytes()
    finally:
        os._exit(0)


def _let_go_of_pipes() -> None:
    """Another thread may be running a program, as W&B runs git, and waits until its pipes close."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):  # One of them was the listing's own.
            if descriptor > 2 and stat.S_ISFIFO(os.fstat(descriptor).st_mode):
                os.dup2(nothing, descriptor)  # Its number stays taken, as objects still hold it.
    os.close(nothing)


def _exit_with(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def scan(
    function: Callable[[int], Result],
    count: int,
    description: str | None,
    workers: int | None,
    at_once: int = FACES_AT_ONCE,
) -> Generator[Result | InputError, None, None]:
    """`function(i)` for each i below `count`, or the InputError that it raised.

    `workers=None` uses every core.
    """
    if workers is not None and workers < 0:
        raise InputError(f"The number of workers is {workers}. Give 0 or more.")

    def attempt(index: int) -> Result | InputError:
        try:
            return function(index)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds the image

    def chunk(start: int) -> list[Result | InputError]:
        return [attempt(index) for index in range(start, min(start + at_once, count))]

    if workers is None:
        workers = available_cores() if count > at_once else 0
    chunks = map_in_workers(chunk, range(0, count, at_once), workers)
    with closing(chunks), progress(description or "", count, shown=bool(description)) as bar:
        for results in chunks:
            yield from results
            bar.update(len(results))


def map_overlapping(read: Callable[[int], Result], indices: Sequence[int]) -> Iterator[Result]:
    """`map(read, indices)`. Threads cost time, so they start only once reads keep waiting."""
    waits, idle = 0, time.perf_counter() - time.thread_time()
    for done, index in enumerate(indices, start=1):
        result = read(index)
        before, idle = idle, time.perf_counter() - time.thread_time()
        waits += idle - before > _NOTICEABLE_WAIT_SECONDS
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
