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
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from filelock import FileLock

from recognition.data.index.names import NamePacker, PackedNames
from recognition.files import atomic_path, cache_home, remove, stamp_of

logger = logging.getLogger(__name__)
CACHE_VERSION = 1
_CLOCK_TICK_SECONDS = 0.02
_KEPT_SECONDS = 7 * 24 * 3600


@dataclass
class Index:
    arrays: dict[str, np.ndarray]
    warnings: list[str] = field(default_factory=list)  # given again at every open
    digest: str = ""  # of the arrays
    reading: dict[str, Any] | None = None  # how a text file was read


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


def cached_index(
    kind: str, source: Path, build: Callable[[Watch], Index], method: str = ""
) -> Index:
    """The stored index of `source` if it is up to date, else the one that `build` makes.

    Only one that was built by the same `method` counts: change it when a reader is corrected.
    """
    # Stored file names hold only for the locale that decoded them.
    key = f"{sys.getfilesystemencoding()}:{source}" + (f"\0{method!a}" if method else "")
    family = cache_folder() / f"{kind}-{_digest(key)}"
    # Hosts that share the cache may each have a copy of their own at this path.
    entry = family.with_name(f"{family.name}-{_digest(str(stamp_of(source)))}")
    # Earlier releases kept one entry, under the family's name.
    index = _load_if_fresh(entry) or _load_if_fresh(family)
    if index is None:
        with ExitStack() as stack:
            with suppress(OSError):  # Without locks the work is merely done twice.
                stack.enter_context(FileLock(entry.with_suffix(".lock"), fallback_to_soft=False))
            index = _load_if_fresh(entry) or _build_and_store(entry, source, build)
    for warning in index.warnings:
        logger.warning(warning)
    return index


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]


def _build_and_store(entry: Path, source: Path, build: Callable[[Watch], Index]) -> Index:
    watch = Watch()
    index = build(watch)
    digest = hashlib.sha256()
    for _, values in sorted(index.arrays.items()):
        digest.update(np.ascontiguousarray(values).data)
    index.digest = digest.hexdigest()
    arrays = index.arrays | watch.arrays()
    manifest = {
        "version": CACHE_VERSION,
        "source": str(source),
        "arrays": list(arrays),
        "warnings": index.warnings,
        "digest": index.digest,
        "reading": index.reading,
        "host": socket.gethostname(),
        "inode": source.stat().st_ino,
    }
    try:
        with atomic_path(entry) as partial:
            partial.mkdir()
            for name, values in arrays.items():
                np.save(partial / f"{name}.npy", values)
            (partial / "index.json").write_text(json.dumps(manifest))
            remove(entry)
    except OSError as error:
        logger.warning(
            f"The index of {source} cannot be cached in {entry.parent} ({error.strerror}), so "
            "every process builds its own. Set XDG_CACHE_HOME to a folder that can be written."
        )
        return index
    _remove_earlier(entry, manifest)
    return load_entry(entry) or index


def _remove_earlier(entry: Path, manifest: dict[str, Any]) -> None:
    """This host's entries for the same file, or a week old. Another host's may be in use."""
    for other in entry.parent.glob(f"{entry.name.rpartition('-')[0]}-*/index.json"):
        with suppress(OSError, ValueError, KeyError, TypeError):
            earlier = json.loads(other.read_bytes())
            is_old = time.time() - other.stat().st_mtime > _KEPT_SECONDS
            is_own = earlier["host"] == manifest["host"] and other.parent != entry
            if is_own and (is_old or earlier["inode"] == manifest["inode"]):
                remove(other.parent)
                remove(other.parent.with_suffix(".lock"))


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
        return Index(arrays, manifest["warnings"], manifest["digest"], manifest.get("reading"))
    except (OSError, EOFError, ValueError, KeyError, TypeError, TokenError):
        return None


def _load_if_fresh(entry: Path) -> Index | None:
    index = load_entry(entry)
    if index is None:
        return None
    watched = zip(PackedNames(index.arrays, "watched"), index.arrays["watched_stamps"], strict=True)
    return index if all(stamp_of(path) == stamp.tolist() for path, stamp in watched) else None
