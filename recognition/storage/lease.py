"""One job in a run at a time. The holder rewrites a small file, and a dead job stops doing so.

No clocks are compared: a job that wants the run watches whether the file still changes.
"""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from recognition.errors import InputError, LeaseLost, PassingError
from recognition.storage.store import Conflict, Store

logger = logging.getLogger(__name__)
LEASE_FILE = ".recognition.lease"
RENEWAL_SECONDS = 3.0
EXPIRY_SECONDS = 20.0
_PATIENCE_SECONDS = 10.0  # A job that was just stopped may still be saving.
_GAP_SECONDS = 0.5  # On some mounts a file is absent for a moment as it is replaced.


class Lease:
    """All ranks of a job have one `job`. One of them holds the lease, and any can check it."""

    def __init__(self, store: Store, job: str) -> None:
        self._store, self._job = store, job
        self._renewals = 0
        self.is_lost = False

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        ended = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[ended], name="lease", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            if not self._store.is_struggling:  # Or else it expires.
                renewer.join()
                with suppress(InputError, OSError):
                    self.check()
                    self._store.delete([LEASE_FILE])

    def is_ours(self) -> bool:
        return self._read()[0].get("job") == self._job

    def check(self) -> str:
        """Raises unless this job has the lease. Returns the version of its file."""
        holder, version = self._read()
        if version is None and not self.is_lost:
            time.sleep(_GAP_SECONDS)
            holder, version = self._read()
        if self.is_lost or version is None or holder.get("job") != self._job:
            self.is_lost = True
            raise LeaseLost(
                f"Another job has taken over {self._store.name}, as this one was silent for over "
                f"{EXPIRY_SECONDS:.0f} s. This job stops, and writes nothing more."
            )
        return version

    def _acquire(self) -> None:
        began = changed_at = time.monotonic()
        first = seen = self._read()[0]
        has_said = False
        while True:
            holder, version = self._read()
            now = time.monotonic()
            if holder != seen:
                seen, changed_at = holder, now
            is_free = version is None or holder.get("job") == self._job or _has_died(holder)
            if is_free or now - changed_at > EXPIRY_SECONDS:
                with suppress(Conflict):
                    self._write(version)
                    return
            elif holder != first and now - began > _PATIENCE_SECONDS:
                raise PassingError(
                    f"Another job (process {holder.get('process')} on {holder.get('host')}) is "
                    f"already running in {self._store.name}. Wait for it, or choose another "
                    "output_dir."
                )
            elif not has_said:
                has_said = True
                logger.info(f"Waiting up to {EXPIRY_SECONDS:.0f} s to see if an earlier job lives.")
            time.sleep(RENEWAL_SECONDS / 10)

    def _renew(self, ended: threading.Event) -> None:
        while not (self.is_lost or ended.wait(RENEWAL_SECONDS)):
            with suppress(Conflict, InputError, OSError):  # The job's next write reports these.
                self._write(self.check())

    def _write(self, replaces: str | None) -> None:
        self._renewals += 1
        holder = {"job": self._job, "renewals": self._renewals, "process": os.getpid(), **_here()}
        self._store.write(LEASE_FILE, json.dumps(holder).encode(), replaces)

    def _read(self) -> tuple[dict[str, Any], str | None]:
        if (found := self._store.read(LEASE_FILE)) is None:
            return {}, None
        try:
            return dict(json.loads(found[0])), found[1]
        except (ValueError, TypeError):
            return {}, found[1]


def _here() -> dict[str, Any]:
    """What processes must share, for one to know the other by its number."""
    namespace = Path("/proc/self/ns/pid")
    return {
        "host": socket.gethostname(),
        "booted": round(psutil.boot_time()),
        "namespace": namespace.stat().st_ino if namespace.exists() else None,
    }


def _has_died(holder: dict[str, Any]) -> bool:
    if any(holder.get(key) != value for key, value in _here().items()):
        return False
    try:
        return psutil.Process(holder["process"]).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
