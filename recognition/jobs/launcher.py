"""python -m recognition.launch: torchrun for schedulers. It ends in one line and a telling status.

torchrun itself ends every stop and failure with a stack dump and the status 1.
"""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hydra.core.utils import env_override
from torch.distributed import DistError
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError

from recognition.jobs.endings import FILE_VARIABLE, PID_VARIABLE, Ending, latest_ending

FAILED, BAD_INPUT, TRY_AGAIN, INTERRUPTED = 1, 2, 75, 128 + signal.SIGINT


def main(argv: Sequence[str] | None = None) -> int:
    parser = torchrun.get_args_parser()
    parser.prog = "python -m recognition.launch"
    parser.add_argument(
        "--saved-status",
        type=int,
        help="the exit status after a signal has saved the run (default: 128 + the signal)",
    )
    parser.set_defaults(signals_to_handle="SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2")
    arguments = parser.parse_args(argv)
    with (
        tempfile.NamedTemporaryFile() as file,
        env_override({FILE_VARIABLE: file.name, PID_VARIABLE: str(os.getpid())}),
    ):
        # torchrun's messages hold stack dumps of what the ranks have explained.
        logging.disable(logging.NOTSET if "LOGLEVEL" in os.environ else logging.ERROR)
        try:
            torchrun.run(arguments)
        except (SignalException, ChildFailedError, RendezvousError, DistError) as error:
            ending = latest_ending(Path(file.name))
            has_peers = torchrun.parse_min_max_nnodes(arguments.nnodes)[1] > 1
            status, words = _explained(error, ending, arguments.saved_status, has_peers)
            if words:
                print(words, file=sys.stderr, flush=True)
            return status
        finally:  # A sweep goes on in this process.
            logging.disable(logging.NOTSET)
    return 0


def _explained(
    error: Exception, ending: Ending | None, saved_status: int | None, has_peers: bool
) -> tuple[int, str]:
    """`has_peers` is whether the job has other hosts."""
    if ending is Ending.BAD_INPUT:
        return BAD_INPUT, ""
    if ending is Ending.STORE_AWAY:
        return TRY_AGAIN, ""
    if ending is Ending.INTERRUPTED:
        return INTERRUPTED, ""
    if isinstance(error, SignalException):
        if ending is Ending.SAVED:
            return 128 + error.sigval if saved_status is None else saved_status, ""
        name = signal.Signals(error.sigval).name
        return 128 + error.sigval, f"{name}: stopped without a new checkpoint."
    if ending is Ending.SAVED:
        status = TRY_AGAIN if has_peers else 128 + signal.SIGTERM
        words = "The run has saved and stopped. The same command resumes it."
        return status if saved_status is None else saved_status, words
    if not isinstance(error, ChildFailedError):
        return TRY_AGAIN, f"error: Another host of this job does not answer. {error}"
    rank, failure = error.get_first_failure()
    how = f"died of {failure.signal_name()}" if failure.exitcode < 0 else "failed"
    words = f"error: Rank {rank} {how}, and no restart is left."
    # NCCL's watchdog aborts a rank that has lost a peer, so that rank cannot tell us.
    is_aborted = failure.exitcode == -signal.SIGABRT
    if has_peers and is_aborted and ending in (Ending.NONE_YET, Ending.LOST_RANK):
        return TRY_AGAIN, f"{words} NCCL does that when another host stops answering."
    is_lost = has_peers and failure.exitcode > 0 and ending is Ending.LOST_RANK
    return TRY_AGAIN if is_lost else FAILED, words
