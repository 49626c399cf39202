"""Walking a folder on disk."""

import os
from collections.abc import Iterator
from pathlib import Path

from recognition.data.index.cache import Watch
from recognition.data.trees.paths import is_stray
from recognition.errors import InputError

# What `recognition data align` leaves beside the faces.
ALIGN_JOURNAL, ALIGN_UNFINISHED = ".align.sqlite", ".align-unfinished"
ALIGN_LANDMARKS, ALIGN_REVIEW, ALIGN_PAGE = "landmarks.txt", "review.csv", "review.html"
_ALIGN_REPORTS = (ALIGN_LANDMARKS, ALIGN_REVIEW)


def entries_of(folder: str) -> tuple[list[str], list[str]]:
    """The names of the files and of the folders directly in `folder`, sorted."""
    files: list[str] = []
    folders: list[str] = []
    has_journal = False
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                has_journal |= entry.name == ALIGN_JOURNAL
                if not is_stray(entry.name):
                    (folders if entry.is_dir() else files).append(entry.name)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}.") from error
    if has_journal:
        _check_aligned_whole(Path(folder))
        files = [name for name in files if name not in _ALIGN_REPORTS]
    return sorted(files), sorted(folders)


def files_below(
    folder: str, watch: Watch, prefix: str = "", above: tuple[str, ...] = ()
) -> Iterator[str]:
    """Relative paths: a folder's own files, and then those of each folder in it."""
    watch.add(folder)
    files, folders = entries_of(folder)
    if folders:
        real = os.path.realpath(folder)
        if real in above:  # a link back up the tree
            return
        above += (real,)
    yield from (prefix + name for name in files)
    for name in folders:
        yield from files_below(f"{folder}/{name}", watch, f"{prefix}{name}/", above)


def _check_aligned_whole(folder: Path) -> None:
    # The lists are written last, and the journal's log stays only if its job was killed.
    has_stopped = any(
        (folder / name).exists() for name in (ALIGN_UNFINISHED, f"{ALIGN_JOURNAL}-wal")
    )
    if has_stopped or not any((folder / name).exists() for name in (ALIGN_LANDMARKS, ALIGN_REVIEW)):
        raise InputError(
            f"`recognition data align` has not finished in {folder}, so faces are missing or are "
            "the wrong person's. Run that command again, and it carries on."
        )
