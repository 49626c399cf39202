"""Faces of nobody, made of several aligned faces.

A teacher's embedding of a blend is one that no image of the set has. So a small set can show a
student how the teacher treats far more identities than it holds.
"""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

_PATCH_ROWS, _PATCH_COLUMNS = 4, 3
DRAWS_PER_BLEND = 3 + _PATCH_ROWS * _PATCH_COLUMNS
# As shares of the height: a seam near the eyes, and one between the nose and the mouth.
_SEAMS = ((0.36, 0.58), (0.62, 0.8))
_SEAM_SOFTNESS = 0.027


def blend(
    picture: Image.Image, other: Callable[[float], Image.Image], draws: Sequence[float]
) -> Image.Image:
    """`draws` holds DRAWS_PER_BLEND numbers in [0, 1). `other` gives a face for such a number."""
    kind, *rest = draws
    if kind < 0.2:
        return Image.blend(picture, other(rest[0]), 0.3 + 0.4 * rest[1])
    if kind < 0.6:
        for number, (highest, lowest) in enumerate(_SEAMS):
            seam = highest + (lowest - highest) * rest[2 + number]
            rows = (np.arange(picture.height) + 0.5) / picture.height
            below = 255 / (1 + np.exp((seam - rows) / _SEAM_SOFTNESS))
            mask = Image.fromarray(below.round().astype(np.uint8)[:, None])
            picture = Image.composite(other(rest[number]), picture, mask.resize(picture.size))
        return picture
    cells = (256 * np.reshape(rest[2:], (_PATCH_ROWS, _PATCH_COLUMNS))).astype(np.uint8)
    smooth = Image.fromarray(cells).resize(picture.size, Image.Resampling.BICUBIC)
    return Image.composite(other(rest[0]), picture, smooth.point(_STEEP))


# Makes most of a patch come from one face.
_STEEP = (255 / (1 + np.exp((127.5 - np.arange(256)) / 25))).round().astype(int).tolist()
