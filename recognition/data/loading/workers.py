"""Forked workers that compute a sequence of results ahead of their consumer.

torchrun signals a whole process group, so workers must ignore TERM, INT and USR1 to let the
trainer save. DataLoader and ProcessPoolExecutor end their workers with TERM or wait for them, so
with either, a process that exits while a worker is busy hangs.
"""

import gc
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn, TypeVar

from recognition.errors import InputError

Result = TypeVar("Result")

TASKS_AHEAD = 3  # for each worker, counting the result that the consumer holds
_IGNORED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_workers(
    function: Callable[[int], Result], tasks: range, workers: int
) -> Generator[Result, None, None]:
    """`map(function, tasks)`, in this process if `workers` is 0. Closing it ends the workers.

    A task starts only once the consumer has moved past the one `workers * TASKS_AHEAD` before it.
    `function` must not use PyTorch, whose threads do not survive a fork.
    """
    if workers == 0:
        yield from map(function, tasks)
        return
    owner = os.getpid()
    children: dict[int, Connection] = {}
    try:
        for number in range(min(workers, len(tasks))):
            _start(function, tasks[number::workers], children)
        turns = list(children.items())
        for position in range(len(tasks)):
            pid, connection = turns[position % workers]
            try:
                failure, result = connection.recv()
            except (EOFError, OSError):
                raise RuntimeError(
                    f"Data worker {pid} died. If the system ran out of memory, use fewer workers."
                ) from None
            if failure is not None:
                raise failure(result)
            yield result
            with suppress(OSError):  # A dead worker is reported at its next turn.
                connection.send_bytes(b"")
    finally:
        if os.getpid() == owner:
            for pid, connection in children.items():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                connection.close()
            for pid in children:
                with suppress(ChildProcessError):
                    os.waitpid(pid, 0)


def _start(
    function: Callable[[int], object], tasks: range, children: dict[int, Connection]
) -> None:
    ours, theirs = Pipe()
    parent = os.getpid()
    # Blocked across the fork, so that none arrives before the worker ignores it.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED_SIGNALS)
    try:
        pid = os.fork()
        if pid == 0:
            _work(function, tasks, theirs, parent)
        children[pid] = ours
    finally:
        theirs.close()
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _work(
    function: Callable[[int], object], tasks: range, connection: Connection, parent: int
) -> NoReturn:
    try:
        for number in _IGNORED_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # Collecting the parent's objects would copy their pages, and could free CUDA tensors.
        gc.freeze()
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


def _exit_with(parent: int) -> NoReturn:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)
