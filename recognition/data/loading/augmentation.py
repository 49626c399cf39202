"""Augmentation of one picture from its own row of random numbers.

The operations are Pillow's, which torchvision's functional forms also call for pictures. Calling
them directly spares every process the seconds that importing torchvision takes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from recognition.data.images import ALIGNED_SIZE
from recognition.errors import InputError, check_range

_DRAWS_PER_OPERATION = 5  # whether it applies, and up to four parameters
_OPERATIONS = ("affine", "crop", "low_resolution", "blur", "color", "grey", "erase", "flip")
_FIRST_DRAWS = {name: number * _DRAWS_PER_OPERATION for number, name in enumerate(_OPERATIONS)}
DRAWS_PER_SAMPLE = len(_OPERATIONS) * _DRAWS_PER_OPERATION
MID_GREY = 128
_UPPER_LIMITS = {"affine_degrees": 180.0, "affine_scale": 0.9, "blur_max_sigma": 20.0}
_FILTERS = (
    Image.Resampling.NEAREST,
    Image.Resampling.BILINEAR,
    Image.Resampling.BOX,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
)

Size = tuple[int, int]
Box = tuple[int, int, int, int]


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
    batched: bool = False  # all but the flip acts on whole batches, on the training device

    def __post_init__(self) -> None:
        for field in fields(self):
            value, limit = getattr(self, field.name), _UPPER_LIMITS.get(field.name, 1.0)
            check_range(f"augmentation.{field.name}", value, at_least=0, at_most=limit)

    def apply(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        """`draws` holds DRAWS_PER_SAMPLE numbers in [0, 1). `picture` is RGB and is not changed."""
        for name, own in self.chosen(draws).items():
            if name == "flip" or not self.batched:
                picture = getattr(self, f"_{name}")(picture, own)
        return picture

    def chosen(self, draws: Sequence[float]) -> dict[str, Sequence[float]]:
        """The operations that apply to a sample, in order, each with its parameters' draws."""
        # Each has draws of its own, so turning one on does not change what the others do.
        return {
            name: draws[first + 1 : first + _DRAWS_PER_OPERATION]
            for name, first in _FIRST_DRAWS.items()
            if draws[first] < getattr(self, name)
        }

    def to_source(self, size: Size, draws: Sequence[float]) -> tuple[float, ...]:
        """The two rows of the affine map from a pixel's place to the place that it shows."""
        angle = math.radians(_within(self.affine_degrees, draws[0]))
        scale = 1 + _within(self.affine_scale, draws[1])
        x, y = size[0] / 2, size[1] / 2
        moved_x = x + _within(self.affine_shift, draws[2]) * size[0]
        moved_y = y + _within(self.affine_shift, draws[3]) * size[1]
        cos, sin = math.cos(angle) / scale, math.sin(angle) / scale
        return (
            *(cos, sin, x - cos * moved_x - sin * moved_y),
            *(-sin, cos, y + sin * moved_x - cos * moved_y),
        )

    def kept_box(self, size: Size, draws: Sequence[float]) -> Box:
        return _rectangle(size, _between(self.crop_min_area, 1, draws[0]), 4 / 3, draws[1:])

    def erased_box(self, size: Size, draws: Sequence[float]) -> Box:
        area = _between(min(0.02, self.erase_max_area), self.erase_max_area, draws[0])
        return _rectangle(size, area, 3, draws[1:])

    def shrinking(
        self, size: Size, draws: Sequence[float]
    ) -> tuple[Size, Image.Resampling, Image.Resampling]:
        """The small size, and the filters for the way down and the way up."""
        share = _between(self.low_resolution_min_side, 1, draws[0])
        down, up = (_FILTERS[int(draw * len(_FILTERS))] for draw in draws[1:3])
        return (max(1, round(share * size[0])), max(1, round(share * size[1]))), down, up

    def sigma(self, size: Size, draws: Sequence[float]) -> float:
        return draws[0] * self.blur_max_sigma * size[0] / ALIGNED_SIZE

    def color_factors(self, draws: Sequence[float]) -> list[float]:
        """For brightness, contrast and saturation."""
        strengths = self.color_brightness, self.color_contrast, self.color_saturation
        return [1 + _within(own, draw) for own, draw in zip(strengths, draws, strict=False)]

    def _affine(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        size, to_source = picture.size, self.to_source(picture.size, draws)
        return picture.transform(size, Image.Transform.AFFINE, to_source, Image.Resampling.BILINEAR)

    def _crop(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        box, result = self.kept_box(picture.size, draws), Image.new("RGB", picture.size)
        result.paste(picture.crop(box), box)
        return result

    def _low_resolution(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        small, down, up = self.shrinking(picture.size, draws)
        return picture.resize(small, down).resize(picture.size, up)

    def _blur(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        return picture.filter(ImageFilter.GaussianBlur(self.sigma(picture.size, draws)))

    def _color(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
        for enhancer, factor in zip(enhancers, self.color_factors(draws), strict=True):
            if factor != 1:
                picture = enhancer(picture).enhance(factor)
        return picture

    def _grey(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        return picture.convert("L").convert("RGB")

    def _erase(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        result = picture.copy()
        result.paste((MID_GREY,) * 3, self.erased_box(picture.size, draws))
        return result

    def _flip(self, picture: Image.Image, draws: Sequence[float]) -> Image.Image:
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


@dataclass(frozen=True)
class OwnAugmentation:
    """A user's change to a picture. It comes before the built-in operations."""

    name: str
    change: Callable[[Image.Image, np.random.Generator], Image.Image]

    def apply(self, picture: Image.Image, seed: int) -> Image.Image:
        # A copy, as the user's code may draw on a picture that its set keeps.
        result = self.change(picture.copy(), np.random.default_rng(seed))
        if not isinstance(result, Image.Image) or (result.mode, result.size) != (
            "RGB",
            picture.size,
        ):
            raise InputError(
                f"augmentation: {self.name} must return a PIL image in RGB, of the size that it is "
                f"given, but returned {result!r:.80}."
            )
        return result

    def check_repeatable(self, size: int) -> None:
        noise = np.random.default_rng(0).integers(256, size=(size, size, 3), dtype=np.uint8)
        picture = Image.fromarray(noise)
        for seed in range(32):
            if self.apply(picture, seed).tobytes() != self.apply(picture, seed).tobytes():
                raise InputError(
                    f"augmentation: {self.name} gave two results for the same picture and "
                    "generator, so a resumed run would differ. Take every random number from the "
                    "generator that it is given."
                )


def _between(low: float, high: float, draw: float) -> float:
    return low + (high - low) * draw


def _within(limit: float, draw: float) -> float:
    return _between(-limit, limit, draw)


def _rectangle(size: Size, area: float, max_aspect: float, draws: Sequence[float]) -> Box:
    """A box with the share `area` of the picture, as elongated as fits."""
    stretch = min(max_aspect, 1 / max(area, 1e-9)) ** _within(1, draws[0])
    width = round(size[0] * math.sqrt(area * stretch))
    height = round(size[1] * math.sqrt(area / stretch))
    left, top = int(draws[1] * (size[0] - width + 1)), int(draws[2] * (size[1] - height + 1))
    return left, top, left + width, top + height
