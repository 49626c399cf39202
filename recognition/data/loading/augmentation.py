"""Changes to training images, each from its own row of random numbers.

The loader flips. All else acts on whole batches on the training device, in a fixed number of
launches, and is mirrored where the image was flipped.
"""

import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor
from torch.nn import functional

from recognition.data.images import ALIGNED_SIZE
from recognition.errors import InputError, check_range

_DRAWS_PER_OPERATION = 5  # whether it applies, and up to four parameters
# A new one goes last, so that the others keep their draws.
_OPERATIONS: tuple[str, ...] = (
    "affine",
    "crop",
    "low_resolution",
    "blur",
    "color",
    "grey",
    "erase",
    "flip",
)
_OPERATIONS += ("mask", "tiny")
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
Box = tuple[int, int, int, int]
_LUMA = np.array([0.299, 0.587, 0.114])
_CLOTHS = ((235, 235, 235), (150, 195, 230), (25, 25, 28))  # the commonest colours of masks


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
    mask: float = 0.0  # probability of a drawn mask over the nose and mouth
    tiny: float = 0.0  # probability that an unmasked face passes through a JPEG of 12 to 24 pixels

    def __post_init__(self) -> None:
        for field in fields(self):
            value, limit = getattr(self, field.name), _UPPER_LIMITS.get(field.name, 1.0)
            check_range(f"augmentation.{field.name}", value, at_least=0, at_most=limit)

    def flips(self, draws: Sequence[float]) -> bool:
        """The loader does that, as it costs nothing there. `draws` has DRAWS_PER_SAMPLE numbers."""
        return draws[_FIRST_DRAWS["flip"]] < self.flip

    def chosen(self, draws: Sequence[float]) -> dict[str, Sequence[float]]:
        """The operations that apply to a sample, in order, each with its parameters' draws."""
        # Each has draws of its own, so turning one on does not change what the others do.
        return {
            name: draws[first + 1 : first + _DRAWS_PER_OPERATION]
            for name, first in _FIRST_DRAWS.items()
            if draws[first] < getattr(self, name)
        }

    def to_source(self, side: int, draws: Sequence[float]) -> tuple[float, ...]:
        """The two rows of the affine map from a pixel's place to the place that it shows."""
        limits = self.affine_degrees, self.affine_scale, self.affine_shift, self.affine_shift
        degrees, zoom, *shifts = map(_within, limits, draws)
        angle, middle = math.radians(degrees), side / 2
        x, y = (middle + shift * side for shift in shifts)
        cos, sin = math.cos(angle) / (1 + zoom), math.sin(angle) / (1 + zoom)
        return cos, sin, middle - cos * x - sin * y, -sin, cos, middle + sin * x - cos * y

    def kept_box(self, side: int, draws: Sequence[float]) -> Box:
        return _rectangle(side, _between(self.crop_min_area, 1, draws[0]), 4 / 3, draws[1:])

    def erased_box(self, side: int, draws: Sequence[float]) -> Box:
        area = _between(min(0.02, self.erase_max_area), self.erase_max_area, draws[0])
        return _rectangle(side, area, 3, draws[1:])

    def color_factors(self, draws: Sequence[float]) -> list[float]:
        """For brightness, contrast and saturation."""
        strengths = self.color_brightness, self.color_contrast, self.color_saturation
        return [1 + change for change in map(_within, strengths, draws)]


@dataclass(frozen=True)
class UserAugmentation:
    """A user's change to a picture. It comes before the built-in operations."""

    name: str
    change: Callable[[Image.Image, np.random.Generator], Image.Image]

    def apply(self, picture: Image.Image, seed: int) -> Image.Image:
        # A copy, as the user's code may draw on a picture that its set keeps.
        result, size = self.change(picture.copy(), np.random.default_rng(seed)), picture.size
        if not isinstance(result, Image.Image) or result.mode != "RGB" or result.size != size:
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


def _rectangle(side: int, area: float, max_aspect: float, draws: Sequence[float]) -> Box:
    """A box with the share `area` of the picture, as elongated as fits."""
    stretch = min(max_aspect, 1 / max(area, 1e-9)) ** _within(1, draws[0])
    width = round(side * math.sqrt(area * stretch))
    height = round(side * math.sqrt(area / stretch))
    left, top = int(draws[1] * (side - width + 1)), int(draws[2] * (side - height + 1))
    return left, top, left + width, top + height


