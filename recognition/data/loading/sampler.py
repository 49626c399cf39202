"""The endless stream of samples. Everything is a function of (seed, position in the stream).

A blend is a face of nobody, made of several. A teacher's embedding of it is one that no image of
the set has, so a small set can show a student how the teacher treats far more identities.
"""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from PIL import Image

from recognition.data.dataset import FaceDataset
from recognition.data.views import set_of
from recognition.distributed import derive_seed

_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_PATCH_ROWS, _PATCH_COLUMNS = 4, 3
DRAWS_PER_BLEND = 3 + _PATCH_ROWS * _PATCH_COLUMNS
# As shares of the height: a seam near the eyes, and one between the nose and the mouth.
_SEAMS = ((0.36, 0.58), (0.62, 0.8))
_SEAM_SOFTNESS = 0.027
# Makes most of a patch come from one face.
_STEEP = (255 / (1 + np.exp((127.5 - np.arange(256)) / 25))).round().astype(int).tolist()


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser, on uint64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _random_words(seed: int, purpose: str, counters: np.ndarray, count: int) -> np.ndarray:
    """(len(counters), count) random uint64, each row depending only on its counter."""
    rows = _mix(counters.astype(np.uint64) * _GOLDEN + np.uint64(derive_seed(seed, purpose)))
    return _mix(rows[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)


def uniform_draws(seed: int, purpose: str, positions: np.ndarray, count: int) -> np.ndarray:
    """(len(positions), count) numbers in [0, 1)."""
    return (_random_words(seed, purpose, positions, count) >> np.uint64(11)) * 2.0**-53


def sample_indices(seed: int, size: int, positions: np.ndarray) -> np.ndarray:
    """The images at `positions` of a stream in which each epoch is a permutation of `size`.

    A Feistel network permutes the smallest square that holds `size`, and is applied again to
    what lands outside. So a permutation takes no memory, and any step can be reached at once.
    """
    epochs, places = np.divmod(positions, size)
    keys = _random_words(seed, "order", epochs, _ROUNDS)
    side = np.uint64(math.isqrt(size - 1) + 1)
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], side)
        for key in keys[pending].T:
            left, right = right, (left + _mix(right + key) % side) % side
        values[pending] = left * side + right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def chances_of(dataset: FaceDataset, weights: Sequence[float] | None, balance: float) -> np.ndarray:
    """The running sum of the images' shares of an epoch. `weights` are those of a mix's sets."""
    shares = (np.bincount(dataset.labels).clip(min=1) ** -float(balance))[dataset.labels]
    if weights is not None and len(weights) > 1:
        images, key = range(len(dataset)), partial(set_of, dataset)
        ends = [bisect(images, number + 1, key=key) for number in range(len(weights))]
        shares *= np.repeat(weights, np.diff(ends, prepend=0))
    return np.divide(shares.cumsum(out=shares), shares[-1], out=shares)


def weighted_indices(seed: int, chances: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """An epoch's draws are evenly spaced along `chances`, from a random start, and shuffled.

    So each image comes as often as its share says, rounded up or down.
    """
    size = len(chances)
    starts = uniform_draws(seed, "spacing", positions // size, 1)[:, 0]
    places = (sample_indices(seed, size, positions) + starts) / size
    return chances.searchsorted(places, "right").clip(max=size - 1)


def blend(
    picture: Image.Image, other: Callable[[float], Image.Image], draws: Sequence[float]
) -> Image.Image:
    """`draws` holds DRAWS_PER_BLEND numbers in [0, 1). `other` gives a face for such a number."""
    kind, *rest = draws
    if kind < 0.2:
        return Image.blend(picture, other(rest[0]), 0.3 + 0.4 * rest[1])
    if kind < 0.6:
        for number, (highest, lowest) in enumerate(_SEAMS):
            seam = highest + (lowest - highest) * rest[2 + number]
            rows = (np.arange(picture.height) + 0.5) / picture.height
            below = 255 / (1 + np.exp((seam - rows) / _SEAM_SOFTNESS))
            mask = Image.fromarray(below.round().astype(np.uint8)[:, None])
            picture = Image.composite(other(rest[number]), picture, mask.resize(picture.size))
        return picture
    cells = (256 * np.reshape(rest[2:], (_PATCH_ROWS, _PATCH_COLUMNS))).astype(np.uint8)
    smooth = Image.fromarray(cells).resize(picture.size, Image.Resampling.BICUBIC)
    return Image.composite(other(rest[0]), picture, smooth.point(_STEEP))
