"""A run's folder: its layout, and the checks that it is this job's alone and seen by all hosts."""

import hashlib
import json
import logging
import os
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recognition.distributed import failing_together, gather_json, rank, world_size
from recognition.errors import InputError
from recognition.files import atomic_path, remove, write_text_atomically
from recognition.run_layout import RunLayout
from recognition.training.checkpoint.format import write_class_names

logger = logging.getLogger(__name__)

_CONFIG_HEADER = "# The settings of this run's latest start.\n"
# A job that was just stopped may still be saving, and a network file system may lag.
_PATIENCE_SECONDS = 10.0


def default_output_dir(name: str, settings: Mapping[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return Path("runs", f"{name}-{digest[:8]}")


def _sign(lock: int) -> None:
    os.write(lock, f"process {os.getpid()} on {socket.gethostname()}".encode())


class RunFolder(RunLayout):
    def __init__(self, path: Path) -> None:
        super().__init__(path.expanduser().resolve())

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """All ranks enter. Rank 0 holds a lock, which the system frees however the job ends."""
        with ExitStack() as stack:
            with failing_together():
                if rank() == 0:
                    self._lock(stack)
                    for folder in (self.path, self.checkpoints):
                        for leftover in folder.glob(".partial-*"):
                            remove(leftover)
            if world_size() > 1:
                self._check_all_ranks_see_it()
            yield

    def check_unused(self) -> None:
        """For a run with no checkpoint: starting it must not overwrite anything of value."""
        with failing_together():
            is_ours = self.config.is_file() and self.config.read_bytes().startswith(
                _CONFIG_HEADER.encode()
            )
            ours_to_replace = [] if is_ours else [self.config, self.metrics, self.class_names]
            for path in (self.model, *ours_to_replace):
                if path.exists():
                    raise InputError(
                        f"{path} exists, but there is no checkpoint to resume from. Choose another "
                        "output_dir, or move it away."
                    )

    def describe(self, config_yaml: str, class_names: Iterable[str]) -> None:
        with failing_together():
            if rank() == 0:
                write_text_atomically(self.config, _CONFIG_HEADER + config_yaml)
                with atomic_path(self.class_names) as partial:
                    write_class_names(partial, class_names)

    def _lock(self, stack: ExitStack) -> None:
        file = self.path / ".lock"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file.open("a").close()
        except OSError as error:
            raise InputError(
                f"output_dir {self.path} cannot be written ({error.strerror}). "
                "Choose another folder."
            ) from error
        try:
            # A soft lock would outlive a killed job, and bar its restart.
            stack.enter_context(
                FileLock(file, _PATIENCE_SECONDS, fallback_to_soft=False, on_acquired=_sign)
            )
        except Timeout:
            raise InputError(
                f"Another job ({file.read_text()}) is already running in {self.path}. "
                "Wait for it, or choose another output_dir."
            ) from None
        except OSError as error:
            logger.warning(
                f"{self.path} cannot be locked ({error.strerror}), so a second job in it "
                "would go unnoticed."
            )

    def _check_all_ranks_see_it(self) -> None:
        token = f".partial-seen-{os.urandom(8).hex()}"
        with failing_together():
            if rank() == 0:
                (self.path / token).touch()
        probe, deadline = self.path / gather_json(token)[0], time.monotonic() + _PATIENCE_SECONDS
        try:
            with failing_together():
                while not probe.exists():
                    if time.monotonic() > deadline:
                        raise InputError(
                            f"output_dir {self.path} on rank {rank()} ({socket.gethostname()}) is "
                            "not the folder that rank 0 sees. Every rank writes its part of a "
                            "checkpoint, so choose a file system that all hosts share."
                        )
                    time.sleep(0.1)
        finally:
            if rank() == 0:
                probe.unlink(missing_ok=True)
