"""Which line of a file is about which image of a set.

Names are held as 64-bit hashes, so that tens of millions of them fit in memory.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice

import numpy as np

from recognition.data.dataset import ImageSet
from recognition.data.images import has_image_suffix
from recognition.data.index.names import LazyNames, composed
from recognition.data.text.paths import leading_path, portable_path
from recognition.data.text.tables import RowTest
from recognition.errors import InputError

_SEVERAL = -2
_AT_ONCE = 1024


def name_keys(names: Iterable[str]) -> np.ndarray:
    return np.fromiter(map(hash, map(composed, names)), np.int64)


class KeyIndex:
    """Finds the place of a key: its position, or what `places` has there. It sorts `keys`."""

    def __init__(self, keys: np.ndarray, places: np.ndarray | None = None) -> None:
        order = np.argsort(keys, kind="stable").astype(np.int32)
        keys.sort()
        self._keys, self._places = keys, order if places is None else places[order]

    def find(self, keys: np.ndarray, several: int | None = None) -> np.ndarray:
        """-1 for a key that is absent. For a repeated one: `several`, or else its first place."""
        if not len(self._keys):
            return np.full(len(keys), -1, np.int32)
        start = self._keys.searchsorted(keys)
        count = self._keys.searchsorted(keys, "right") - start
        places = np.where(count > 0, self._places.take(start, mode="clip"), -1)
        return places if several is None else np.where(count > 1, several, places)

    def firsts(self) -> np.ndarray:
        """For each position, whether its key stands at no earlier one."""
        is_first = np.ones(len(self._keys), bool)
        is_first[self._places[1:][self._keys[1:] == self._keys[:-1]]] = False
        return is_first


def match_images(images: ImageSet, listed: Iterable[str], source: object) -> np.ndarray:
    """`match_names` for a set's images. Packed ones go by their keys, or by their former paths."""
    current, former = (LazyNames(len(images), name) for name in (images.image_name, images.origin))
    if _is_key(current[0]) and not _is_key(former[0]) and not _is_key(next(iter(listed))):
        return match_names(former, listed, source)  # The key 7 has nothing to do with ann/7.jpg.
    places = match_names(current, listed, source)
    if places.max() < 0 and current[0] != former[0]:
        return match_names(former, listed, source)
    return places


def match_names(names: Sequence[str], listed: Iterable[str], source: object) -> np.ndarray:
    """For each of `names`, its first place in `listed`, or -1. `listed` may be read twice.

    Names match if they are equal. If most are not, the file names its images in another way: then
    suffixes do not count, and one path may be the end of the other.
    """
    index, found = KeyIndex(name_keys(listed)), np.empty(len(names), np.int32)
    for start in range(0, len(names), _AT_ONCE):
        found[start : start + _AT_ONCE] = index.find(name_keys(names[start : start + _AT_ONCE]))
    is_first = index.firsts()
    del index
    if 2 * np.count_nonzero(found >= 0) < min(len(names), int(is_first.sum())):
        _match_ends(names, listed, is_first, found, source)
    return found


def _match_ends(
    names: Sequence[str],
    listed: Iterable[str],
    is_first: np.ndarray,
    found: np.ndarray,
    source: object,
) -> None:
    depths = {next(_ends(name)).count("/") for name in names}
    tables = [(array("q"), array("i")), (array("q"), array("i"))]
    for place, name in enumerate(listed):
        for number, end in enumerate(_ends(name) if is_first[place] else ()):
            if not number or end.count("/") in depths:
                keys, places = tables[number > 0]
                keys.append(hash(end))
                places.append(place)
    ends, whole = (KeyIndex(*map(np.asarray, tables.pop())) for _ in range(2))
    claims = np.full(len(is_first), -1, np.int32)
    for start in range(0, len(names), _AT_ONCE):
        indices = (start + np.flatnonzero(found[start : start + _AT_ONCE] < 0)).tolist()
        all_tails = [list(_ends(names[index])) for index in indices]
        tail_keys = name_keys(chain.from_iterable(all_tails))
        as_whole = iter(whole.find(tail_keys, _SEVERAL).tolist())
        as_end = ends.find(name_keys(tails[0] for tails in all_tails), _SEVERAL).tolist()
        for index, tails, longer in zip(indices, all_tails, as_end, strict=True):
            same, *shorter = islice(as_whole, len(tails))
            place = next((place for place in (same, longer, *shorter) if place != -1), -1)
            if place == _SEVERAL:
                raise InputError(
                    f"Several lines of {source} could be about {names[index]!r}. Name its images "
                    "as the set does."
                )
            if place >= 0 and claims[place] >= 0 and names[claims[place]] != names[index]:
                raise InputError(
                    f"{next(islice(listed, place, None))!r} in {source} could be "
                    f"{names[claims[place]]!r} or {names[index]!r}. Give it the set's name."
                )
            if place >= 0:
                claims[place], found[index] = index, place


def starts_with_image_of(images: ImageSet) -> RowTest:
    """Tells a row about an image whose name starts with "#" from a comment."""

    @cache
    def marked() -> set[str]:
        names = (name(i) for i in range(len(images)) for name in (images.image_name, images.origin))
        return {end for name in names if "#" in name for end in _ends(name)}

    def test(fields: Sequence[str]) -> bool:
        name = portable_path(leading_path(fields))
        is_path = name.startswith("#") and (has_image_suffix(name) or "/" in name)
        return is_path and next(_ends(name)) in marked()

    return test


def _is_key(name: str) -> bool:
    return name.rpartition("/")[2].isdigit()


def _ends(name: str) -> Iterator[str]:
    """Without its suffix: the path, and then the path without one more folder each time."""
    name = composed(name).replace("\\", "/")
    stem = name.rpartition(".")[0] if has_image_suffix(name) else name
    parts = [part for part in stem.split("/") if part not in ("", ".", "..")] or [stem]
    return ("/".join(parts[start:]) for start in range(len(parts)))
