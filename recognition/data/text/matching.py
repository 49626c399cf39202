"""Which line of a file is about which image of a set."""

from collections.abc import Iterator, Sequence

import numpy as np

from recognition.data.images import is_image_name
from recognition.data.index.names import composed
from recognition.errors import InputError

_SEVERAL = -2


def match_names(names: Sequence[str], listed: Sequence[str], source: object) -> np.ndarray:
    """For each of `names`, its place in `listed`, or -1.

    Names match if they are equal. If most are not, the file names its images in another way: then
    suffixes do not count, and one path may be the end of the other.
    """
    places = {composed(name): place for place, name in enumerate(listed)}
    found = np.fromiter((places.get(composed(name), -1) for name in names), np.int64, len(names))
    if 2 * np.count_nonzero(found >= 0) >= min(len(names), len(listed)):
        return found
    whole: dict[str, int] = {}
    ends: dict[str, int] = {}
    for name, place in places.items():
        for number, end in enumerate(_ends(name)):
            table = ends if number else whole
            table[end] = _SEVERAL if end in table else place
    claims: dict[int, str] = {}
    for index in np.flatnonzero(found < 0).tolist():
        own = list(_ends(composed(names[index])))
        matches = [whole.get(own[0]), ends.get(own[0]), *map(whole.get, own[1:])]
        place = next((place for place in matches if place is not None), -1)
        if place == _SEVERAL:
            raise InputError(
                f"Several lines of {source} could be about {names[index]!r}. Name its images as "
                "the set does."
            )
        if place >= 0 and claims.setdefault(place, names[index]) != names[index]:
            raise InputError(
                f"{listed[place]!r} in {source} could be {claims[place]!r} or {names[index]!r}. "
                "Name its images as the set does."
            )
        found[index] = place
    return found


def _ends(name: str) -> Iterator[str]:
    """Without its suffix: the path, and then the path without one more folder each time."""
    stem = name.rpartition(".")[0] if is_image_name(name) else name
    parts = [part for part in stem.split("/") if part not in ("", ".", "..")] or [stem]
    return ("/".join(parts[start:]) for start in range(len(parts)))
