"""A folder as a store, and the trial of what its file system can do."""

import fcntl
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from recognition.errors import InputError, is_full_disk
from recognition.files import flush_to_disk, partial_path, remove
from recognition.storage.store import Conflict, Entry

# These may pass the trial, and yet rename a folder file by file, or lock only on one host.
_BUCKET_MOUNTS = ("s3fs", "gcsfuse", "goofys", "geesefs", "blobfuse", "mountpoint-s3")


class MountStore:
    """It only creates, writes from start to end, and deletes. If it can, it also renames files."""

    is_struggling = False

    def __init__(self, folder: Path) -> None:
        self.name, self._folder = str(folder), folder

    def entries(self, folder: str = "") -> dict[str, Entry]:
        keys = (path.relative_to(self._folder) for path in (self._folder / folder).rglob("*"))
        found = {key.as_posix(): self.entry(key.as_posix()) for key in keys}
        return {key: entry for key, entry in found.items() if entry}

    def entry(self, key: str) -> Entry | None:
        path = self._folder / key
        with suppress(FileNotFoundError):
            if path.is_file() and not path.is_symlink():
                status = path.stat()
                return Entry(status.st_size, f"{status.st_size}-{status.st_mtime_ns}")
        return None

    def read(self, key: str) -> tuple[bytes, str] | None:
        with suppress(FileNotFoundError):
            content = (self._folder / key).read_bytes()
            if entry := self.entry(key):
                return content, entry.version
        return None

    def write(self, key: str, content: bytes | Path, replaces: str | None) -> str:
        path, present = self._folder / key, self.entry(key)
        if (present and present.version) != replaces:
            raise Conflict(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = partial_path(path)
        try:
            _write_new(unfinished, content)
            try:
                unfinished.replace(path)
            except OSError:  # Where files have no rename, each appears whole as it is closed.
                path.unlink(missing_ok=True)
                _write_new(path, content)
        finally:
            unfinished.unlink(missing_ok=True)
        written = self.entry(key)
        return written.version if written else ""

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            (self._folder / key).unlink(missing_ok=True)
            with suppress(OSError):
                for folder in Path(key).parents[:-1]:
                    (self._folder / folder).rmdir()


def _write_new(path: Path, content: bytes | Path) -> None:
    with path.open("xb") as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            with content.open("rb") as source:
                shutil.copyfileobj(source, file, 2**22)
        file.flush()
        os.fsync(file.fileno())


def _mount_type(folder: Path) -> str:
    around = [
        mount
        for mount in psutil.disk_partitions(all=True)
        if folder.is_relative_to(mount.mountpoint)
    ]
    nearest = max(around, key=lambda mount: len(mount.mountpoint), default=None)
    return f"{nearest.fstype} {nearest.device}" if nearest else ""


def is_like_a_disk(folder: Path) -> bool:
    """Whether a run can work in this folder directly. It refuses one that can lose a save."""
    kind = _mount_type(folder)
    if kind.startswith("fuse.rclone"):
        raise InputError(
            f"output_dir {folder} is on an rclone mount, which can report a file as saved before "
            "the bucket has it. Give the bucket's URL instead: output_dir=s3://BUCKET/PATH"
        )
    if kind.startswith("fuse") and any(name in kind for name in _BUCKET_MOUNTS):
        return False
    first, second = partial_path(folder / "trial"), partial_path(folder / "trial")
    try:
        first.mkdir(mode=0o700)
        for name in ("new", "old", "old"):
            with (first / name).open("a") as file:
                file.write("trial")
                with suppress(OSError):  # The lease does without.
                    fcntl.flock(file, fcntl.LOCK_EX)
        (first / "new").chmod(0o600)
        (first / "new").replace(first / "old")
        flush_to_disk(first / "old")
        flush_to_disk(first)
        first.rename(second)
    except OSError as error:
        if is_full_disk(error):
            raise
        return False
    finally:
        remove(first)
        remove(second)
    return True


def refusal(folder: Path, error: OSError) -> InputError:
    return InputError(
        f"output_dir {folder} cannot be written ({error.strerror}). A run must create and delete "
        "files there. Choose another folder. If this one is a mounted bucket, give its URL "
        "instead: output_dir=s3://BUCKET/PATH"
    )
