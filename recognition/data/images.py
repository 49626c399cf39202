"""Decoding any supported image to 8-bit RGB, and the conversions to tensors."""

import io
import os
import re
import unicodedata
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from recognition.errors import InputError

MAX_PIXELS = 2**26
MAX_IMAGE_BYTES = 2**26
ALIGNED_SIZE = 112
IMAGE_SUFFIXES = (".jpg", ".png", ".jpeg", ".pgm", ".ppm", ".bmp", ".webp", ".jfif", ".jpe")
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".avif", ".tif", ".tiff", ".gif", ".jp2", ".jxl")
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "WEBP")
_PNG_BIT_DEPTH_AT = 24

# How libjpeg starts a colour file: JFIF, quantisation tables, then the frame's height and width.
_PLAIN_JPEG = re.compile(
    rb"\xff\xd8\xff\xe0\x00\x10JFIF\x00.{9}(?:\xff\xdb\x00\x43[\x00-\x03].{64}){1,3}"
    rb"\xff[\xc0\xc2]\x00\x11\x08(..)(..)\x03",
    re.DOTALL,
)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def decode_image(data: bytes, where: str, *, upright: bool = False) -> Image.Image:
    """An RGB picture. `upright` applies EXIF rotation; `where` names the image in errors."""
    try:
        # Pillow's header parser takes longer than decoding a 112×112 face does.
        plain = _PLAIN_JPEG.match(data)
        if plain and not (upright and b"Exif\0\0" in data):
            size = int.from_bytes(plain[2]), int.from_bytes(plain[1])
            _check_size(size)
            return Image.frombytes("RGB", size, data, "jpeg", "RGB", "")
        picture: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(picture.size)
        picture.load()
        return to_rgb(_turned_upright(picture) if upright else picture)
    except Exception as error:  # Pillow raises a dozen kinds of error for damaged files.
        unknown = isinstance(error, UnidentifiedImageError)
        # Text, as the error in a local would form a cycle that keeps the pixels in memory.
        cause = "it is not a JPEG, PNG, PGM, PPM, BMP or WebP image" if unknown else str(error)
        raise InputError(f"{where} cannot be read: {cause}. Replace or exclude it.") from error


def _check_size(size: tuple[int, int]) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        raise ValueError(f"it has {size[0]}×{size[1]} pixels, and the limit is {MAX_PIXELS:,}")


def _turned_upright(picture: Image.Image) -> Image.Image:
    try:
        ImageOps.exif_transpose(picture, in_place=True)
    except Exception:  # Damaged metadata does not spoil the pixels.
        return picture
    return picture


def to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise ValueError("its pixels are floating-point numbers")
    if picture.mode.startswith("I"):
        # convert() would clip 16 bits instead of scaling them.
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    picture.info.pop("transparency", None)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def reads_alike_everywhere(data: bytes) -> bool:
    """Whether a readable image is an 8-bit RGB or grey JPEG or PNG without EXIF rotation."""
    if _PLAIN_JPEG.match(data) and b"Exif\0\0" not in data:
        return True
    picture = Image.open(io.BytesIO(data), formats=_FORMATS)
    if picture.format not in ("JPEG", "PNG") or picture.mode not in ("RGB", "L"):
        return False
    if picture.format == "PNG" and data[_PNG_BIT_DEPTH_AT] != 8:
        return False
    try:
        return picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # as in _turned_upright
        return False


def encode_image(picture: Image.Image, *, lossless: bool) -> bytes:
    buffer = io.BytesIO()
    picture.info.clear()
    if lossless:
        picture.save(buffer, "PNG")
    else:
        picture.save(buffer, "JPEG", quality=95)
    return buffer.getvalue()


def find_file(path: Path) -> Path | None:
    """The file, however its accents are composed (macOS and Linux differ) and in any locale."""
    try:
        if path.is_file():
            return path
        if str(path).isascii():
            return None
        texts = (unicodedata.normalize(form, str(path)) for form in ("NFC", "NFD"))
        spellings = (Path(os.fsdecode(text.encode("utf-8", "surrogateescape"))) for text in texts)
        return next((spelling for spelling in spellings if spelling.is_file()), None)
    except (OSError, UnicodeError):
        return None


def read_image_file(path: Path) -> bytes:
    found = find_file(path)
    if found is None:
        raise InputError(f"{path} cannot be read: there is no such file. Restore or exclude it.")
    try:
        check_image_bytes(found.stat().st_size, str(path))
        return found.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def check_image_bytes(size: int, where: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InputError(
            f"{where} takes {size:,} bytes, and the limit for an image is {MAX_IMAGE_BYTES:,}. "
            "Shrink or remove it."
        )


def resize(picture: Image.Image, size: int) -> Image.Image:
    if picture.size == (size, size):
        return picture
    return picture.resize((size, size), Image.Resampling.BILINEAR)


def to_tensor(picture: Image.Image) -> Tensor:
    """RGB picture in, uint8 (3, H, W) out."""
    return torch.from_numpy(np.asarray(picture).transpose(2, 0, 1).copy())


def normalize_images(images: Tensor) -> Tensor:
    """uint8 in, float32 in [-1, 1] out, on the same device."""
    return images.to(torch.float32, copy=True).div_(127.5).sub_(1)


def model_input(images: Tensor, size: int) -> Tensor:
    """uint8 (N, 3, H, W) in; floats in [-1, 1] out, resized as `resize` would."""
    values = normalize_images(images)
    if values.shape[2:] == (size, size):
        return values
    return torch.nn.functional.interpolate(values, size, mode="bilinear", antialias=True)
