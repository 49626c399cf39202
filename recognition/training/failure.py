"""Ending a job after an error, with its cause shown once however many ranks meet it."""

import os
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from recognition.distributed import is_first_to
from recognition.errors import InputError


@contextmanager
def reporting_once() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        _exit(130)
    except Exception as error:
        # The first rank to fail has the cause. The others fail because it has left.
        if dist.is_initialized():
            if is_first_to("report an error"):
                _report(error)
            else:
                time.sleep(1)
        else:
            if os.environ.get("LOCAL_RANK", "0") != "0":
                # If this host's first process has the error too, torchrun ends this one meanwhile.
                time.sleep(10)
            _report(error)
        _exit(1)


def _report(error: Exception) -> None:
    if isinstance(error, InputError | OSError):
        text = f"error: {error}"
    elif isinstance(error, torch.OutOfMemoryError | MemoryError):
        text = (
            f"error: Out of memory. {error}\nRaise train.accumulate, set "
            "backbone.activation_checkpointing=true, or lower head.logit_budget_mb. "
            "The run resumes with any of them."
        )
    else:
        text = f"Rank {os.environ.get('RANK', '0')} failed:\n"
        text += "".join(traceback.format_exception(error))
    print(text, file=sys.stderr, flush=True)


def _exit(status: int) -> None:
    if dist.is_initialized():
        # An orderly exit would close the process group, which can wait for ranks that are gone.
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    raise SystemExit(status)
