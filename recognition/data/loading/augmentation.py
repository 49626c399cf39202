"""Augmentation of one picture from its own row of random numbers.

The operations are Pillow's, which torchvision's functional forms also call for pictures. Calling
them directly spares every process the seconds that importing torchvision takes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from PIL import Image, ImageEnhance, ImageFilter

from recognition.data.images import ALIGNED_SIZE
from recognition.errors import check_range

_DRAWS_PER_OPERATION = 5  # whether it applies, and up to four parameters
DRAWS_PER_SAMPLE = 8 * _DRAWS_PER_OPERATION
_UPPER_LIMITS = {"affine_degrees": 180.0, "affine_scale": 0.9, "blur_max_sigma": 20.0}
_FILTERS = (
    Image.Resampling.NEAREST,
    Image.Resampling.BILINEAR,
    Image.Resampling.BOX,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
)


@dataclass
class Augmentation:
    """Each operation has a probability, under its own name, and then its strength."""

    flip: float = 0.5  # probability of mirroring left and right
    affine: float = 0.0  # probability of a small rotation, zoom and shift
    affine_degrees: float = 10.0  # largest rotation, either way
    affine_scale: float = 0.1  # largest zoom, in or out, as a share of the size
    affine_shift: float = 0.05  # largest shift along each axis, as a share of the side
    crop: float = 0.0  # probability of keeping only a rectangle, in place on black
    crop_min_area: float = 0.2  # smallest share of the area that is kept
    low_resolution: float = 0.0  # probability of shrinking and enlarging again
    low_resolution_min_side: float = 0.2  # smallest share of the side to shrink to
    blur: float = 0.0  # probability of a Gaussian blur
    blur_max_sigma: float = 2.0  # largest deviation, in pixels of a 112×112 image
    color: float = 0.0  # probability of changing brightness, contrast and saturation
    color_brightness: float = 0.5  # the factor is drawn from 1 ± this
    color_contrast: float = 0.5  # the factor is drawn from 1 ± this
    color_saturation: float = 0.5  # the factor is drawn from 1 ± this
    grey: float = 0.0  # probability of dropping all colour
    erase: float = 0.0  # probability of covering a rectangle with mid-grey
    erase_max_area: float = 0.25  # largest share of the area that is covered

    def __post_init__(self) -> None:
        for field in fields(self):
            value, limit = getattr(self, field.name), _UPPER_LIMITS.get(field.name, 1.0)
            check_range(f"augmentation.{field.name}", value, at_least=0, at_most=limit)

    def apply(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        """`draws` holds DRAWS_PER_SAMPLE numbers in [0, 1). `picture` is RGB and is not changed."""
        operations = (
            (self.affine, self._affine),
            (self.crop, self._crop),
            (self.low_resolution, self._low_resolution),
            (self.blur, self._blur),
            (self.color, self._color),
            (self.grey, self._grey),
            (self.erase, self._erase),
            (self.flip, self._flip),
        )
        # Each has draws of its own, so turning one on does not change what the others do.
        for number, (probability, operation) in enumerate(operations):
            first = number * _DRAWS_PER_OPERATION
            if draws[first] < probability:
                picture = operation(picture, draws[first + 1 : first + _DRAWS_PER_OPERATION])
        return picture

    def _affine(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        angle = math.radians(_within(self.affine_degrees, draws[0]))
        scale = 1 + _within(self.affine_scale, draws[1])
        x, y = picture.width / 2, picture.height / 2
        moved_x = x + _within(self.affine_shift, draws[2]) * picture.width
        moved_y = y + _within(self.affine_shift, draws[3]) * picture.height
        cos, sin = math.cos(angle) / scale, math.sin(angle) / scale
        to_source = (
            *(cos, sin, x - cos * moved_x - sin * moved_y),
            *(-sin, cos, y + sin * moved_x - cos * moved_y),
        )
        return picture.transform(
            picture.size, Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR
        )

    def _crop(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        box = _rectangle(picture.size, _between(self.crop_min_area, 1, draws[0]), 4 / 3, draws[1:])
        result = Image.new("RGB", picture.size)
        result.paste(picture.crop(box), box)
        return result

    def _low_resolution(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        share = _between(self.low_resolution_min_side, 1, draws[0])
        small = max(1, round(share * picture.width)), max(1, round(share * picture.height))
        down, up = (_FILTERS[int(draw * len(_FILTERS))] for draw in draws[1:3])
        return picture.resize(small, down).resize(picture.size, up)

    def _blur(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        sigma = draws[0] * self.blur_max_sigma * picture.width / ALIGNED_SIZE
        return picture.filter(ImageFilter.GaussianBlur(sigma))

    def _color(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        changes = (
            (ImageEnhance.Brightness, self.color_brightness),
            (ImageEnhance.Contrast, self.color_contrast),
            (ImageEnhance.Color, self.color_saturation),
        )
        for (enhancer, strength), draw in zip(changes, draws, strict=False):
            if strength:
                picture = enhancer(picture).enhance(1 + _within(strength, draw))
        return picture

    def _grey(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        return picture.convert("L").convert("RGB")

    def _erase(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        area = _between(min(0.02, self.erase_max_area), self.erase_max_area, draws[0])
        result = picture.copy()
        result.paste((128, 128, 128), _rectangle(picture.size, area, 3, draws[1:]))
        return result

    def _flip(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def _between(low: float, high: float, draw: float) -> float:
    return low + (high - low) * draw


def _within(limit: float, draw: float) -> float:
    return _between(-limit, limit, draw)


def _rectangle(
    size: tuple[int, int], area: float, max_aspect: float, draws: Sequence[float]
) -> tuple[int, int, int, int]:
    """A box with the share `area` of the picture, as elongated as fits."""
    stretch = min(max_aspect, 1 / max(area, 1e-9)) ** _within(1, draws[0])
    width = round(size[0] * math.sqrt(area * stretch))
    height = round(size[1] * math.sqrt(area / stretch))
    left, top = int(draws[1] * (size[0] - width + 1)), int(draws[2] * (size[1] - height + 1))
    return left, top, left + width, top + height