@dataclass
class BatchChanges:
    """What is to be done to each of N images of S×S pixels. It lacks what none of them needs.

    covered (K,)            the images that get a face mask, or are replaced by a tiny copy
    covers (K, 4, S, S)     for each of them, that as uint8 RGBA
    warps (N, 2, 2, S)      the source's x and y, as a part by column plus a part by row
    kept, erased (N, 2, S)  whether a column, and whether a row, is inside the rectangle
    filtered (M,)           the images that are blurred or shrunk
    filters (M, S, S)       for each of them, the linear map along either axis
    colors (N, 5, 3)        the three factors, the weights of grey, and the matrix of saturation
    """

    arrays: dict[str, Tensor]

    @staticmethod
    def plan(
        augmentation: Augmentation,
        draws: Sequence[Sequence[float]],
        images: Tensor,
        pin_memory: bool,
    ) -> "BatchChanges":
        chosen, side = list(map(augmentation.chosen, draws)), images.shape[-1]
        needed, arrays = set[str]().union(*chosen), {}

        def each(name: str, parameters: Callable[[Any], object], otherwise: object) -> np.ndarray:
            return np.array([parameters(row[name]) if name in row else otherwise for row in chosen])

        def applies(name: str) -> np.ndarray:
            return np.array([name in sample for sample in chosen])

        mirrored, grey = applies("flip"), applies("grey")
        if needed & {"mask", "tiny"}:
            rows = arrays["covered"] = np.flatnonzero(applies("mask") | applies("tiny"))
            arrays["covers"] = np.stack([_cover(chosen[n], images[n]) for n in rows])
        if "affine" in needed:
            maps = each("affine", partial(augmentation.to_source, side), (1, 0, 0, 0, 1, 0))
            arrays["warps"] = _warps(maps.reshape(-1, 2, 3), mirrored, side)
        if "crop" in needed:
            boxes = each("crop", partial(augmentation.kept_box, side), (0, 0, side, side))
            arrays["kept"] = _inside(boxes, mirrored, side)
        if needed & {"low_resolution", "blur"}:
            rows = np.flatnonzero(applies("low_resolution") | applies("blur"))
            arrays["filtered"] = rows
            arrays["filters"] = np.stack([_filter(augmentation, chosen[n], side) for n in rows])
        if needed & {"color", "grey"}:
            arrays["colors"] = _colors(each("color", augmentation.color_factors, [1.0] * 3), grey)
        if "erase" in needed:
            boxes = each("erase", partial(augmentation.erased_box, side), (0, 0, 0, 0))
            arrays["erased"] = _inside(boxes, mirrored, side)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if pin_memory:
            tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
        return BatchChanges(tensors)

    def apply(self, images: Tensor) -> Tensor:
        """uint8 (N, 3, S, S) in and out, on any device."""
        if not self.arrays:
            return images
        moved = {
            name: array.to(images.device, non_blocking=True) for name, array in self.arrays.items()
        }
        values = images.float()
        if (covers := moved.get("covers")) is not None:
            bare, opacity = values[moved["covered"]], covers[:, 3:] / 255
            values[moved["covered"]] = bare.lerp(covers[:, :3].float(), opacity)
        if (warps := moved.get("warps")) is not None:
            grid = warps[:, :, 0, None, :] + warps[:, :, 1, :, None]
            values = functional.grid_sample(values, grid.permute(0, 2, 3, 1), align_corners=False)
        if (kept := moved.get("kept")) is not None:
            values *= _mask(kept)
        if (filters := moved.get("filters")) is not None:
            chosen = values[moved["filtered"]]
            across = (chosen.flatten(1, 2) @ filters.mT).view_as(chosen)
            values[moved["filtered"]] = (filters[:, None] @ across).clamp_(0, 255)
        if (colors := moved.get("colors")) is not None:
            values = _recolored(values.flatten(2), colors).view(images.shape)
        images = values.round_().to(torch.uint8)
        if (erased := moved.get("erased")) is not None:
            images.masked_fill_(_mask(erased), MID_GREY)
        return images


def _cover(chosen: dict[str, Sequence[float]], image: Tensor) -> np.ndarray:
    side = image.shape[-1]
    if "mask" in chosen:
        cover = _face_mask(chosen["mask"][0], side)
        cover = ImageOps.mirror(cover) if "flip" in chosen else cover
    else:
        size, quality, down, up = chosen["tiny"]
        small, picture = round(12 * 2**size), Image.fromarray(image.permute(1, 2, 0).numpy())
        picture = picture.resize((small, small), _FILTERS[1 + int(4 * down)])
        picture.save(saved := io.BytesIO(), "JPEG", quality=round(_between(50, 95, quality)))
        cover = Image.open(saved).resize((side, side), _FILTERS[1 if up < 0.3 else 3])
    return np.asarray(cover.convert("RGBA")).transpose(2, 0, 1)


