"""Aligning a face to the 112×112 template from five landmarks."""

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor

from recognition.data.images import ALIGNED_SIZE, to_rgb, to_tensor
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
