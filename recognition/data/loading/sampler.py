"""The endless stream of samples. Everything is a function of (seed, position in the stream)."""

import math

import numpy as np

from recognition.seeding import derive_seed

_ROUNDS = 8
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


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
