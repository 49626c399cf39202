"""Photographs of any size, decoded only as finely as is needed, and aligning the faces in them."""

import math
import os
from contextlib import suppress
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from torch import Tensor

from recognition.data.images import (
    ALIGNED_SIZE,
    MAX_PHOTO_PIXELS,
    decode_image,
    jpeg_size,
    read_image_file,
    to_rgb,
    to_tensor,
)
from recognition.errors import InputError
from recognition.storage import local_path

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
MAX_PHOTO_BYTES = 2**29
# Below this, decoding in full costs less than a second look at the header.
_SMALL_FILE_BYTES = 2**16
_MOST_JPEG_SHRINKING = 8
AnyPhoto: TypeAlias = "str | os.PathLike[str] | Image.Image | Tensor | Photo"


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


class Photo:
    """Points in it are complex numbers x + iy, in pixels of the upright photograph.

    `content` is a file's bytes or an RGB picture, and `where` names it in errors.
    """

    def __init__(self, content: bytes | Image.Image, where: str, upright: bool = True) -> None:
        self.where, self._content, self._upright = where, content, upright
        self._pictures: dict[int, Image.Image] = {}
        size = None
        if isinstance(content, bytes) and len(content) > _SMALL_FILE_BYTES:
            with suppress(Exception):  # Decoding says what is wrong.
                size = jpeg_size(content, upright)
        self._decodes_shrunk = size is not None
        self.size = size or self.picture().size

    def picture(self, factor: int = 1) -> Image.Image:
        """In RGB, with sides `factor` times shorter. That is a power of two."""
        if factor not in self._pictures:
            finer = max((known for known in self._pictures if known < factor), default=0)
            if not finer and factor > 1:
                finer = min(factor, _MOST_JPEG_SHRINKING) if self._decodes_shrunk else 1
            if 0 < finer < factor:
                self._pictures[factor] = self.picture(finer).reduce(factor // finer)
            elif isinstance(self._content, bytes):
                self._pictures[factor] = decode_image(
                    self._content,
                    self.where,
                    upright=self._upright,
                    max_pixels=MAX_PHOTO_PIXELS,
                    shrink=factor,
                )
            else:
                self._pictures[factor] = self._content
        return self._pictures[factor]

    def view(self, scale: complex, shift: complex, size: tuple[int, int]) -> Image.Image:
        """The picture in which the point z lies at scale·z + shift. Past the edges it is black."""
        if scale == 1 and shift == 0 and size == self.size:
            return self.picture()
        # Bilinear sampling alone would alias what it shrinks to under a half.
        factor = 2 ** max(0, math.floor(-math.log2(abs(scale))))
        centre = (factor - 1) / 2 * (1 + 1j)
        return warp(self.picture(factor), scale * factor, shift + scale * centre, size)

    def thumbnail(self, side: int) -> Image.Image:
        """Its longer side is `side`."""
        picture = self.picture(2 ** max(0, math.floor(math.log2(max(self.size) / side))))
        size = (max(1, round(side * length / max(self.size))) for length in self.size)
        return picture.resize((next(size), next(size)), Image.Resampling.BILINEAR)

    def aligned(self, landmarks: ArrayLike, size: int = ALIGNED_SIZE) -> Image.Image:
        try:
            scale, shift = to_template(landmarks, size)
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from error
        return self.view(scale, shift, (size, size))


def open_photo(photo: AnyPhoto) -> Photo:
    """A file is turned upright as its EXIF data says, and so is a picture that still has that."""
    if isinstance(photo, Photo):
        return photo
    if isinstance(photo, str | os.PathLike):
        path = local_path(photo)
        return Photo(read_image_file(path, MAX_PHOTO_BYTES), str(path))
    if isinstance(photo, Tensor) and photo.dtype == torch.uint8 and photo.shape[:-2] == (3,):
        photo = Image.fromarray(photo.permute(1, 2, 0).cpu().numpy())
    if not isinstance(photo, Image.Image) or 0 in photo.size:
        kind = f"{getattr(photo, 'dtype', '')} {type(photo).__name__}".strip()
        raise InputError(
            f"A photograph is a path, a PIL image or a uint8 RGB tensor of shape (3, height, "
            f"width), and not a {kind} of shape {tuple(getattr(photo, 'shape', ()))}."
        )
    where = getattr(photo, "filename", "") or "the photograph"
    return Photo(to_rgb(ImageOps.exif_transpose(photo)), where)


def align_face(photo: AnyPhoto, landmarks: ArrayLike, size: int = ALIGNED_SIZE) -> Tensor:
    """The face at five (x, y) `landmarks`, moved to the template: uint8 RGB (3, size, size).

    `photo` is a path, a PIL image, or a uint8 RGB tensor (3, height, width).
    """
    return to_tensor(open_photo(photo).aligned(landmarks, size))
