"""Files that give five landmarks for each image."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recognition.data.alignment import MAX_COORDINATE, template_distance
from recognition.data.dataset import ImageSet
from recognition.data.images import is_image_name
from recognition.data.index.names import LazyNames
from recognition.data.text.matching import match_names
from recognition.data.text.tables import Table, is_number, portable_path
from recognition.errors import InputError

# Orders in which landmarks are often given by mistake.
_MISREADINGS = {
    "all x before all y": [0, 5, 1, 6, 2, 7, 3, 8, 4, 9],
    # Both are reflections, so they fit alike.
    "y before x, or right before left": [1, 0, 3, 2, 5, 4, 7, 6, 9, 8],
}


def read_landmarks(path: Path | str) -> dict[str, np.ndarray]:
    """Each image's (5, 2) points, from lines `image x1 y1 ... x5 y5`.

    One more column may stand before the points (a label) or after them (a score).
    """
    table = Table(path, _is_entry)
    columns = _named_columns(table)
    landmarks: dict[str, np.ndarray] = {}
    name_column, *point_columns = columns or _unnamed_columns(table)
    width = None
    for row in table:
        fields = row.fields if columns else _with_whole_path(table, row.fields)
        width = width or len(fields)
        fits = len(fields) > max(name_column, *point_columns)
        fits = fits and (bool(columns) or len(fields) == width <= 12)
        if not fits or not all(is_number(fields[column]) for column in point_columns):
            raise table.error(row, "expected an image, then x1 y1 ... x5 y5, and perhaps a score.")
        name = portable_path(fields[name_column])
        values = [float(fields[column].replace(",", ".")) for column in point_columns]
        points = np.array(values).reshape(5, 2)
        if not all(abs(value) < MAX_COORDINATE for value in values):
            raise table.error(row, "a landmark lies far outside any image.")
        if 0 < np.ptp(points, axis=0).max() < 1:
            raise table.error(row, "this face is under a pixel wide. Give pixels, not shares.")
        if not np.array_equal(landmarks.setdefault(name, points), points):
            raise table.error(row, "this image already has other landmarks. Keep one face of it.")
    if not landmarks:
        raise InputError(f"{path} holds no landmarks. Write `image x1 y1 ... x5 y5` on each line.")
    return landmarks


def _is_entry(fields: Sequence[str]) -> bool:
    return any(map(is_image_name, fields)) or sum(map(is_number, fields)) >= 10


def _with_whole_path(table: Table, fields: list[str]) -> list[str]:
    if table.separator != " ":
        return fields
    end = next((i + 1 for i, field in enumerate(fields) if is_image_name(field)), 1)
    return [" ".join(fields[:end]), *fields[end:]]


def _unnamed_columns(table: Table) -> list[int]:
    """Of eleven numbers, the points are those ten that look more like a face."""
    rows = (_with_whole_path(table, row.fields)[1:] for row in table.sample)
    numbers = [
        [float(field.replace(",", ".")) for field in row]
        for row in rows
        if len(row) == 11 and all(map(is_number, row))
    ]
    votes = sum(template_distance(row[1:]) < 0.8 * template_distance(row[:10]) for row in numbers)
    first = 2 if 2 * votes > len(numbers) else 1
    return [0, *range(first, first + 10)]


def _named_columns(table: Table) -> list[int]:
    """The columns of the image and of x1, y1, ..., y5, if a header names them so."""
    header = [re.sub(r"[ _]", "", name) for name in table.header]
    wanted = [f"{axis}{point}" for point in range(1, 6) for axis in "xy"]
    if not table.sample or not set(wanted) <= set(header):
        return []
    first = table.sample[0].fields
    if table.separator == " " and len(header) != len(first):
        return []
    points = [header.index(name) for name in wanted]
    others = [column for column in range(len(first)) if column not in points]
    names = [column for column in others if is_image_name(first[column])] or others
    return [names[0], *points] if names else []


def landmarks_for(images: ImageSet, path: Path) -> np.ndarray:
    """(N, 5, 2): each image's points in the file, or NaN if it has no line there."""
    listed, names = read_landmarks(path), LazyNames(len(images), images.origin)
    places = match_names(LazyNames(len(images), images.image_name), list(listed), path)
    if places.max() < 0:
        places = match_names(names, list(listed), path)
    if places.max() < 0:
        raise InputError(
            f"The images of {images.source}, such as {names[0]!r}, have no landmarks in {path}, "
            f"which names images like {next(iter(listed))!r}. Give this set's own file."
        )
    points = np.stack([*listed.values(), np.full((5, 2), np.nan)])
    _check_order(points[: -1 : max(1, len(listed) // 200)].reshape(-1, 10), path)
    return points[places]


def _check_order(rows: np.ndarray, path: Path) -> None:
    distance = np.median([template_distance(row) for row in rows])
    for mistake, order in _MISREADINGS.items():
        if np.median([template_distance(row) for row in rows[:, order]]) < distance / 2:
            raise InputError(
                f"The landmarks in {path} seem to give {mistake}. Give x then y for each of: the "
                "eye on the picture's left, the other eye, the nose, the mouth's corner on the "
                "left, the other corner."
            )
