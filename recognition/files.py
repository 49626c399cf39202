"""Writing files and folders so that a reader sees the old version or the new, never a part."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from recognition.errors import is_full_disk

_PARTIAL, _LOCK = ".partial-", "lock"


def flush_to_disk(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path: Path | str) -> list[int]:
    """Numbers that change when the file or folder does."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of millions of folders is slow)
    except OSError:
        return [-1, -1, -1]
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()


@contextmanager
def naming_failures(path: Path) -> Iterator[None]:
    """The error of a failed write names no file, or one of a temporary name."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error) or _PARTIAL in str(error.filename):
            raise type(error)(error.errno, error.strerror, str(path)) from error
        raise


def partial_path(destination: Path) -> Path:
    return destination.with_name(f"{_PARTIAL}{os.urandom(4).hex()}-{destination.name}")


def is_partial(path: Path) -> bool:
    return path.name.startswith(_PARTIAL)


def remove_abandoned(folder: Path, name: str | None = None) -> None:
    """Delete the unfinished files of killed jobs. A living job holds a lock in its own.

    In a folder that is not ours alone, those that never had a lock must end in `name`.
    """
    for path in folder.glob(f"{_PARTIAL}{'[0-9a-f]' * 8}-*"):
        with suppress(OSError), ExitStack() as stack:
            if path.is_dir() and {entry.name for entry in path.iterdir()} <= {_LOCK}:
                continue  # It holds nothing, and its job may be about to lock it.
            if (path / _LOCK).exists():
                lock = stack.enter_context((path / _LOCK).open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            elif name not in (None, path.name.split("-", 2)[2]):
                continue
            remove(path)


@contextmanager
def private_folder(beside: Path) -> Iterator[Path]:
    """It is deleted afterwards, or if this job is killed, by the next that asks for one there."""
    folder = partial_path(beside)
    folder.parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder.parent, beside.name)
    with ExitStack() as stack:
        stack.callback(remove, folder)
        folder.mkdir(mode=0o700)
        lock = stack.enter_context((folder / _LOCK).open("a"))
        with suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


@contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield an unused path at which to make a file or folder; it becomes `destination` on success.

    An existing file is replaced, and its permissions stay. So is an existing folder, whole: this is
    for folders that are ours alone. For others, see `recognition.outputs`.
    """
    with naming_failures(destination), private_folder(destination) as workshop:
        yield (made := workshop / f"new{destination.suffix}")
        for path in [*made.rglob("*"), made]:
            flush_to_disk(path)
        if destination.is_file():
            shutil.copymode(destination, made)
        elif made.is_dir() and destination.is_dir():
            destination.rename(workshop / "old")
        made.replace(destination)
        flush_to_disk(workshop.parent)


def write_text_atomically(destination: Path, text: str) -> None:
    with atomic_path(destination) as partial:
        partial.write_text(text, encoding="utf-8")


def cache_home() -> Path:
    """Where anything that can be rebuilt is kept."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "recognition")
