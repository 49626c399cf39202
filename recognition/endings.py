"""How a rank tells its launcher why it is ending. An exit status says too little."""

import os
import signal
from contextlib import suppress
from enum import Enum
from pathlib import Path

FILE_VARIABLE = "RECOGNITION_ENDING_FILE"


class Ending(Enum):
    NONE_YET = "training"  # It outdates what ranks said before a restart.
    SAVED = "saved"  # after a signal
    BAD_INPUT = "bad input"
    LOST_RANK = "lost rank"
    FAULT = "fault"


def tell_launcher(ending: Ending) -> None:
    if path := os.environ.get(FILE_VARIABLE):
        with suppress(OSError), Path(path).open("a") as file:
            file.write(f"{ending.value}\n")
    restarts = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")
    # torchrun restarts after any exit status, and only a signal makes it give up.
    if ending is Ending.BAD_INPUT and restarts != "0" and os.getppid() == _FIRST_PARENT:
        os.kill(_FIRST_PARENT, signal.SIGTERM)


def latest_ending(path: Path) -> Ending | None:
    lines = path.read_text().splitlines()
    return Ending(lines[-1]) if lines else None


_FIRST_PARENT = os.getppid()
