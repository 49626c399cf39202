"""Aligning a face to the 112×112 template from five landmarks."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from recognition.data.images import ALIGNED_SIZE, is_image_name, to_rgb, to_tensor
from recognition.data.text.tables import Table, is_number, portable_path
from recognition.errors import InputError

# (x, y) of the eyes, the nose and the mouth's corners, each from the left of the picture.
ALIGNMENT_TEMPLATE = np.array(
    [
        (38.2946, 51.6963),
        (73.5318, 51.5014),
        (56.0252, 71.7366),
        (41.5493, 92.3655),
        (70.7299, 92.2041),
    ]
)
ALIGNMENT_TEMPLATE.flags.writeable = False
_TEMPLATE = ALIGNMENT_TEMPLATE @ np.array([1, 1j])
_MAX_COORDINATE = 1e6


def align_face(image: Tensor | Image.Image, landmarks: ArrayLike, size: int = 112) -> Tensor:
    """A uint8 RGB (3, H, W) image and its (5, 2) landmarks in, uint8 (3, size, size) out."""
    if isinstance(image, Tensor):
        image = Image.fromarray(image.permute(1, 2, 0).cpu().numpy())
    return to_tensor(align_picture(to_rgb(image), landmarks, size))


def align_picture(picture: Image.Image, landmarks: ArrayLike, size: int) -> Image.Image:
    """Bilinear with a black border, as OpenCV's warpAffine is."""
    scale, shift = (value * size / ALIGNED_SIZE for value in _similarity(_as_points(landmarks)))
    # From output to input. Pillow puts pixel centres at halves, and landmarks at whole numbers.
    half = 0.5 + 0.5j
    factor, origin = 1 / scale, half - (shift + half) / scale
    to_source = (factor.real, -factor.imag, origin.real, factor.imag, factor.real, origin.imag)
    return picture.transform(
        (size, size), Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR
    )


def template_distance(landmarks: ArrayLike) -> float:
    """How far the aligned landmarks stay from the template: root mean square, in its pixels."""
    try:
        points = _as_points(landmarks)
        scale, shift = _similarity(points)
    except InputError:
        return float("inf")
    return float(np.sqrt(np.mean(np.abs(scale * points + shift - _TEMPLATE) ** 2)))


def _as_points(landmarks: ArrayLike) -> np.ndarray:
    values = np.asarray(landmarks, np.float64)
    if values.shape not in ((5, 2), (10,)) or not (np.abs(values) < _MAX_COORDINATE).all():
        raise InputError("Landmarks must be five finite (x, y) points, in pixels.")
    return values.reshape(5, 2) @ np.array([1, 1j])


def _similarity(points: np.ndarray) -> tuple[complex, complex]:
    """The least-squares z → scale·z + shift from complex `points` to the template."""
    centred = points - points.mean()
    covariance = np.vdot(centred, _TEMPLATE - _TEMPLATE.mean())
    if abs(covariance) < 1e-6:
        raise InputError("The five landmarks coincide, so they do not locate a face.")
    scale = covariance / np.vdot(centred, centred)
    return complex(scale), complex(_TEMPLATE.mean() - scale * points.mean())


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
        if not all(abs(value) < _MAX_COORDINATE for value in values):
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
