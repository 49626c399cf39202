"""Files that give five landmarks for each image."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recognition.data.alignment import MAX_COORDINATE, template_distance
from recognition.data.dataset import ImageSet
from recognition.data.images import is_image_name
from recognition.data.text.tables import Table, is_number, portable_path
from recognition.data.views import AlignedImages
from recognition.errors import InputError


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


def with_landmarks(images: ImageSet, path: Path) -> AlignedImages:
    """Every image must have a line in the file: unaligned, it would get a wrong embedding."""
    landmarks = read_landmarks(path)
    names = [images.image_name(index) for index in range(len(images))]
    if missing := [name for name in names if name not in landmarks]:
        raise InputError(
            f"{path} has no landmarks for {len(missing):,} of {len(names):,} images, such as "
            f"{missing[0]!r}; it names images like {next(iter(landmarks))!r}. Add them, or embed "
            "a list of the images that have landmarks."
        )
    return AlignedImages(images, [landmarks[name] for name in names])
