"""A process's private working folder, whose files are kept in a store.

The store never has to rename, link or append. Each write names the version that it replaces, so a
job that wakes after another has taken over cannot overwrite what that one wrote.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from recognition.aliases import note_copy
from recognition.errors import PassingError
from recognition.files import is_partial, private_folder, stamp_of
from recognition.storage.copies import SOURCES, cache_folder
from recognition.storage.lease import Lease
from recognition.storage.store import Conflict, Store

_THREADS = 4
_MOST_CONFLICTS = 10


class Mirror:
    def __init__(self, store: Store, folder: Path, lease: Lease) -> None:
        self.store, self.folder, self._lease = store, folder, lease
        self._versions: dict[str, str] = {}  # of the stored files that this process knows of
        self._stamps: dict[str, list[int]] = {}  # of local files, when they equalled the stored
        self._to_delete: list[str] = []
        self._publishing = threading.Lock()

    @staticmethod
    @contextmanager
    def opened(store: Store, lease: Lease) -> Iterator["Mirror"]:
        name = store.name.rpartition("/")[2]  # W&B names a run after its folder.
        with private_folder(cache_folder() / "working" / name) as parent:
            (folder := parent / f"run/{name}").mkdir(parents=True)
            SOURCES[folder] = mirror = Mirror(store, folder, lease)
            note_copy(folder, store.name)
            try:
                yield mirror
            finally:
                del SOURCES[folder]

    def pull(self, choose: Callable[[Iterable[str]], list[str]]) -> None:
        """Learn what is stored, and fetch the chosen files."""
        self._versions = {key: entry.version for key, entry in self.store.entries().items()}
        with ThreadPoolExecutor(_THREADS) as pool:
            list(pool.map(self._fetch_file, choose(self._versions)))

    def keys_in(self, path: Path) -> list[str]:
        """Of the stored file at this path, or of those below it."""
        top = self.key(path)
        return [
            key
            for key in list(self._versions)
            if not top or key == top or key.startswith(f"{top}/")
        ]

    def key(self, path: Path) -> str:
        return "/".join(path.relative_to(self.folder).parts)

    def note_stored(self, paths: Iterable[Path]) -> None:
        """Other ranks have stored these."""
        for path in paths:
            self._versions.setdefault(self.key(path), "")

    def fetch(self, key: str) -> bool:
        for inner in self.keys_in(self.folder / key):
            if not (self.folder / inner).exists():
                self._fetch_file(inner)
        return (self.folder / key).exists()

    def read(self, key: str) -> bytes | None:
        found = self.store.read(key)
        return found[0] if found else None

    def send(self, file: Path, destination: Path) -> None:
        key = self.key(destination)
        for _ in range(_MOST_CONFLICTS):
            self._lease.check()
            try:
                self._versions[key] = self.store.write(key, file, self._versions.get(key) or None)
                return
            except Conflict:  # An answer was lost, or an earlier job's last write came late.
                present = self.store.entry(key)
                self._versions[key] = present.version if present else ""
        raise PassingError(
            f"Something else keeps changing {destination}. Stop that, and try again."
        )

    def delete_later(self, keys: Iterable[str]) -> None:
        """In this order, once `publish` has stored what takes their place."""
        self._to_delete += [key for key in keys if key not in self._to_delete]

    def publish(self, turn_of: Callable[[str], int | None]) -> None:
        """Store what has changed. A file waits for those of earlier turns; None leaves it out."""
        with self._publishing:
            doomed = list(self._to_delete)
            by_turn: dict[int, list[str]] = {}
            for key in self._changed():
                if (turn := turn_of(key)) is not None:
                    by_turn.setdefault(turn, []).append(key)
            for turn in sorted(by_turn):
                with ThreadPoolExecutor(_THREADS) as pool:
                    list(pool.map(self._send_changed, by_turn[turn]))
            self._delete(doomed)

    def publish_only(self, is_wanted: Callable[[str], bool]) -> None:
        with self._publishing:
            for key in filter(is_wanted, self._changed()):
                self._send_changed(key)

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            if not (self.folder / key).is_file():  # It may have been written anew.
                self._lease.check()
                self.store.delete([key])
                self._versions.pop(key, None)
                self._stamps.pop(key, None)
            self._to_delete.remove(key)

    def _changed(self) -> list[str]:
        files = {self.key(path): path for path in self.folder.rglob("*")}
        return [
            key
            for key, path in files.items()
            if path.is_file() and not path.is_symlink()
            if not any(is_partial(Path(part)) for part in key.split("/"))
            if self._stamps.get(key) != stamp_of(path)
        ]

    def _send_changed(self, key: str) -> None:
        path = self.folder / key
        stamp = stamp_of(path)
        try:
            self.send(path, path)
        except FileNotFoundError:
            if path.exists():
                raise
        self._stamps[key] = stamp

    def _fetch_file(self, key: str) -> None:
        if found := self.store.read(key):
            path = self.folder / key
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(found[0])
            self._versions[key], self._stamps[key] = found[1], stamp_of(path)
