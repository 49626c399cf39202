"""Ending a job after an error, with its cause shown once however many ranks meet it."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from recognition.distributed import is_first_to
from recognition.endings import Ending, tell_launcher
from recognition.errors import InputError, PassingError, explanation, is_lost_rank, is_out_of_memory
from recognition.printing import printable_lines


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
        _exit(1)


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
    return ending, f"error: {words}"


def _exit(status: int) -> None:
    if dist.is_initialized():
        # An orderly exit would close the process group, which can wait for ranks that are gone.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    raise SystemExit(status)
