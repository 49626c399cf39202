"""Reports, which a command writes again unasked as long as nobody has changed them.

A JSON or CSV file has no room for a mark that its readers would pass over. So a report's mark is an
empty file in the cache, named by its checksum. Without that, replacing it takes --overwrite.
"""

from contextlib import suppress
from pathlib import Path

from recognition.files import atomic_path, cache_home, sha256_of


def write_report(path: Path, text: str) -> None:
    with atomic_path(path) as made:
        made.write_bytes(text.encode("utf-8", "backslashreplace"))
        with suppress(OSError):
            mark = _mark_of(made)
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def is_our_report(path: Path) -> bool:
    return _mark_of(path).exists()


def _mark_of(path: Path) -> Path:
    return cache_home() / "reports" / sha256_of(path)
