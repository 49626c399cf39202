"""Signals that ask a run to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1)
# One Ctrl-C can arrive twice, from the terminal and from the launcher.
_SECONDS_BETWEEN_INTERRUPTS = 2


@dataclass
class StopRequest:
    number: int = 0  # the first signal's, or 0
    since: float = 0.0


@contextmanager
def catching_stop_signals() -> Iterator[StopRequest]:
    """Only note a signal, so that all ranks can act on it together. A second Ctrl-C interrupts."""
    request = StopRequest()

    def note(number: int, _: object) -> None:
        if not request.number:
            request.number, request.since = number, time.monotonic()
        elif number == signal.SIGINT and (
            time.monotonic() - request.since > _SECONDS_BETWEEN_INTERRUPTS
        ):
            raise KeyboardInterrupt

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    caught = [number for number in _SIGNALS if not (under_nohup and number == signal.SIGHUP)]
    previous = {number: signal.signal(number, note) for number in caught}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def follow_launcher() -> None:
    """Take torchrun's death for a SIGTERM. SIGKILL, and by default SIGUSR1, end only torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="follow-launcher", daemon=True).start()
