"""Decoding any supported image to 8-bit RGB, and the conversions to tensors."""

import io
import os
import re
import unicodedata
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from torch import Tensor

from recognition.errors import InputError, import_extra

MAX_PIXELS = 2**26
MAX_PHOTO_PIXELS = 2**28
MAX_SIDE = 2**16  # Pillow spends memory on each row, however short
MAX_IMAGE_BYTES = 2**26
ALIGNED_SIZE = 112
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(".jpg", ".png", ".jpeg", ".pgm", ".ppm", ".bmp", ".webp", ".jfif", ".jpe"),
    *(".tif", ".tiff", *HEIF_SUFFIXES),
)
UNSUPPORTED_SUFFIXES = (
    *(".avif", ".gif", ".jp2", ".jxl", ".mpo", ".pbm", ".pnm", ".tga", ".psd"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
)
_ALL_SUFFIXES = IMAGE_SUFFIXES + UNSUPPORTED_SUFFIXES
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|BM....\0\0|P[1-6]\s|RIFF....WEBP|....ftyp(hei|mif|avi)",
    re.DOTALL,
)
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "WEBP", "TIFF")
_HEIF = re.compile(rb"....ftyp(hei|hev|mif1|msf1)", re.DOTALL)
_PNG_BIT_DEPTH_AT = 24

# How libjpeg starts a colour file: JFIF, quantisation tables, then the frame's height and width.
_PLAIN_JPEG = re.compile(
    rb"\xff\xd8\xff\xe0\x00\x10JFIF\x00.{9}(?:\xff\xdb\x00\x43[\x00-\x03].{64}){1,3}"
    rb"\xff[\xc0\xc2]\x00\x11\x08(..)(..)\x03",
    re.DOTALL,
)
_NEXT_MARKER = re.compile(rb"\xff[^\0\xd0-\xd7]|\Z")
# Our own limits hold instead. Pillow's lie below what phones take.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PHOTO_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def has_image_suffix(name: str) -> bool:
    """Also that of a type which is not read."""
    return name.lower().endswith(_ALL_SUFFIXES)


