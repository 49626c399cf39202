"""Drawn images for benchmarks and tests: a pattern for each class, plus noise."""

import hashlib
import math
from functools import cached_property

import numpy as np
from PIL import Image

from recognition.data.dataset import FaceDataset
from recognition.data.images import encode_image
from recognition.data.index.names import LazyNames
from recognition.errors import InputError
from recognition.seeding import derive_seed

_NOISE_SHIFTS = 65_521


class SyntheticDataset(FaceDataset):
    """Classes have equal shares of the images, and are spread evenly if there are too few."""

    format = source = "synthetic"
    _fingerprinted_images = 0

    def __init__(
        self, num_images: int, num_classes: int, image_size: int = 112, seed: int = 0
    ) -> None:
        sizes = {"num_images": num_images, "num_classes": num_classes, "image_size": image_size}
        for name, value in sizes.items():
            if not 1 <= value < 2**31:
                raise InputError(f"Synthetic data needs {name} from 1 to 2³¹ − 1, not {value}.")
        self._count, self._size, self._seed = num_images, image_size, seed
        self.class_names = LazyNames(num_classes, str)
        self._stride = max(1, num_classes // num_images)
        while math.gcd(self._stride, num_classes) != 1:
            self._stride += 1
        generator = np.random.default_rng(derive_seed(seed, "synthetic noise"))
        self._noise = generator.bytes(3 * image_size**2 + _NOISE_SHIFTS)

    def __len__(self) -> int:
        return self._count

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        one_round = np.arange(min(self._count, self.num_classes)) * self._stride % self.num_classes
        return np.tile(one_round.astype(np.int32), -(-self._count // len(one_round)))[: self._count]

    def image_name(self, index: int) -> str:
        return str(index)

    def picture(self, index: int) -> Image.Image:
        label = index * self._stride % self.num_classes
        # Eight rows of four colours, mirrored so that a flip keeps the class.
        half = np.frombuffer(hashlib.shake_128(f"{self._seed}/{label}".encode()).digest(96), "V3")
        cells = half.reshape(8, 4)[:, [0, 1, 2, 3, 3, 2, 1, 0]].tobytes()
        size = (self._size, self._size)
        pattern = Image.frombytes("RGB", (8, 8), cells).resize(size, Image.Resampling.NEAREST)
        noise = Image.frombytes("RGB", size, self._noise[index * 7919 % _NOISE_SHIFTS :])
        return Image.blend(pattern, noise, 0.25)

    def encoded(self, index: int) -> bytes:
        return encode_image(self.picture(index), lossless=True)

    def _layout_digest(self) -> str:
        return f"synthetic/{self._count}/{self.num_classes}/{self._size}/{self._seed}"
