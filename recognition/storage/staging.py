"""Copying files from a bucket to this host, by any number of its processes at once.

A file is fetched in ranges, each under a lock of its own, and moves into place when all are there.
Its time of modification is then set to a digest of its version. So one `stat` tells whether the
copy is that of the present source, and has not been touched since.
"""

import fcntl
import hashlib
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

from recognition.errors import InputError
from recognition.files import remove
from recognition.storage.s3 import S3Store
from recognition.storage.store import Entry
from recognition.terminal import amount, progress

logger = logging.getLogger(__name__)
RANGE_BYTES = 64 * 2**20
_THREADS = 8
_LOCKS = 4096  # Ranges share them, so that millions of images do not leave millions of locks.
_ANNOUNCED_BYTES = 2**20


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(text)).digest()[:12])


def _stamp(entry: Entry) -> int:
    """In seconds, which any file system keeps, and in the past."""
    return 10**9 + _digest(entry.version) % (6 * 10**8)


class BucketCopy:
    """A bucket's files lie in `folder` under their keys. Unfinished ones lie beside it."""

    def __init__(self, store: S3Store, cache: Path) -> None:
        self.store, self.folder = store, cache / store.identity
        self._workshop = cache / "unfinished" / store.identity

    def fetch(self, entries: Mapping[str, Entry], subject: str) -> None:
        """`subject` is the key of what they belong to. Raises Conflict if one has changed."""
        wanted = {key: entry for key, entry in entries.items() if not self.has(key, entry)}
        if not wanted:
            return
        (self._workshop / "locks").mkdir(parents=True, exist_ok=True)
        ranges = [
            (key, start)
            for key, entry in wanted.items()
            for start in range(0, entry.size or 1, RANGE_BYTES)
        ]
        total, url = sum(entry.size for entry in wanted.values()), f"{self.store.name}/{subject}"
        self._make_room(wanted, url)
        if total > _ANNOUNCED_BYTES:
            logger.info(f"Fetching {amount(total)} of {url} into {self.folder.parent}/")
        # The host's ranks begin at different places.
        place, ranks = (int(os.environ.get(name, 0)) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        first = len(ranges) * place // (ranks or 1)
        pending, failed = iter(ranges[first:] + ranges[:first]), Event()

        def work() -> None:
            for key, start in pending:
                if failed.is_set():
                    return
                self._fetch_range(key, wanted[key], start)
                bar.update(min(RANGE_BYTES, wanted[key].size - start))

        with progress("Fetching", total, "B", place == 0) as bar, ThreadPoolExecutor() as pool:
            try:
                for worker in [pool.submit(work) for _ in range(min(_THREADS, len(ranges)))]:
                    worker.result()
            finally:
                failed.set()

    def has(self, key: str, entry: Entry) -> bool:
        try:
            status = (self.folder / key).stat()
        except OSError:
            return False
        return (status.st_size, status.st_mtime) == (entry.size, _stamp(entry))

    def drop_others(self, key: str, kept: Mapping[str, Entry]) -> None:
        """Delete the copies at or below `key` that are not among these."""
        top = self.folder / key
        if key not in kept and top.is_file():
            top.unlink(missing_ok=True)
        for place, _, names in os.walk(top, topdown=False):
            prefix = os.path.relpath(place, self.folder)
            for name in names:
                if f"{prefix}/{name}".removeprefix("./") not in kept:
                    Path(place, name).unlink(missing_ok=True)
                    with suppress(OSError):
                        os.removedirs(place)

    def _make_room(self, wanted: Mapping[str, Entry], url: str) -> None:
        """Outdated copies go first. What a killed job has fetched need not fit again."""
        needed = 0
        for key, entry in wanted.items():
            with self._lock(key):
                if self.has(key, entry):
                    continue
                remove(self.folder / key)
                workshop = self._workshop_of(key, entry)
                for version in workshop.parent.glob("*"):
                    is_spent = any(version.glob("has-*")) and not (version / "content").exists()
                    if version != workshop or is_spent:
                        remove(version)
                needed += max(0, entry.size - RANGE_BYTES * len(list(workshop.glob("has-*"))))
        if needed > (free := shutil.disk_usage(self._workshop).free):
            raise InputError(
                f"A copy of {url} needs {amount(needed)}, but {self.folder.parent}/ has only "
                f"{amount(free)} free. Name a larger disk with data.cache=FOLDER, or for a command "
                "with XDG_CACHE_HOME. Or delete the copies in that folder."
            )

    def _fetch_range(self, key: str, entry: Entry, start: int) -> None:
        workshop = self._workshop_of(key, entry)
        content, receipt = workshop / "content", workshop / f"has-{start}"
        with self._lock(f"{key} {start}", kind="range"):
            # In this order, as the receipts go only after the file is in place.
            if not (receipt.exists() or self.has(key, entry)):
                stop = min(start + RANGE_BYTES, entry.size)
                workshop.mkdir(parents=True, exist_ok=True)
                with os.fdopen(os.open(content, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    self.store.copy_range(key, entry, start, stop, file)
                    file.flush()
                    os.fsync(file.fileno())
                receipt.touch()
        with self._lock(key):
            if len(list(workshop.glob("has-*"))) * RANGE_BYTES >= max(1, entry.size):
                if content.exists():
                    os.utime(content, (_stamp(entry), _stamp(entry)))
                    (self.folder / key).parent.mkdir(parents=True, exist_ok=True)
                    content.replace(self.folder / key)
                remove(workshop.parent)

    def _workshop_of(self, key: str, entry: Entry) -> Path:
        return self._workshop / f"{_digest(key):x}" / f"{_digest(entry.version):x}"

    @contextmanager
    def _lock(self, name: str, kind: str = "file") -> Iterator[None]:
        with (self._workshop / "locks" / f"{kind}-{_digest(name) % _LOCKS}").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
