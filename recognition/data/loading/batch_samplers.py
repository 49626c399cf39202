"""Other ways to choose a step's images than shuffled epochs. Each is a function of the step."""

from collections.abc import Callable
from typing import Any

import numpy as np

from recognition.data.loading.sampler import sample_indices, uniform_draws
from recognition.distributed import derive_seed
from recognition.errors import InputError

BatchSampler = Callable[[int], np.ndarray]  # from a step to the indices of its global batch


class PeopleAndImages:
    """Batches of different people, with `per_person` images of each, side by side.

    The people come in shuffled rounds. Someone with too few images has some of them twice.
    """

    def __init__(self, labels: np.ndarray, batch_size: int, seed: int, per_person: int) -> None:
        self._sizes = np.bincount(labels)
        self._people, remainder = divmod(batch_size, per_person)
        if remainder or not 0 < self._people <= len(self._sizes):
            raise InputError(
                f"data.images_per_identity is {per_person}, so train.batch_size must be a multiple "
                f"of that, and at most {per_person * len(self._sizes):,} for this set's "
                f"{len(self._sizes):,} people. It is {batch_size:,}."
            )
        self._seed, self._per_person = seed, per_person
        self._by_person = np.argsort(labels, kind="stable").astype(np.int32)
        self._starts = self._sizes.cumsum() - self._sizes

    def __call__(self, step: int) -> np.ndarray:
        count = len(self._sizes)
        round_number, place = divmod(step, count // self._people)
        positions = round_number * count + place * self._people + np.arange(self._people)
        people = sample_indices(derive_seed(self._seed, "people"), count, positions)
        sizes = self._sizes[people]
        draws = uniform_draws(self._seed, "images of a person", positions, self._per_person)
        chosen = np.empty((self._people, self._per_person), np.int64)
        for column in range(self._per_person):  # Draw among the images that are left.
            turn = column % sizes
            image = (draws[:, column] * (sizes - turn)).astype(np.int64)
            is_of_this_round = np.arange(column) >= (column - turn)[:, None]
            for taken in np.sort(np.where(is_of_this_round, chosen[:, :column], sizes[:, None])).T:
                image += image >= taken
            chosen[:, column] = image
        return self._by_person[self._starts[people, None] + chosen].ravel().astype(np.int64)


class CheckedSampler:
    """A user's sampler, whose answers are checked. Making one tries that it needs no state."""

    def __init__(self, name: str, sampler: Any, batch_size: int, images: int) -> None:
        self._name, self._sampler = name, sampler
        self._batch_size, self._images = batch_size, images
        first, _, again = self(0), self(1), self(0)
        if not np.array_equal(first, again):
            raise InputError(
                f"data.sampler: {name} gave two different batches for step 0, so a run could not "
                "resume exactly. Draw from np.random.default_rng([seed, step])."
            )

    def __call__(self, step: int) -> np.ndarray:
        indices = np.array(self._sampler(step))
        if indices.shape != (self._batch_size,) or indices.dtype.kind not in "iu":
            raise InputError(
                f"data.sampler: {self._name} gave {indices.dtype} of shape {indices.shape} for "
                f"step {step:,}. Return {self._batch_size:,} whole numbers, for all ranks together."
            )
        if indices.min() < 0 or indices.max() >= self._images:
            raise InputError(
                f"data.sampler: {self._name} gave indices from {indices.min():,} to "
                f"{indices.max():,} for step {step:,}. They must be from 0 to {self._images - 1:,}."
            )
        return indices.astype(np.int64)
