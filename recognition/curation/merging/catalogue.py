"""Knowing an image again after its set has been renamed, packed again or added to."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recognition.data.index.names import composed
from recognition.data.people import out_of_mix
from recognition.data.views import MixedDataset


class ImageKey(NamedTuple):
    content: int  # a digest of the image's bytes
    place: int  # a digest of its label and its file's name, which tells identical files apart
    is_unique: bool  # no other image had the same bytes


def short_digest(text: str) -> int:
    return zlib.crc32(composed(text).encode("utf-8", "backslashreplace"))


class Sources:
    """`typed` has the sets of `mix` as the user named them."""

    def __init__(self, mix: MixedDataset, typed: Sequence[str]) -> None:
        self.mix, self.typed = mix, typed
        self.starts = np.cumsum([0, *map(len, mix.parts)])

    def set_of(self, index: int) -> int:
        return int(self.starts.searchsorted(index, "right")) - 1

    def path(self, index: int) -> str:
        number = self.set_of(index)
        return self.mix.parts[number].image_name(index - int(self.starts[number]))

    def label(self, index: int) -> str:
        return out_of_mix(self.mix.class_names[int(self.mix.labels[index])])[1]


class Catalogue:
    """The keys of a merge's images, by position."""

    def __init__(self, contents: np.ndarray, places: np.ndarray) -> None:
        self.contents, self.places = contents, places
        self._order = np.argsort(contents, kind="stable")
        self._sorted = contents[self._order]
        _, groups, counts = np.unique(contents, return_inverse=True, return_counts=True)
        self._is_unique = counts[groups] == 1

    @staticmethod
    def of(sources: Sources, contents: np.ndarray) -> "Catalogue":
        names = (f"{sources.label(i)}/{sources.mix.origin(i)}" for i in range(len(contents)))
        places = np.fromiter(map(short_digest, names), np.uint32, len(contents))
        # Two sets can hold the very same file under the same name.
        order = np.lexsort((places, contents))
        is_repeat = (np.diff(contents[order]) == 0) & (np.diff(places[order]) == 0)
        for position in np.flatnonzero(is_repeat).tolist():
            places[order[position + 1]] = (int(places[order[position]]) + 1) % 2**32
        return Catalogue(np.array(contents), places)

    def key(self, index: int) -> ImageKey:
        return ImageKey(
            int(self.contents[index]), int(self.places[index]), bool(self._is_unique[index])
        )

    def find(self, key: ImageKey) -> list[int]:
        """Where the image is now. One of several identical files is known only by its place."""
        content = np.uint64(key.content)
        start, stop = (self._sorted.searchsorted(content, side) for side in ("left", "right"))
        same = self._order[start:stop]
        in_place = same[self.places[same] == key.place]
        return (in_place if len(in_place) or not key.is_unique else same).tolist()

    def positions_in(self, other: "Catalogue") -> np.ndarray:
        """For each image, that of one with the same bytes in `other`, or -1."""
        found = other._sorted.searchsorted(self.contents).clip(max=len(other._sorted) - 1)
        return np.where(other._sorted[found] == self.contents, other._order[found], -1)
