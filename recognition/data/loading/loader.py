"""Training batches that depend only on the seed and the step."""

import logging
import math
import mmap
import sys
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from recognition.data.dataset import FaceDataset
from recognition.data.images import resize
from recognition.data.loading.augmentation import DRAWS_PER_SAMPLE, Augmentation
from recognition.data.loading.blends import DRAWS_PER_BLEND, blend
from recognition.data.loading.sampler import sample_indices, uniform_draws
from recognition.data.loading.workers import TASKS_AHEAD, map_in_workers
from recognition.distributed import balanced_shard
from recognition.errors import InputError
from recognition.seeding import derive_seed

logger = logging.getLogger(__name__)

_MAX_REPLACEMENTS = 200


@dataclass
class Batch:
    """This rank's share of one step."""

    images: Tensor  # uint8 RGB (N, 3, size, size)
    labels: Tensor  # int64 (N,)
    indices: Tensor  # int64 (N,): the images' positions in the data set, after any replacement
    unreadable: list[str]  # the names of the images that were replaced
    extra_images: Tensor | None = None  # from a second set, and without labels


@dataclass
class _Loaded:
    """What a worker reports besides the pixels."""

    indices: np.ndarray
    unreadable: list[tuple[int, str]] = field(default_factory=list)  # index and reason
    unaligned: tuple[int, tuple[int, int]] | None = None  # index and size of one such image


class TrainingBatches:
    """Step k takes positions [k·B, (k+1)·B) of an endless stream of shuffled epochs.

    `batch_size` B is global, and each rank gets its balanced shard. The samples and their
    augmentation are the same for any number of ranks and workers.

    The share `blend` of the samples are blends of several faces, and their labels mean nothing.
    The batches of `extra` become these batches' `extra_images`.
    """

    def __init__(
        self,
        dataset: FaceDataset,
        *,
        batch_size: int,
        image_size: int,
        augmentation: Augmentation,
        seed: int,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        pin_memory: bool = False,
        max_unreadable_share: float = 0.01,
        blend: float = 0.0,
        extra: "TrainingBatches | None" = None,
    ) -> None:
        self._blend, self._extra = blend, extra
        self.dataset = dataset
        self._batch_size, self._image_size, self._seed = batch_size, image_size, seed
        self._augmentation = augmentation
        self._rank, self._shard = rank, balanced_shard(batch_size, world_size, rank)
        self._workers, self._pin_memory = workers, pin_memory
        self._max_unreadable_share = max_unreadable_share

    def starting_at(self, step: int) -> Generator[Batch, None, None]:
        """The batches of `step`, `step` + 1, ... without end. Closing it stops the workers.

        Too many unreadable images raise InputError, on the ranks that met them.
        """
        if self._extra is None:
            yield from self._own_batches(step)
            return
        warned = False
        with (
            closing(self._own_batches(step)) as own,
            closing(self._extra.starting_at(step)) as more,
        ):
            for batch, extra in zip(own, more, strict=True):
                if extra.unreadable and not warned:
                    warned = True
                    logger.warning(
                        f"{extra.unreadable[0]} in {self._extra.dataset.source} is unreadable. "
                        "Such images are replaced by others."
                    )
                batch.extra_images = extra.images
                yield batch

    def _own_batches(self, step: int) -> Generator[Batch, None, None]:
        shape = (len(self._shard), 3, self._image_size, self._image_size)
        count = max(1, self._workers * TASKS_AHEAD)
        # Anonymous shared memory: a container's small /dev/shm does not limit it.
        memory = mmap.mmap(-1, max(1, count * math.prod(shape)))
        slots = np.ndarray((count, *shape), np.uint8, memory)
        steps = range(step, sys.maxsize)
        unreadable: dict[int, str] = {}
        results = map_in_workers(lambda k: self._load(k, slots[k % count]), steps, self._workers)
        with closing(results):
            for current, loaded in zip(steps, results, strict=False):
                if loaded.unaligned is not None and self._rank == 0:
                    self.dataset.warn_unaligned(*loaded.unaligned, self._image_size)
                if loaded.unreadable:
                    unreadable.update(loaded.unreadable)
                    self._check_share(unreadable, (current - step + 1) * len(self._shard))
                images = torch.empty(
                    shape, dtype=torch.uint8, device="cpu", pin_memory=self._pin_memory
                )
                images.numpy()[...] = slots[current % count]
                labels = torch.from_numpy(self.dataset.labels[loaded.indices].astype(np.int64))
                yield Batch(
                    images,
                    labels.pin_memory() if self._pin_memory else labels,
                    torch.from_numpy(loaded.indices),
                    [self.dataset.image_name(index) for index, _ in loaded.unreadable],
                )

    def _load(self, step: int, pixels: np.ndarray) -> _Loaded:
        positions = step * self._batch_size + np.arange(self._shard.start, self._shard.stop)
        loaded = _Loaded(sample_indices(self._seed, len(self.dataset), positions))
        draws = uniform_draws(self._seed, "augmentation", positions, DRAWS_PER_SAMPLE).tolist()
        blends = []
        if self._blend:
            blends = uniform_draws(self._seed, "blend", positions, 1 + DRAWS_PER_BLEND).tolist()
        size = self._image_size
        for row, position in enumerate(positions.tolist()):
            index, picture = self._readable(int(loaded.indices[row]), position, loaded)
            loaded.indices[row] = index
            if picture.size != (size, size):
                if self.dataset.may_be_unaligned(index, picture.size, size):
                    loaded.unaligned = loaded.unaligned or (index, picture.size)
                picture = resize(picture, size)
            if blends and blends[row][0] < self._blend:
                picture = blend(picture, partial(self._any_face, position, loaded), blends[row][1:])
            picture = self._augmentation.apply(picture, draws[row])
            interleaved = np.frombuffer(picture.tobytes(), np.uint8).reshape(size, size, 3)
            pixels[row] = interleaved.transpose(2, 0, 1)
        return loaded

    def _any_face(self, position: int, loaded: _Loaded, draw: float) -> Image.Image:
        index, mirrored = divmod(int(draw * 2 * len(self.dataset)), 2)
        picture = resize(self._readable(index, position, loaded)[1], self._image_size)
        return picture.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else picture

    def _readable(self, index: int, position: int, loaded: _Loaded) -> tuple[int, Image.Image]:
        """The image, or else a replacement drawn from the whole set."""
        for attempt in range(_MAX_REPLACEMENTS):
            try:
                return index, self.dataset.picture(index)
            except InputError as error:
                if attempt == 0:
                    loaded.unreadable.append((index, str(error)))
            index = derive_seed(self._seed, "replacement", position, attempt) % len(self.dataset)
        raise InputError(
            f"{_MAX_REPLACEMENTS} images of {self.dataset.source} in a row are unreadable. "
            f"The first: {loaded.unreadable[-1][1]}"
        )

    def _check_share(self, unreadable: dict[int, str], drawn: int) -> None:
        """Stop once the set's share is over the limit, for certain or well beyond chance."""
        share, seen = self._max_unreadable_share, min(drawn, len(self.dataset))
        beyond_chance = share * seen + 5 * math.sqrt(share * seen) + 5
        if len(unreadable) > min(share * len(self.dataset), beyond_chance):
            raise InputError(
                f"{len(unreadable):,} of the {seen:,} images read so far from "
                f"{self.dataset.source} are unreadable, more than max_unreadable_share = {share:g} "
                "allows. `recognition data check` lists them all; mend or exclude them, or raise "
                f"the share. The first: {next(iter(unreadable.values()))}"
            )
