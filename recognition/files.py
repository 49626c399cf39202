"""Writing files and folders so that a reader sees the old version or the new, never a part."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recognition.errors import InputError, is_full_disk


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
        path.unlink(missing_ok=True)


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    """The error of a failed write names no file."""
    try:
        yield
    except OSError as error:
        if is_full_disk(error):
            error.filename = str(path)
        raise


def partial_path(destination: Path) -> Path:
    return destination.with_name(f".partial-{os.urandom(4).hex()}-{destination.name}")


@contextmanager
def atomic_path(destination: Path) -> Iterator[Path]:
    """Yield an unused path at which to make a file or folder; it becomes `destination` on success.

    An existing file is replaced. An existing folder must be empty.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(destination)
    try:
        with naming_a_full_disk(destination):
            yield partial
            for path in [*(partial.rglob("*") if partial.is_dir() else []), partial]:
                flush_to_disk(path)
        partial.replace(destination)
        flush_to_disk(destination.parent)
    finally:
        remove(partial)


def check_new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Name a new folder.")


def write_text_atomically(destination: Path, text: str) -> None:
    with atomic_path(destination) as partial:
        partial.write_text(text, encoding="utf-8")


def cache_home() -> Path:
    """Where anything that can be rebuilt is kept."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(home, "recognition")