def starts_like_image(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return _SIGNATURE.match(file.read(12)) is not None
    except OSError:
        return False


def decode_image(
    data: bytes, where: str, *, upright: bool = False, max_pixels: int = MAX_PIXELS, shrink: int = 1
) -> Image.Image:
    """An RGB picture. `upright` applies EXIF rotation; `where` names the image in errors.

    A JPEG can be decoded with sides that are 2, 4 or 8 times shorter: that is `shrink`.
    """
    try:
        # Pillow's header parser takes longer than decoding a 112×112 face does.
        plain = _PLAIN_JPEG.match(data := _with_end_marker(data))
        if plain and shrink == 1 and not (upright and b"Exif\0\0" in data):
            size = int.from_bytes(plain[2]), int.from_bytes(plain[1])
            _check_size(size, max_pixels)
            return Image.frombytes("RGB", size, data, "jpeg", "RGB", "")
        picture = _open(data)
        _check_size(picture.size, max_pixels)
        if shrink > 1:
            picture.draft(None, (picture.width // shrink, picture.height // shrink))
        is_deep = picture.mode == "RGB" and ";16" in str(picture.tile)
        picture.load()
        if is_deep and 0 < np.asarray(picture).max() < 16:  # Pillow has kept the top byte alone.
            raise ValueError("its colours use only the low 12 of their 16 bits")
        if upright:
            with suppress(Exception):  # Damaged metadata does not spoil the pixels.
                ImageOps.exif_transpose(picture, in_place=True)
        return to_rgb(picture)
    except Exception as error:  # Pillow raises a dozen kinds of error for damaged files.
        # Text, as the error in a local would form a cycle that keeps the pixels in memory.
        cause = f"{str(error).rstrip('.')}."
        if isinstance(error, UnidentifiedImageError):
            cause = "it is not a JPEG, PNG, PGM, PPM, BMP, WebP, TIFF or HEIC image."
        if isinstance(error, Image.DecompressionBombError):
            cause = f"it has more pixels than the limit of {max_pixels:,}."
        advice = "" if isinstance(error, InputError) else " Replace it, or leave it out."
        raise InputError(f"{where} cannot be read: {cause}{advice}") from error


def jpeg_size(data: bytes, upright: bool) -> tuple[int, int] | None:
    """The size that decoding would give, if this is a JPEG that can be decoded shrunk."""
    picture = _open(data)
    if picture.format not in ("JPEG", "MPO") or min(picture.size) < 8:
        return None
    is_sideways = upright and picture.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (picture.height, picture.width) if is_sideways else picture.size


def _open(data: bytes) -> ImageFile.ImageFile:
    if _HEIF.match(data):
        return import_extra("pillow_heif", "heic").HeifImageFile(io.BytesIO(data))
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _with_end_marker(data: bytes) -> bytes:
    """Samsung's panoramas have none: their scan runs straight into a trailer, which ends so."""
    if not (data.endswith(b"SEFT") and data.startswith(b"\xff\xd8")):
        return data
    if Image.open(file := io.BytesIO(data), formats=["JPEG"]).info.get("progressive"):
        return data
    end = _NEXT_MARKER.search(data, file.tell())  # Opening has read up to the scan.
    return data[: end.start()] + b"\xff\xd9" if end else data


def _check_size(size: tuple[int, int], limit: int) -> None:
    if not 0 < size[0] * size[1] <= limit:
        raise ValueError(f"it has {size[0]}×{size[1]} pixels, and the limit is {limit:,}")
    if max(size) > MAX_SIDE:
        raise ValueError(f"it has {size[0]}×{size[1]} pixels, and a side may have {MAX_SIDE:,}")


def to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise ValueError("its pixels are floating-point numbers")
    if picture.mode.startswith("I"):
        # convert() would clip 16 bits. Infrared cameras fill only the low 10, 12 or 14 of them.
        levels = np.asarray(picture).clip(min=0)
        spare = max(0, int(levels.max()).bit_length() - 8)
        picture = Image.fromarray((levels >> (spare + spare % 2)).astype(np.uint8))
    picture.info.pop("transparency", None)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def reads_alike_everywhere(data: bytes) -> bool:
    """Whether a readable image is an 8-bit RGB or grey JPEG or PNG without EXIF rotation."""
    if _PLAIN_JPEG.match(data) and b"Exif\0\0" not in data:
        return True
    picture = _open(data)
    if picture.format not in ("JPEG", "PNG") or picture.mode not in ("RGB", "L"):
        return False
    if picture.format == "PNG" and data[_PNG_BIT_DEPTH_AT] != 8:
        return False
    try:
        return picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
    except Exception:  # damaged metadata
        return False


def encode_image(picture: Image.Image, kind: str) -> bytes:
    """Without metadata. `kind` is Pillow's name for a format."""
    buffer = io.BytesIO()
    picture.info.clear()
    picture.save(buffer, kind, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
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


def read_image_file(path: Path, max_bytes: int = MAX_IMAGE_BYTES) -> bytes:
    found = find_file(path)
    if found is None and os.path.isdir(path):  # noqa: PTH112 (Path's raises for a long name)
        raise InputError(f"{path} is a folder, and not an image. Name the files in it.")
    if found is None:
        raise InputError(
            f"{path} cannot be read: there is no such file. Restore it, or leave it out."
        )
    try:
        check_image_bytes(found.stat().st_size, str(path), max_bytes)
        return found.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def check_image_bytes(size: int, where: str, limit: int = MAX_IMAGE_BYTES) -> None:
    if size > limit:
        raise InputError(
            f"{where} takes {size:,} bytes, and the limit for an image is {limit:,}. "
            "Shrink or remove it."
        )


def may_be_photograph(found: tuple[int, int], wanted: int) -> bool:
    """An image no larger than the template, or than the model's input, is an aligned face."""
    return max(found) > max(ALIGNED_SIZE, wanted)


def check_aligned(found: tuple[int, int], wanted: int, where: str, advice: str) -> None:
    if may_be_photograph(found, wanted):
        raise InputError(
            f"{where} is {found[0]}×{found[1]}, so it may be a whole photograph and not an aligned "
            f"face. {advice}"
        )


def resize(picture: Image.Image, size: int) -> Image.Image:
    if picture.size == (size, size):
        return picture
    return picture.resize((size, size), Image.Resampling.BILINEAR)


def to_tensor(picture: Image.Image) -> Tensor:
    """RGB picture in, uint8 (3, H, W) out."""
    return torch.from_numpy(np.asarray(picture).transpose(2, 0, 1).copy())


class PlaneWriter:
    """Fills arrays of uint8 (3, size, size), through one picture whose memory NumPy shares."""

    def __init__(self, size: int) -> None:
        # Pillow keeps a pixel in four bytes. The views below read up to two past the last pixel.
        memory = np.empty(size * size + 1, "<u4")
        self._canvas = Image.frombuffer("RGBX", (size, size), memory, "raw", "RGBX", 0, 1)
        self._canvas.readonly = 0  # Or Pillow may write to a copy.
        self._pixels, self._sides = memory[:-1].reshape(size, size), (size.to_bytes(2),) * 2
        # Words that start at each colour. A cast keeps their first byte, and is vectorised.
        self._colors = np.ndarray((3, size, size), "<u4", memory, strides=(1, 4 * size, 4))

    def write(self, picture: Image.Image, out: np.ndarray, mirrored: bool) -> None:
        picture.load()
        self._canvas.im.paste(picture.im, (0, 0, *picture.size))  # `Image.paste` would convert it.
        self._split(out, mirrored)

    def can_decode(self, data: bytes) -> bool:
        plain = _PLAIN_JPEG.match(data)
        return plain is not None and plain.groups() == self._sides and b"Exif\0\0" not in data

    def decode(self, data: bytes, out: np.ndarray, mirrored: bool) -> bool:
        """False, unless `data` is a sound and plain JPEG of the right size."""
        if not self.can_decode(data):
            return False
        try:
            self._canvas.frombytes(data, "jpeg", "RGB", "")
        except ValueError:
            return False
        self._split(out, mirrored)
        return True

    def _split(self, out: np.ndarray, mirrored: bool) -> None:
        if mirrored:
            self._pixels[...] = self._pixels[:, ::-1]
        np.copyto(out, self._colors, "unsafe")


def normalize_images(images: Tensor) -> Tensor:
    """uint8 in, float32 in [-1, 1] out, on the same device."""
    return images.to(torch.float32, copy=True).div_(127.5).sub_(1)


def model_input(images: Tensor, size: int) -> Tensor:
    """uint8 (N, 3, H, W) in; floats in [-1, 1] out, resized as `resize` would."""
    values = normalize_images(images)
    if values.shape[2:] == (size, size):
        return values
    return torch.nn.functional.interpolate(values, size, mode="bilinear", antialias=True)
