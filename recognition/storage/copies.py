"""From a URL to a local path. All other code then reads ordinary files.

A set is copied whole. Of a run, only an outline is: its small files. Whoever needs one of its
large files asks for that with `fetched` or `read_bytes`, which do nothing for an ordinary path.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Protocol

from recognition.aliases import note_copy
from recognition.errors import InputError, PassingError
from recognition.files import cache_home
from recognition.storage.s3 import S3Store
from recognition.storage.staging import BucketCopy
from recognition.storage.store import Conflict, Entry
from recognition.storage.urls import Url, is_url, parse_url

_MOST_ATTEMPTS = 3
Chooser = Callable[[dict[str, Entry]], list[str]]  # from a folder's files to those to fetch


class Source(Protocol):
    """What a local folder is a copy of."""

    def fetch(self, key: str) -> bool:
        """Bring that file or folder up to date. Returns whether it exists."""

    def read(self, key: str) -> bytes | None: ...


@dataclass
class _Job:
    cache: Path | None
    patience: float
    buckets: dict[str, "_Bucket"] = field(default_factory=dict)
    whole: set[Path] = field(default_factory=set)  # copies that it has checked already


SOURCES: dict[Path, Source] = {}  # by the folder of their copy
_job: _Job | None = None


@contextmanager
def copying_to(cache: str | None = None, patience: float = 120) -> Iterator[None]:
    """For one job, in which each set is compared with its source only once."""
    global _job
    outer, _job = _job, _Job(Path(cache).expanduser() if cache else None, patience)
    try:
        yield
    finally:
        _job = outer


def cache_folder() -> Path:
    """It holds faces, so only its owner may enter it."""
    folder = ((_job and _job.cache) or cache_home()).resolve() / "remote"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


class _Bucket:
    def __init__(self, name: str) -> None:
        self.store = S3Store(Url(name, ""), _job.patience if _job else 120)
        self.copy = BucketCopy(self.store, cache_folder())
        SOURCES[self.copy.folder] = self
        note_copy(self.copy.folder, self.store.name)

    def fetch(self, key: str, choose: Chooser | None = None) -> bool:
        path = self.copy.folder / key
        if _job and not _job.whole.isdisjoint([path, *path.parents]):
            return path.exists()
        for _ in range(_MOST_ATTEMPTS):
            with suppress(Conflict):
                return self._fetch_as_listed(key, choose)
        raise PassingError(
            f"{path} keeps changing while it is fetched. Try again once nothing writes to it."
        )

    def _fetch_as_listed(self, key: str, choose: Chooser | None) -> bool:
        file = self.store.entry(key) if key else None
        entries = {key: file} if file else self.store.entries(key)
        chosen = entries
        if choose and not file:
            prefix = f"{key}/" if key else ""
            within = {name.removeprefix(prefix): entry for name, entry in entries.items()}
            chosen = {prefix + name: within[name] for name in choose(within)}
        self.copy.drop_others(key, entries)
        self.copy.fetch(chosen, key)
        if _job and entries and choose is None:
            _job.whole.add(self.copy.folder / key)
        return bool(entries)

    def read(self, key: str) -> bytes | None:
        found = self.store.read(key)
        return found[0] if found else None


def _bucket(name: str) -> _Bucket:
    buckets = _job.buckets if _job else {}
    if name not in buckets:
        buckets[name] = _Bucket(name)
    return buckets[name]


def local_path(place: str | os.PathLike[str]) -> Path:
    """The path itself, or for a URL that of a whole and current copy."""
    if not is_url(place):
        return Path(place).expanduser()
    url = parse_url(str(place))
    bucket = _bucket(url.bucket)
    # A path may go on into an archive, as faces.zip/train does.
    archives = (str(above) for above in PurePosixPath(url.key).parents if above.suffix)
    around = (key for key in archives if bucket.store.entry(key))
    if not (bucket.fetch(url.key) or any(map(bucket.fetch, around))):
        raise InputError(f"{place} does not exist. Check the URL.")
    return bucket.copy.folder / url.key


def outline(place: str, choose: Chooser) -> Path | None:
    """A copy of the file at a URL, or of some of the folder's files. None if there is neither."""
    url = parse_url(place)
    bucket = _bucket(url.bucket)
    return bucket.copy.folder / url.key if bucket.fetch(url.key, choose) else None


def _source_of(path: Path) -> tuple[Source, str] | None:
    for folder in (path, *path.parents) if SOURCES else ():
        if folder in SOURCES:
            return SOURCES[folder], "/".join(path.relative_to(folder).parts)
    return None


def is_copy(path: Path) -> bool:
    return _source_of(path) is not None


def fetched(path: Path) -> Path:
    """The same path. If it lies in a copy, that file or folder is now as its source has it."""
    if found := _source_of(path):
        found[0].fetch(found[1])
    return path


def read_bytes(path: Path) -> bytes:
    """In a copy, it is read from the source, and takes no room on this host's disk."""
    if (found := _source_of(path)) is None:
        return path.read_bytes()
    if (content := found[0].read(found[1])) is None:
        raise FileNotFoundError(path)
    return content
