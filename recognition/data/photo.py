"""Photographs of any size, decoded only as finely as each use of them needs."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import torch
from numpy.typing import ArrayLike
from PIL import Image, ImageOps
from torch import Tensor

from recognition.data.alignment import to_template, warp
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

MAX_PHOTO_BYTES = 2**29
# Below this, decoding in full costs less than a second look at the header.
_SMALL_FILE_BYTES = 2**16
_MOST_JPEG_SHRINKING = 8

AnyPhoto: TypeAlias = "str | os.PathLike[str] | Image.Image | Tensor | Photo"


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
            finer = max((own for own in self._pictures if own < factor), default=0)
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
        size = (max(1, round(side * own / max(self.size))) for own in self.size)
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
        path = Path(photo).expanduser()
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
