"""Sequences of strings that stay small at tens of millions, and that forked workers share."""

import re
import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np

_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,100}")


class LazyNames(Sequence[str]):
    """Names that are made when asked for."""

    def __init__(self, count: int, name_at: Callable[[int], str]) -> None:
        self._count = count
        self._name_at = name_at

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._count)[index]
        if isinstance(chosen, range):
            return [self._name_at(position) for position in chosen]
        return self._name_at(chosen)

    def __iter__(self) -> Iterator[str]:
        return map(self._name_at, range(self._count))


class NamePacker:
    """Collects names as one run of UTF-8 bytes and the position at which each ends."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._text = bytearray()
        self._ends = array("q")
        for name in names:
            self.append(name)

    def __len__(self) -> int:
        return len(self._ends)

    def append(self, name: str) -> None:
        self._text += name.encode("utf-8", "surrogatepass")
        self._ends.append(len(self._text))

    def arrays(self, key: str) -> dict[str, np.ndarray]:
        return {
            f"{key}_text": np.frombuffer(self._text, np.uint8),
            f"{key}_ends": np.frombuffer(self._ends, np.int64),
        }

    def names(self) -> "PackedNames":
        return PackedNames(self.arrays("names"), "names")


class PackedNames(LazyNames):
    """The names that `NamePacker.arrays(key)` holds."""

    def __init__(self, arrays: dict[str, np.ndarray], key: str) -> None:
        self._text, self._ends = arrays[f"{key}_text"], arrays[f"{key}_ends"]
        super().__init__(len(self._ends), self._decode)

    def _decode(self, index: int) -> str:
        start = self._ends[index - 1] if index else 0
        return self._text[start : self._ends[index]].tobytes().decode("utf-8", "surrogatepass")


def in_class_order(labels: Iterable[str]) -> list[str]:
    """Ascending by value if all labels are whole numbers, else by code point."""
    ordered = sorted(labels)
    return sorted(ordered, key=int) if all(map(_WHOLE_NUMBER.fullmatch, ordered)) else ordered


def composed(name: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", name)


def spelling_doubt(names: Sequence[str]) -> str | None:
    """Why some of these distinct names look like slips of typing, if they do."""
    words = [name for name in names if not _WHOLE_NUMBER.fullmatch(name)]
    if 0 < len(words) < len(names) / 2:
        return f"most are numbers, but {words[0]!r} is not"
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".").lstrip("#0")
        if seen.setdefault(plain, name) != name:
            return f"{seen[plain]!r} and {name!r} look alike but are kept apart"
    return None


def label_doubt(arrays: dict[str, np.ndarray], source: object) -> list[str]:
    """A warning, if the `classes` of an index seem not to be the people of its `images`."""
    images, classes = PackedNames(arrays, "images"), list(PackedNames(arrays, "classes"))
    doubt = spelling_doubt(classes)
    if len(classes) == 1 < len(images):
        doubt = f"every image has the label {classes[0]!r}"
    elif len(classes) == len(images):
        folders = {name.rpartition("/")[0] for name in images}
        if 1 < len(folders) < len(images):
            doubt = "no two images share one, not even in one folder, so they may be row numbers"
    return [f"Check the labels in {source}: {doubt}."] if doubt else []


class LabelCollector:
    """Collects a raw label per image, then numbers the distinct ones in class order."""

    def __init__(self) -> None:
        self._arrival: dict[str, int] = {}
        self._labels = array("i")

    def append(self, label: str) -> None:
        self._labels.append(self._arrival.setdefault(label, len(self._arrival)))

    def arrays(self) -> dict[str, np.ndarray]:
        names = in_class_order(self._arrival)
        classes = np.empty(len(names), np.int32)
        classes[[self._arrival[name] for name in names]] = np.arange(len(names))
        labels = classes[np.frombuffer(self._labels, np.int32)]
        return {"labels": labels, **NamePacker(names).arrays("classes")}
