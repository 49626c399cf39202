"""Drawn portraits, on which a model can be tried where no photograph is at hand."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter
from torch import Tensor

from recognition.data.images import ALIGNED_SIZE, resize, to_tensor

_FINENESS = 3  # Drawn this many times larger, so that edges come out smooth.
_SKIN, _HAIR, _EYE_WHITE = np.array([[225, 175, 150], [90, 65, 45], [200, 190, 185]])


def portraits(count: int, size: int, sitting: int = 0) -> Tensor:
    """uint8 (count, 3, size, size), aligned. Each `sitting` has the same people in new light."""
    pictures = (_portrait(person, sitting) for person in range(count))
    return torch.stack([to_tensor(resize(picture, size)) for picture in pictures])


def _portrait(person: int, sitting: int) -> Image.Image:
    shape = np.random.default_rng([0, person]).uniform
    light = np.random.default_rng([1, person, sitting]).uniform
    skin = _SKIN * light(0.65, 1.05) * light(0.97, 1.03, 3)
    hair = _HAIR * light(0.4, 1.0)
    canvas = Image.new("RGB", (ALIGNED_SIZE * _FINENESS,) * 2)
    pen = ImageDraw.Draw(canvas)

    def oval(x: float, y: float, half_width: float, half_height: float, colour: np.ndarray) -> None:
        box = np.array([x - half_width, y - half_height, x + half_width, y + half_height])
        pen.ellipse((_FINENESS * box).tolist(), tuple(colour.clip(0, 255).astype(int).tolist()))

    middle, cheeks = ALIGNED_SIZE / 2, shape(38, 48)
    oval(middle, middle, 100, 100, light(30, 220) * light(0.8, 1.2, 3))  # the background
    oval(middle, 45, cheeks + 7, 55, hair)
    oval(middle, shape(60, 68), cheeks, shape(48, 54), skin)

    apart, eye_width, eye_height = shape(16, 19.5), shape(6, 9.5), shape(2, 4)
    brow_y, brow_width, brow_height = shape(38.5, 44.5), shape(8, 13), shape(1, 3)
    for x in (middle - apart, middle + apart):
        oval(x, 51, eye_width + 4, eye_height + 4, 0.8 * skin)
        oval(x, 51.5, eye_width, eye_height, _EYE_WHITE)
        oval(x, 51.5, 3.3, min(3.3, eye_height), 0.6 * hair)
        oval(x, brow_y, brow_width, brow_height, hair)

    nose_y, nose_width = shape(70, 77), shape(7, 13)
    oval(middle, nose_y, nose_width, 5, 0.75 * skin)
    oval(middle, nose_y - 10, nose_width / 2, 12, 1.08 * skin)
    for x in (middle - nose_width / 2, middle + nose_width / 2):
        oval(x, nose_y + 2, 2.5, 1.5, 0.4 * skin)

    mouth_y, mouth_width = shape(89, 95), shape(12, 19)
    oval(middle, mouth_y, mouth_width, shape(3, 6), skin * [0.85, 0.6, 0.62])
    oval(middle, mouth_y, mouth_width, 0.8, 0.35 * skin)

    flat = resize(canvas, ALIGNED_SIZE).filter(ImageFilter.GaussianBlur(1))
    relief = Image.fromarray(shape(0.8, 1.15, (7, 7)).astype(np.float32))
    shading = np.asarray(relief.resize(flat.size, Image.Resampling.BICUBIC))
    return Image.fromarray((np.asarray(flat) * shading[..., None]).clip(0, 255).astype(np.uint8))
