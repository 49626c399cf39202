"""What a detector finds, and which face a photograph is of."""

import math
from dataclasses import dataclass

import numpy as np

from recognition.data import ALIGNMENT_TEMPLATE
from recognition.data.images import ALIGNED_SIZE

# At this distance from the centre, in shares of the sides, a face counts 1/e as much.
_CENTRAL_REACH = 0.35


@dataclass(frozen=True, eq=False)
class Face:
    """In pixels of the upright photograph."""

    box: tuple[float, float, float, float]  # left, top, right, bottom
    landmarks: np.ndarray  # (5, 2): x and y of the eyes, the nose and the mouth's corners
    score: float  # from 0 to 1


def whole_face(size: tuple[int, int]) -> Face:
    """That of an image which is aligned already."""
    return Face((0, 0, *size), ALIGNMENT_TEMPLATE * size / ALIGNED_SIZE, 1.0)


def centre_of(face: Face) -> complex:
    left, top, right, bottom = face.box
    return complex(left + right, top + bottom) / 2


def side_of(face: Face) -> float:
    left, top, right, bottom = face.box
    return math.sqrt(max(0, (right - left) * (bottom - top)))


def prominence(face: Face, photo_size: tuple[int, int]) -> float:
    """Highest for a large face near the centre."""
    centre = centre_of(face)
    distance = math.hypot(centre.real / photo_size[0] - 0.5, centre.imag / photo_size[1] - 0.5)
    return side_of(face) * math.exp(-((distance / _CENTRAL_REACH) ** 2))


def is_same_place(first: Face, second: Face) -> bool:
    return abs(centre_of(first) - centre_of(second)) < 0.4 * max(side_of(first), side_of(second))


def moved(face: Face, scale: complex, shift: complex) -> Face:
    """Under z → scale·z + shift. The box stays upright, and is as wide as the turned face."""
    points = scale * (np.asarray(face.landmarks, np.float64) @ [1, 1j]) + shift
    left, top, right, bottom = face.box
    width, height = right - left, bottom - top
    half = complex(
        math.hypot(width * scale.real, height * scale.imag) / 2,
        math.hypot(width * scale.imag, height * scale.real) / 2,
    )
    low, high = (scale * centre_of(face) + shift + own for own in (-half, half))
    landmarks = np.stack([points.real, points.imag], axis=1)
    return Face((low.real, low.imag, high.real, high.imag), landmarks, float(face.score))


def mirrored(face: Face, width: int) -> Face:
    left, top, right, bottom = face.box
    landmarks = np.asarray(face.landmarks)[[1, 0, 2, 4, 3]] * [-1, 1] + [width - 1, 0]
    return Face((width - 1 - right, top, width - 1 - left, bottom), landmarks, face.score)
