"""Indexes of data sets: built once, kept in the user's cache folder, and memory-mapped.

An entry is a folder of .npy files and `index.json`. Nothing is written beside the data.
"""

import hashlib
import json
import logging
import os
import socket
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from filelock import FileLock

from recognition.data.index.names import NamePacker, PackedNames
from recognition.files import atomic_path, cache_home, remove, remove_abandoned, stamp_of

logger = logging.getLogger(__name__)
CACHE_VERSION = 1
_CLOCK_TICK_SECONDS = 0.02
_FOREIGN_SECONDS = 30 * 24 * 3600  # longer than another host's job will have its entry open
_keeps = ContextVar("keeps", default=True)


@dataclass
class Index:
    arrays: dict[str, np.ndarray]
    warnings: list[str] = field(default_factory=list)  # given again at every open
    digest: str = ""  # of the arrays, unless the builder gives one
    facts: dict[str, Any] = field(default_factory=dict)  # anything else that JSON can hold


class Watch:
    """The files and folders that an index was built from. A change to one makes it stale."""

    def __init__(self) -> None:
        self._paths = NamePacker()
        self._stamps = array("q")

    def add(self, path: Path | str) -> None:
        """Call this before reading `path`, which need not exist."""
        stamp = stamp_of(path)
        # A second change within one tick of the file system's clock would leave no trace.
        if 0 <= time.time() - stamp[-1] / 1e9 < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS)
        self._paths.append(str(path))
        self._stamps.extend(stamp)

    def arrays(self) -> dict[str, np.ndarray]:
        stamps = np.frombuffer(self._stamps, np.int64).reshape(-1, 3)
        return {"watched_stamps": stamps, **self._paths.arrays("watched")}


def cache_folder() -> Path:
    return cache_home() / f"indexes-v{CACHE_VERSION}"


@contextmanager
def uncached(*sources: Path) -> Iterator[None]:
    """Keep no index of what is opened meanwhile, and none from before of these sources."""
    _remove_outdated(*sources)
    token = _keeps.set(False)
    try:
        yield
    finally:
        _keeps.reset(token)


def cached_index(
    kind: str,
    source: Path,
    build: Callable[[Watch], Index],
    method: str = "",
    expected: dict[str, Any] | None = None,
) -> Index:
    """The stored index of `source` if it is up to date, else the one that `build` makes.

    Only one that was built by the same `method` counts: change it when a reader is corrected.
    It must also have the `expected` facts.
    """
    # Stored file names hold only for the locale that decoded them.
    key = f"{sys.getfilesystemencoding()}:{source}" + (f"\0{method!a}" if method else "")
    # Hosts that share the cache may each have a copy of their own at this path.
    entry = cache_folder() / f"{kind}-{_digest(key)}-{_version_of(source)}"
    _remove_outdated()
    index = _load_if_fresh(entry, expected or {}) if _keeps.get() else _with_digest(build(Watch()))
    if index is None:
        with ExitStack() as stack:
            with suppress(OSError):  # Without locks the work is merely done twice.
                stack.enter_context(FileLock(entry.with_suffix(".lock"), fallback_to_soft=False))
            index = _load_if_fresh(entry, expected or {}) or _build_and_store(entry, source, build)
    for warning in index.warnings:
        logger.warning(warning)
    return index


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _version_of(source: Path) -> str:
    return _digest(str(stamp_of(source)))


def digest_of(arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for _, values in sorted(arrays.items()):
        digest.update(np.ascontiguousarray(values).reshape(-1).data)
    return digest.hexdigest()


def _with_digest(index: Index) -> Index:
    index.digest = index.digest or digest_of(index.arrays)
    return index


def _build_and_store(entry: Path, source: Path, build: Callable[[Watch], Index]) -> Index:
    index = _with_digest(build(watch := Watch()))
    arrays = index.arrays | watch.arrays()
    manifest = {
        "version": CACHE_VERSION,
        "source": str(source),
        "arrays": list(arrays),
        "warnings": index.warnings,
        "digest": index.digest,
        "facts": index.facts,
        "host": socket.gethostname(),
        "inode": source.stat().st_ino,
    }
    try:
        remove(entry)
        entry.parent.chmod(0o700)  # Indexes hold people's names.
        with atomic_path(entry) as partial:
            partial.mkdir()
            for name, values in arrays.items():
                np.save(partial / f"{name}.npy", values)
            (partial / "index.json").write_text(json.dumps(manifest))
    except OSError as error:
        logger.warning(
            f"The index of {source} cannot be cached in {entry.parent} ({error.strerror}), so "
            "every process builds its own. Set XDG_CACHE_HOME to a folder that can be written."
        )
        return index
    return load_entry(entry) or index


def _remove_outdated(*unwanted: Path) -> None:
    """Names must not outlive their set: remove the entries of what is gone or has changed."""
    remove(cache_home() / "galleries-v1")
    remove_abandoned(cache_folder())
    for file in list(cache_folder().glob("[!.]*/index.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            manifest, entry = json.loads(file.read_bytes()), file.parent
            source = Path(manifest["source"])
            if entry.name.endswith(_version_of(source)) and source not in unwanted:
                continue
            is_here = manifest.get("host") in (None, socket.gethostname())
            # Containers can share a name, and each have a copy of their own.
            is_twin = source.exists() and manifest.get("inode") not in (None, source.stat().st_ino)
            if (is_here and not is_twin) or time.time() - file.stat().st_mtime > _FOREIGN_SECONDS:
                remove(entry)
                remove(entry.with_suffix(".lock"))


def load_entry(entry: Path) -> Index | None:
    """None if the entry is absent, damaged or of another version."""
    try:
        manifest = json.loads((entry / "index.json").read_bytes())
        if manifest["version"] != CACHE_VERSION:
            return None
        arrays = {
            name: np.asarray(np.load(entry / f"{name}.npy", mmap_mode="r"))
            for name in manifest["arrays"]
        }
        return Index(arrays, manifest["warnings"], manifest["digest"], manifest["facts"])
    except (OSError, EOFError, ValueError, KeyError, TypeError, TokenError):
        return None


def _load_if_fresh(entry: Path, expected: dict[str, Any]) -> Index | None:
    index = load_entry(entry)
    if index is None or any(index.facts.get(key) != value for key, value in expected.items()):
        return None
    watched = zip(PackedNames(index.arrays, "watched"), index.arrays["watched_stamps"], strict=True)
    return index if all(stamp_of(path) == stamp.tolist() for path, stamp in watched) else None
