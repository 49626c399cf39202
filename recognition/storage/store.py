"""What a run needs of its storage: to list, read, write and delete whole files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol


class Entry(NamedTuple):
    size: int
    version: str  # It changes when the file does.


class Conflict(Exception):
    """The file is not in the version that the caller expected."""


class Store(Protocol):
    """A key is a path below the store's own folder, with / between its parts."""

    name: str  # the URL or the path

    @property
    def is_struggling(self) -> bool:
        """Whether a request has failed, and is being tried again."""

    def entries(self, folder: str = "") -> dict[str, Entry]:
        """All files below `folder`, by key."""

    def entry(self, key: str) -> Entry | None: ...

    def read(self, key: str) -> tuple[bytes, str] | None:
        """The file's content and its version, or None if there is no such file."""

    def write(self, key: str, content: bytes | Path, replaces: str | None) -> str:
        """Returns the new version. `replaces` is the present one, or None for a new file."""

    def delete(self, keys: Sequence[str]) -> None: ...
