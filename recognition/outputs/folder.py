"""A folder that a command writes, one job at a time."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Self

from recognition.errors import InputError
from recognition.files import (
    flush_to_disk,
    is_partial,
    naming_failures,
    partial_path,
    remove,
    remove_abandoned,
    sha256_of,
    stamp_of,
)
from recognition.outputs.earlier import written_earlier
from recognition.outputs.record import RECORD_FILE, line_of, read_record, write_record, writer_of

LOCK_FILE = ".recognition-writing"
_WORKSHOP = "output"
_LARGE_BYTES = 2**26
# A rerun may lose this share of its output unasked, or so few images that no share means much.
_BEARABLE_SHARE, _BEARABLE_COUNT = 1 / 5, 2


class OutputFolder:
    """The files of `command` in a folder, which may also hold the user's and other commands'."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.command = path, command
        self._expected: dict[str, str] = {}
        self._is_logged = False  # whether this job has written the record yet
        self._read()

    def _read(self) -> None:
        self._record = read_record(self.path)
        self._files = self._record[self.command]
        if not self._files:
            earlier = written_earlier(self.path, self.command)
            self.adopt(name for name in earlier if not writer_of(self.path.absolute() / name))

    @property
    def names(self) -> Collection[str]:
        return self._files.keys()

    @property
    def is_empty(self) -> bool:
        ours = (RECORD_FILE, LOCK_FILE)
        return all(is_partial(path) or path.name in ours for path in self.path.glob("*"))

    def adopt(self, names: Iterable[str]) -> None:
        """Take these files for the command's own, as they are now."""
        self._files |= {name: [_checksum(self.path / name)] for name in names}

    def expect(self, name: str) -> None:
        """Let this job replace a file as it is now. If it does not, the record stays as it was."""
        self._expected[name] = _checksum(self.path / name)

    def is_free(self, name: str) -> bool:
        """Whether writing this file would destroy nothing but the command's own work."""
        path = self.path / name
        if not os.path.lexists(path):
            return all(above.is_dir() or not os.path.lexists(above) for above in path.parents)
        checksums = [*self._files.get(name, ()), *filter(None, [self._expected.get(name)])]
        if not checksums or path.is_symlink() or not path.is_file():
            return False
        # A power cut can leave a file empty.
        return not path.stat().st_size or _checksum(path) in checksums

    def check_free(self, names: Iterable[str]) -> None:
        for name in names:
            if self.is_free(name):
                continue
            cause = "is not this command's file"
            if name in self._files:
                cause = "has been changed since this command wrote it"
            raise InputError(
                f"{self.path / name} {cause}, "
                "so it is not replaced. Check the order of the arguments, write elsewhere, or "
                "move it away."
            )

    def check_replaceable(self, names: Collection[str]) -> None:
        """Before `replacing` with these files. A folder of the user's among them is in the way."""
        self.check_free(names)
        own_folders = {name.partition("/")[0] for name in self._files}
        for folder in {name.partition("/")[0] for name in names if "/" in name} - own_folders:
            if any((self.path / folder).glob("*")):
                self.check_free([folder])

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Only within this may the folder be changed. One that stays empty is not left behind."""
        missing = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            with naming_failures(self.path), _locked(self.path):
                if read_record(self.path)[self.command] or not self._files:
                    self._read()  # Another job may have written since.
                for workshop in self.path.glob(f".partial-????????-{_WORKSHOP}"):
                    remove(workshop)
                remove_abandoned(self.path, RECORD_FILE)
                remove_abandoned(self.path.parent, self.path.name)
                try:
                    yield self
                finally:
                    if self._is_logged:
                        write_record(self.path, self._record)
        finally:
            with suppress(OSError):
                for folder in missing:
                    folder.rmdir()

    def write(self, name: str, content: bytes) -> bool:
        """Returns False if the user's file is in that place. It does not wait for the disk."""
        if not self.is_free(name):
            return False
        made = partial_path(self.path / _WORKSHOP)
        try:
            made.write_bytes(content)
            self._move_in({name: made}, {name: hashlib.sha256(content).hexdigest()})
        finally:
            made.unlink(missing_ok=True)
        return True

    def remove(self, name: str) -> bool:
        """Returns False if the file stays, as the user's. Folders that it leaves empty go too."""
        path = self.path / name
        if os.path.lexists(path):
            if not self.is_free(name):
                return False
            path.unlink()
        if self._files.pop(name, None):
            self._log({})
            with suppress(OSError):
                for folder in Path(name).parents[:-1]:
                    (self.path / folder).rmdir()
        return True

    @contextmanager
    def replacing(self, names: Collection[str] | None = None) -> Iterator[Path]:
        """Yield an empty folder. On success its files replace the command's, or those `names`."""
        workshop = partial_path(self.path / _WORKSHOP)
        workshop.mkdir()
        try:
            yield workshop
            paths = sorted(path for path in workshop.rglob("*") if path.is_file())
            made = {path.relative_to(workshop).as_posix(): path for path in paths}
            self.check_replaceable(made)
            for name, path in made.items():
                if (self.path / name).exists():
                    shutil.copymode(self.path / name, path)
                flush_to_disk(path)
            checksums = {name: sha256_of(path) for name, path in made.items()}
            # All the old go before any new one comes, so that the two are never seen mixed.
            for name in sorted(self._files if names is None else names, reverse=True):
                self.remove(name)
            self._move_in(made, checksums)
            flush_to_disk(self.path)
        finally:
            remove(workshop)

    def _move_in(self, made: dict[str, Path], checksums: dict[str, str]) -> None:
        self._log(checksums)
        for name, path in made.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            path.replace(self.path / name)
            self._files[name] = [checksums[name]]

    def save(self) -> None:
        """Write the record now, with the files that were adopted."""
        write_record(self.path, self._record)
        self._is_logged = True

    def _log(self, checksums: dict[str, str]) -> None:
        for name, checksum in checksums.items():
            self._files.setdefault(name, []).append(checksum)
        if not (self._is_logged and (self.path / RECORD_FILE).exists()):
            self.save()
            return
        with (self.path / RECORD_FILE).open("a", encoding="ascii") as file:
            file.writelines(line_of(self.command, *item) for item in checksums.items())


@contextmanager
def replacing_folder(path: Path, command: str) -> Iterator[Path]:
    """Yield an empty folder, whose files replace all that `command` has written in `path`."""
    with OutputFolder(path, command).claimed() as folder, folder.replacing() as workshop:
        yield workshop


def check_loss(lost: int, total: int, folder: Path, example: str) -> None:
    """A source that is offline looks just like one that has been emptied."""
    if lost > max(_BEARABLE_COUNT, _BEARABLE_SHARE * total):
        raise InputError(
            f"This would remove {lost:,} of the {total:,} images in {folder}, such as {example}. "
            "They are all still there. Check that every source is in place and readable, and run "
            "this again. If they should go, add --overwrite."
        )


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / LOCK_FILE
    busy = InputError(f"Another job is writing {folder}. Wait for it, or write elsewhere.")
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        except OSError:
            pass  # Some file systems have no locks.
        # The job before this one deletes the file as it leaves, and a third may have made another.
        if not (path.exists() and os.path.samestat(os.fstat(lock.fileno()), path.stat())):
            raise busy
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def _checksum(path: Path) -> str:
    stamp = stamp_of(path)
    return _of_large(path, tuple(stamp)) if stamp[0] > _LARGE_BYTES else sha256_of(path)


@lru_cache(maxsize=16)
def _of_large(path: Path, stamp: tuple[int, ...]) -> str:
    """A packed set is checked before the work and again after it, but read only once."""
    return sha256_of(path)
