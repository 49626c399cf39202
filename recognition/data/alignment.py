"""Aligning a face to the 112×112 template from five landmarks."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from recognition.data.images import ALIGNED_SIZE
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
MAX_COORDINATE = 1e6


def align_picture(picture: Image.Image, landmarks: ArrayLike, size: int) -> Image.Image:
    return warp(picture, *to_template(landmarks, size), (size, size))


def to_template(landmarks: ArrayLike, size: int = ALIGNED_SIZE) -> tuple[complex, complex]:
    """The z → scale·z + shift that aligns a face, for points z = x + iy."""
    scale, shift = _similarity(_as_points(landmarks))
    return scale * size / ALIGNED_SIZE, shift * size / ALIGNED_SIZE


def warp(
    picture: Image.Image, scale: complex, shift: complex, size: tuple[int, int]
) -> Image.Image:
    """Moves z to scale·z + shift. It is bilinear with a black border, as OpenCV's warpAffine is."""
    # From output to input. Pillow puts pixel centres at halves, and landmarks at whole numbers.
    half = 0.5 + 0.5j
    factor, origin = 1 / scale, half - (shift + half) / scale
    to_source = (factor.real, -factor.imag, origin.real, factor.imag, factor.real, origin.imag)
    return picture.transform(size, Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR)


def template_distances(rows: np.ndarray) -> np.ndarray:
    """How far each row of ten numbers stays from the template once aligned.

    It is the root mean square, in the template's pixels; infinite where the points coincide.
    """
    with np.errstate(all="ignore"):
        points = rows[:, ::2] + rows[:, 1::2] * np.complex128(1j)
        points, template = points - points.mean(1, keepdims=True), _TEMPLATE - _TEMPLATE.mean()
        scales = points.conj() @ template / (np.abs(points) ** 2).sum(1)
        distances = np.sqrt((np.abs(scales[:, None] * points - template) ** 2).mean(1))
    return np.where(np.isnan(distances), np.inf, distances)


def lies_outside(landmarks: np.ndarray, size: tuple[int, int]) -> bool:
    """Whether most of the points miss an image. An edge may cut off an eye or the mouth."""
    points = landmarks.reshape(5, 2)
    return int(((points < -1) | (points > size)).any(1).sum()) > 2


def check_within(landmarks: np.ndarray, size: tuple[int, int], where: str) -> None:
    if lies_outside(landmarks, size):
        raise InputError(
            f"The landmarks of {where} lie outside its {size[0]}×{size[1]} pixels. Mend or delete "
            "its line."
        )


def as_written(landmarks: np.ndarray) -> np.ndarray:
    """float64. Points from a file are held in float32, whose shortest digits are the file's."""
    return landmarks.astype(str).astype(np.float64) if landmarks.dtype == np.float32 else landmarks


def _as_points(landmarks: ArrayLike) -> np.ndarray:
    values = np.asarray(landmarks, np.float64)
    if values.shape not in ((5, 2), (10,)) or not (np.abs(values) < MAX_COORDINATE).all():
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