def _face_mask(draw: float, side: int) -> Image.Image:
    """Of any cut, colour and pattern, where an aligned face of 112 pixels has its nose and chin."""
    generator = np.random.default_rng(int(draw * 2**53))
    between = generator.uniform
    nose, top, outline = between(46, 66), between(54, 72), []
    for way in (-1, 1):
        cheek, ear = 56 + way * between(34, 52), top + between(0, 14)
        jaw, chin = (cheek - way * between(0, 10), 96), (nose + way * between(12, 28), 116)
        outline += [(nose + way * 4, top), (nose + way * 16, top + 4), (cheek, ear), jaw, chin][
            ::-way
        ]
    stencil = Image.new("L", (2 * ALIGNED_SIZE,) * 2)
    ImageDraw.Draw(stencil).polygon([(2 * x, 2 * y) for x, y in outline], fill=255)
    colour = generator.choice(np.vstack([_CLOTHS, between(0, 255, 3)]))
    # Folds run across. One mask in four has a coloured print instead.
    is_printed = generator.random() < 0.25
    cells = (
        (*generator.integers(8, 40, 2), 3) if is_printed else (*generator.integers(2, (24, 8)), 1)
    )
    pattern = colour + generator.normal(0, between(4, 60 if is_printed else 30), cells)
    cloth = Image.fromarray(pattern.clip(0, 255).astype(np.uint8)).resize((side, side))
    cloth.putalpha(stencil.resize((side, side), Image.Resampling.BOX))
    return cloth


def _recolored(values: Tensor, colors: Tensor) -> Tensor:
    brightness, contrast = colors[:, 0, :2, None, None].unbind(1)
    values.mul_(brightness).clamp_(max=255)
    grey = colors[:, 1, None] @ values.mean(2, keepdim=True)
    values.mul_(contrast).add_(grey.addcmul_(grey, contrast, value=-1)).clamp_(0, 255)
    return (colors[:, 2:] @ values).clamp_(0, 255)


def _mask(inside: Tensor) -> Tensor:
    return inside[:, None, 0, None, :] & inside[:, None, 1, :, None]


def _warps(to_source: np.ndarray, mirrored: np.ndarray, side: int) -> np.ndarray:
    parts = to_source[:, :, :2, None] * (np.arange(side) + 0.5) * (2 / side)
    parts[:, :, 1] += to_source[:, :, 2:] * (2 / side) - 1
    parts[mirrored, :, 0] = parts[mirrored, :, 0, ::-1]
    parts[mirrored, 0] *= -1
    return parts.astype(np.float32)


def _inside(boxes: np.ndarray, mirrored: np.ndarray, side: int) -> np.ndarray:
    edges, places = boxes.reshape(-1, 2, 2, 1), np.arange(side)
    inside = (edges[:, 0] <= places) & (places < edges[:, 1])
    inside[mirrored, 0] = inside[mirrored, 0, ::-1]
    return inside


def _colors(factors: np.ndarray, grey: np.ndarray) -> np.ndarray:
    saturation = np.where(grey, 0, factors[:, 2])[:, None, None]
    matrices = saturation * np.eye(3) + (1 - saturation) * _LUMA
    rows = [factors[:, None], np.broadcast_to(_LUMA, (len(grey), 1, 3)), matrices]
    return np.concatenate(rows, axis=1, dtype=np.float32)


def _filter(
    augmentation: Augmentation, chosen: dict[str, Sequence[float]], side: int
) -> np.ndarray:
    matrix = np.eye(side, dtype=np.float32)
    if draws := chosen.get("low_resolution"):
        small = max(1, round(_between(augmentation.low_resolution_min_side, 1, draws[0]) * side))
        down, up = (_FILTERS[int(draw * len(_FILTERS))] for draw in draws[1:3])
        matrix = _resampling(small, side, up) @ _resampling(side, small, down)
    if draws := chosen.get("blur"):
        sigma = max(draws[0] * augmentation.blur_max_sigma * side / ALIGNED_SIZE, 0.01)
        places = np.arange(side)
        weights = np.exp(-0.5 * (places / sigma) ** 2)
        weights = np.where(weights > 1e-6, weights, 0)[abs(places[:, None] - places)]
        matrix = (weights / weights.sum(1, keepdims=True)).astype(np.float32) @ matrix
    return matrix


@lru_cache(maxsize=1024)
def _resampling(before: int, after: int, kind: Image.Resampling) -> np.ndarray:
    """(after, before): what Pillow's resizing does along one axis."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.asarray(identity.resize((before, after), kind))
