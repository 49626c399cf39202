"""Files that give five landmarks for each image."""

import logging
import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from recognition.data.dataset import ImageSet
from recognition.data.images import has_image_suffix
from recognition.data.index.names import composed
from recognition.data.photo import MAX_COORDINATE, lies_outside, template_distances
from recognition.data.text.matching import match_images, starts_with_image_of
from recognition.data.text.paths import portable_path, with_whole_path
from recognition.data.text.tables import Row, RowTest, Table, is_number
from recognition.errors import InputError

logger = logging.getLogger(__name__)
_X_BEFORE_Y = [0, 5, 1, 6, 2, 7, 3, 8, 4, 9]
# Orders in which landmarks are often given by mistake.
_MISREADINGS = {
    "all x before all y": _X_BEFORE_Y,
    # Both are reflections, so they fit alike.
    "y before x, or right before left": [1, 0, 3, 2, 5, 4, 7, 6, 9, 8],
}
_INSIGHTFACE_WIDTH = 17  # aligned, path, label, a box, five x and five y
# From the template, in its pixels. Points in one vertical line have 15, and the most is 23.3.
_NO_FACE_DISTANCE = 21
_SIZED_IMAGES, _AT_ONCE = 16, 1024


class LandmarkFile:
    """Iterating gives the name on each line, so that names need not be kept."""

    def __init__(self, path: Path, names_image: RowTest) -> None:
        self._table = table = Table(path, _is_entry, names_image)
        if not table.sample:
            raise InputError(
                f"{path} holds no landmarks. Write `image x1 y1 ... x5 y5` on each line."
            )
        named = _named_columns(table)
        first = table.sample[0].fields
        is_insightface = len(first) >= _INSIGHTFACE_WIDTH and first[0] in ("0", "1")
        self._start = None if named or table.separator != " " else int(is_insightface)
        rows = [self._fields(row) for row in table.sample]
        self._name, *self._columns = named or _unnamed_columns(rows)
        self._width = None if named else len(rows[0])

    def __iter__(self) -> Iterator[str]:
        for row in self._table:
            yield portable_path("".join(self._fields(row)[self._name : self._name + 1]))

    def entries(self) -> Iterator[tuple[str, list[float]]]:
        """Each line's name and its ten numbers. An image may not have two faces."""
        keys = array("q")
        for row in self._table:
            name, values = self._entry(row)
            keys.append(hash(composed(name)))
            yield name, values
        ordered = np.asarray(keys)
        ordered.sort()
        repeated = set(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
        seen: dict[str, list[float]] = {}
        if repeated:
            for row in self._table:
                name, values = self._entry(row)
                if (
                    hash(name := composed(name)) in repeated
                    and seen.setdefault(name, values) != values
                ):
                    raise self._table.error(
                        row, "this image already has other landmarks. Keep one face of it."
                    )

    def _entry(self, row: Row) -> tuple[str, list[float]]:
        table, fields, last = self._table, self._fields(row), max(self._name, *self._columns)
        fits = len(fields) > last
        if self._width is not None:
            fits = fits and len(fields) == self._width <= max(last + 1, 12)
        if not fits or not all(is_number(fields[column]) for column in self._columns):
            raise table.error(row, "expected an image, then x1 y1 ... x5 y5, and perhaps a score.")
        values = _numbers(fields, self._columns)
        if max(map(abs, values)) >= MAX_COORDINATE:
            raise table.error(row, "a landmark lies far outside any image.")
        if 0 < max(max(axis) - min(axis) for axis in (values[::2], values[1::2])) < 1:
            raise table.error(row, "this face is under a pixel wide. Give pixels, not shares.")
        return portable_path(fields[self._name]), values

    def _fields(self, row: Row) -> list[str]:
        return row.fields if self._start is None else with_whole_path(row.fields, self._start)


def landmarks_for(images: ImageSet, path: Path) -> np.ndarray:
    """float32 (N, 5, 2): each image's points in the file, or NaN if it has no line there."""
    file = LandmarkFile(path, starts_with_image_of(images))
    places = match_images(images, file, path)
    order = np.argsort(places, kind="stable").astype(np.int32)[np.count_nonzero(places < 0) :]
    waiting = zip(order.data, places[order].data, strict=True)
    points = np.full((len(images), 10), np.nan, np.float32)
    index, place = next(waiting, (-1, -1))
    for line, (_, values) in enumerate(file.entries()):
        while place == line:
            points[index] = values
            index, place = next(waiting, (-1, -1))
    if not len(order):
        raise InputError(
            f"The images of {images.source}, such as {images.origin(0)!r}, have no landmarks in "
            f"{path}, which names images like {next(iter(file))!r}. Give this set's own file."
        )
    _check_order(points[order[:: max(1, len(order) // 200)]], path)
    _check_sizes(images, points, order[:_SIZED_IMAGES].tolist(), path)
    _drop_shapeless(images, points, path)
    return points.reshape(-1, 5, 2)


def has_label_before_points(rows: Sequence[Sequence[str]]) -> bool:
    """Whether rows are `image label x1 y1 ... x5 y5`, and not the points and then a score."""
    rows = [row for row in rows if len(row) == 12 and all(map(is_number, row[2:]))]
    if not all(is_number(row[1]) for row in rows):
        return True
    return _fit_better(rows, range(2, 12), range(1, 11), 0.8)


def _is_entry(fields: Sequence[str]) -> bool:
    return any(map(has_image_suffix, fields)) or sum(map(is_number, fields)) >= 10


def _fit_better(
    rows: Sequence[Sequence[str]], columns: Sequence[int], rival: Sequence[int], factor: float
) -> bool:
    """Whether in most rows these ten columns are `factor` times as far from a face, or nearer."""

    def distances(chosen: Sequence[int]) -> np.ndarray:
        return template_distances(np.reshape([_numbers(row, chosen) for row in rows], (-1, 10)))

    return 2 * int((distances(columns) < factor * distances(rival)).sum()) > len(rows)


def _numbers(fields: Sequence[str], columns: Sequence[int]) -> list[float]:
    return [float(fields[column].replace(",", ".")) for column in columns]


def _unnamed_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    """The columns of the image and of x1, y1, ..., y5."""
    if len(rows[0]) == _INSIGHTFACE_WIDTH and rows[0][0] in ("0", "1"):
        full = [row for row in rows if len(row) == len(rows[0]) and all(map(is_number, row[7:]))]
        # Some tools write this layout with x and y in turns.
        in_turns, usual = range(7, _INSIGHTFACE_WIDTH), [7 + column for column in _X_BEFORE_Y]
        return [1, *(in_turns if _fit_better(full, in_turns, usual, 0.5) else usual)]
    first = 2 if has_label_before_points(rows) else 1
    return [0, *range(first, first + 10)]


def _named_columns(table: Table) -> list[int]:
    """The columns of the image and of x1, y1, ..., y5, if a header names them so."""
    header = [re.sub(r"[ _]", "", name) for name in table.header]
    wanted = [f"{axis}{point}" for point in range(1, 6) for axis in "xy"]
    first = table.sample[0].fields
    if not set(wanted) <= set(header) or (table.separator == " " and len(header) != len(first)):
        return []
    points = [header.index(name) for name in wanted]
    others = [column for column in range(len(first)) if column not in points]
    names = [column for column in others if has_image_suffix(first[column])] or others
    return [names[0], *points] if names else []


def _check_order(rows: np.ndarray, path: Path) -> None:
    distance = np.median(template_distances(rows))
    for mistake, order in _MISREADINGS.items():
        if np.median(template_distances(rows[:, order])) < distance / 2:
            raise InputError(
                f"The landmarks in {path} seem to give {mistake}. Give x then y for each of: the "
                "eye on the picture's left, the other eye, the nose, the mouth's corner on the "
                "left, the other corner."
            )


def _check_sizes(images: ImageSet, points: np.ndarray, indices: list[int], path: Path) -> None:
    """Before the work begins. Each image is judged again as it is aligned."""
    outside = []
    for index in indices:
        with suppress(InputError):
            size = images.photo(index).size
            if lies_outside(points[index], size):
                outside.append(f"{images.describe(index)}, which is {size[0]}×{size[1]}")
    if 2 * len(outside) > len(indices):
        raise InputError(
            f"The landmarks in {path} lie outside their images, such as {outside[0]}. They may be "
            "those of larger photographs: give those, or no landmarks if the faces are aligned."
        )


def _drop_shapeless(images: ImageSet, points: np.ndarray, path: Path) -> None:
    parts = (points[start : start + _AT_ONCE] for start in range(0, len(points), _AT_ONCE))
    is_odd = np.concatenate(
        [(template_distances(part) > _NO_FACE_DISTANCE) & ~np.isnan(part[:, 0]) for part in parts]
    )
    if is_odd.any():
        points[is_odd] = np.nan
        logger.warning(
            f"The landmarks of {np.count_nonzero(is_odd):,} image(s) in {path}, such as "
            f"{images.origin(int(is_odd.argmax()))!r}, do not form a face, and are not used."
        )
