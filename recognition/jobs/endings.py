"""How a rank ends: by a signal after saving, or by an error whose cause is shown once.

It tells its launcher which, as an exit status says too little.
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum
from pathlib import Path

import psutil
import torch.distributed as dist

from recognition.data.loading.workers import STOP_SIGNALS
from recognition.distributed import exit_if_group_is_open, is_first_to
from recognition.errors import (
    InputError,
    PassingError,
    StoreUnavailable,
    explanation,
    is_lost_rank,
    is_out_of_memory,
)
from recognition.terminal import printable_lines
from recognition.training.step.trainer import StopRequest

FILE_VARIABLE = "RECOGNITION_ENDING_FILE"
PID_VARIABLE = "RECOGNITION_LAUNCHER_PID"
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
# One Ctrl-C can arrive twice, from the terminal and from the launcher.
_SECONDS_BETWEEN_INTERRUPTS = 2


class Ending(Enum):
    NONE_YET = "training"  # It outdates what ranks said before a restart.
    SAVED = "saved"  # after a signal
    INTERRUPTED = "interrupted"  # saved after Ctrl-C or W&B's Stop button, which are both SIGINT
    BAD_INPUT = "bad input"
    LOST_RANK = "lost rank"
    STORE_AWAY = "store away"
    FAULT = "fault"


def tell_launcher(ending: Ending) -> None:
    if path := os.environ.get(FILE_VARIABLE):
        with suppress(OSError), Path(path).open("a") as file:
            file.write(f"{ending.value}\n")
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")
    # torchrun restarts after any exit status, and only a signal makes it give up.
    is_final = ending in (Ending.BAD_INPUT, Ending.INTERRUPTED)
    if is_final and restarts != "0":
        with suppress(psutil.Error):
            if is_launcher(parent := psutil.Process(os.getppid())):
                parent.terminate()


def is_launcher(process: psutil.Process) -> bool:
    """A rank's parent may also be a wrapper script, or whatever adopted it as its launcher died."""
    if os.environ.get(PID_VARIABLE) == str(process.pid):
        return True
    # Not any word: a container's first process is often `tini -- torchrun ...`.
    names = [Path(word).name for word in process.cmdline() if not word.startswith("-")]
    return len(names) > 1 and names[0].startswith("python") and names[1] in _TORCHRUN


def latest_ending(path: Path) -> Ending | None:
    lines = path.read_text().splitlines()
    return Ending(lines[-1]) if lines else None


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
    caught = [number for number in STOP_SIGNALS if not (under_nohup and number == signal.SIGHUP)]
    with keeping_signal_handlers(caught):
        for number in caught:
            signal.signal(number, note)
        tell_launcher(Ending.NONE_YET)
        yield request


@contextmanager
def keeping_signal_handlers(
    numbers: Iterable[int] = (*STOP_SIGNALS, signal.SIGQUIT),
) -> Iterator[None]:
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.getsignal(number))
        yield


@contextmanager
def reporting_once() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _exit(130)
    except Exception as error:
        ending, text = _explained(error)
        if ending is Ending.LOST_RANK:
            time.sleep(0.5)  # The rank that left may yet say why.
        # The first rank to fail has the cause. The others fail because it has left.
        if dist.is_initialized():
            is_reporter = is_first_to("report an error")
            time.sleep(0 if is_reporter else 1)
        else:
            # If this host's first process has the error too, torchrun ends this one meanwhile.
            is_reporter = True
            time.sleep(0 if os.environ.get("LOCAL_RANK", "0") == "0" else 10)
        if is_reporter:
            with suppress(OSError):
                print(printable_lines(text), file=sys.stderr, flush=True)
        tell_launcher(ending)
        _exit(os.EX_TEMPFAIL if ending is Ending.STORE_AWAY else 1)


def _explained(error: Exception) -> tuple[Ending, str]:
    if (words := explanation(error)) is None:
        rank = os.environ.get("RANK", "0")
        return Ending.FAULT, f"Rank {rank} failed:\n{''.join(traceback.format_exception(error))}"
    if is_out_of_memory(error):
        words += (
            "\nRaise train.accumulate, set backbone.activation_checkpointing=true, or lower "
            "head.logit_budget_mb; the run resumes with any of them. Or choose a smaller backbone, "
            "or allow the job more memory."
        )
    ending = Ending.LOST_RANK if is_lost_rank(error) else Ending.FAULT
    if isinstance(error, InputError) and not isinstance(error, PassingError):
        ending = Ending.BAD_INPUT
    if isinstance(error, StoreUnavailable):
        ending = Ending.STORE_AWAY
    return ending, f"error: {words}"


def _exit(status: int) -> None:
    exit_if_group_is_open(status)
    raise SystemExit(status)
