"""Training batches that depend only on the seed and the step, and a thread that fetches them."""

import logging
import math
import mmap
import queue
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from recognition.data.dataset import FaceDataset
from recognition.data.images import PlaneWriter, resize
from recognition.data.loading.augmentation import (
    DRAWS_PER_SAMPLE,
    Augmentation,
    BatchChanges,
    UserAugmentation,
)
from recognition.data.loading.batch_samplers import BatchSampler
from recognition.data.loading.sampler import (
    DRAWS_PER_BLEND,
    blend,
    sample_indices,
    uniform_draws,
    weighted_indices,
)
from recognition.data.loading.workers import TASKS_AHEAD, map_in_workers, map_overlapping
from recognition.distributed import balanced_shard, derive_seed
from recognition.errors import InputError

logger = logging.getLogger(__name__)
_MAX_REPLACEMENTS = 200
_BATCHES_AHEAD = 2
_Read: TypeAlias = tuple[int, Image.Image | str]  # an index, and its picture or why it has none


@dataclass
class Batch:
    """This rank's share of one step."""

    images: Tensor  # uint8 RGB (N, 3, size, size)
    labels: Tensor  # int64 (N,)
    indices: Tensor  # int64 (N,): the images' positions in the data set, after any replacement
    unreadable: list[str]  # the names of the images that were replaced
    extra_images: Tensor | None = None  # from a second set, and without labels
    changes: BatchChanges | None = None  # augmentation that `on` still has to apply
    extra_changes: BatchChanges | None = None

    def on(self, device: torch.device) -> "Batch":
        """Ready for training. The host does not wait for the device."""

        def moved(images: Tensor, changes: BatchChanges | None) -> Tensor:
            images = images.to(device, non_blocking=True)
            return images if changes is None else changes.apply(images)

        extra = None if self.extra_images is None else moved(self.extra_images, self.extra_changes)
        images, labels = moved(self.images, self.changes), self.labels.to(device, non_blocking=True)
        return Batch(images, labels, self.indices, self.unreadable, extra)


class TrainingBatches:
    """Step k takes positions [k·B, (k+1)·B) of an endless stream of shuffled epochs.

    `batch_size` B is global, and each rank gets its balanced shard. The samples and their
    augmentation are the same for any number of ranks and workers.

    The share `blend` of the samples are blends of several faces, and their labels mean nothing.
    With `chances`, from `chances_of`, an epoch draws some images more often than others.
    A `sampler` chooses each step's images in place of the stream.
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
        user_augmentation: UserAugmentation | None = None,
        chances: np.ndarray | None = None,
        sampler: BatchSampler | None = None,
    ) -> None:
        self._blend, self._extra, self._chances = blend, extra, chances
        self.dataset, self._sampler = dataset, sampler
        self._batch_size, self._image_size, self._seed = batch_size, image_size, seed
        self._augmentation, self._user_augmentation = augmentation, user_augmentation
        self._shard = balanced_shard(batch_size, world_size, rank)
        self.workers, self._pin_memory = workers, pin_memory
        self._max_unreadable_share = max_unreadable_share
        is_decoded = type(dataset).picture is FaceDataset.picture  # and not drawn, or aligned
        self._is_taken_as_stored = is_decoded and not blend and not user_augmentation

    def starting_at(
        self, step: int, cancelled: threading.Event | None = None
    ) -> Generator[Batch, None, None]:
        """The batches of `step`, `step` + 1, ... without end. Closing it stops the workers.

        Too many unreadable images raise InputError, on the ranks that met them.
        """
        if self._extra is None:
            yield from self._batches(step, cancelled)
            return
        warned = False
        with (
            closing(self._batches(step, cancelled)) as batches,
            closing(self._extra.starting_at(step, cancelled)) as more,
        ):
            for batch, extra in zip(batches, more, strict=False):
                if extra.unreadable and not warned:
                    warned = True
                    logger.warning(
                        f"{extra.unreadable[0]} in {self._extra.dataset.source} is unreadable. "
                        "Such images are replaced by others."
                    )
                batch.extra_images, batch.extra_changes = extra.images, extra.changes
                yield batch

    def _batches(
        self, step: int, cancelled: threading.Event | None
    ) -> Generator[Batch, None, None]:
        shape = (len(self._shard), 3, self._image_size, self._image_size)
        count = max(1, self.workers * TASKS_AHEAD)
        # Anonymous shared memory: a container's small /dev/shm does not limit it.
        memory = mmap.mmap(-1, max(1, count * math.prod(shape)))
        slots = np.ndarray((count, *shape), np.uint8, memory)
        steps = range(step, sys.maxsize)
        unreadable: dict[int, str] = {}
        results = map_in_workers(
            lambda k: self._load(k, slots[k % count]), steps, self.workers, cancelled
        )
        with closing(results):
            for current, (indices, replaced) in zip(steps, results, strict=False):
                if replaced:
                    unreadable.update(replaced)
                    self._check_share(unreadable, (current - step + 1) * len(self._shard))
                images = torch.empty(
                    shape, dtype=torch.uint8, device="cpu", pin_memory=self._pin_memory
                )
                images.numpy()[...] = slots[current % count]
                labels = torch.from_numpy(self.dataset.labels[indices].astype(np.int64))
                changes = BatchChanges.plan(
                    self._augmentation, self._draws(current).tolist(), images, self._pin_memory
                )
                yield Batch(
                    images,
                    labels.pin_memory() if self._pin_memory else labels,
                    torch.from_numpy(indices),
                    [self.dataset.image_name(index) for index, _ in replaced],
                    changes=changes,
                )

    def _positions(self, step: int) -> np.ndarray:
        return step * self._batch_size + np.arange(self._shard.start, self._shard.stop)

    def _indices(self, step: int) -> np.ndarray:
        if self._sampler is not None:
            return self._sampler(step)[self._shard.start : self._shard.stop]
        if self._chances is not None:
            return weighted_indices(self._seed, self._chances, self._positions(step))
        return sample_indices(self._seed, len(self.dataset), self._positions(step))

    def _draws(self, step: int) -> np.ndarray:
        return uniform_draws(self._seed, "augmentation", self._positions(step), DRAWS_PER_SAMPLE)

    def _load(self, step: int, pixels: np.ndarray) -> tuple[np.ndarray, list[tuple[int, str]]]:
        """Fills `pixels`. Returns the images' indices, and those that were replaced, with why."""
        positions, planes = self._positions(step), PlaneWriter(self._image_size)
        flips = list(map(self._augmentation.flips, self._draws(step)))
        indices, replaced = self._indices(step), []

        def readable(read: _Read, position: int) -> tuple[int, Image.Image]:
            """The image that was read, or else a replacement drawn from the whole set."""
            for attempt in range(_MAX_REPLACEMENTS):
                index, found = read
                if not isinstance(found, str):
                    return index, found
                if attempt == 0:
                    replaced.append((index, found))
                draw = derive_seed(self._seed, "replacement", position, attempt)
                read = self._read(draw % len(self.dataset))
            raise InputError(
                f"{_MAX_REPLACEMENTS} images of {self.dataset.source} in a row are unreadable. "
                f"The first: {replaced[-1][1]}"
            )

        def any_face(position: int, draw: float) -> Image.Image:
            index, mirrored = divmod(int(draw * 2 * len(self.dataset)), 2)
            _, picture = readable(self._read(index), position)
            return ImageOps.mirror(picture) if mirrored else picture

        blends = []
        if self._blend:
            blends = uniform_draws(self._seed, "blend", positions, 1 + DRAWS_PER_BLEND).tolist()
        rows = list(range(len(indices)))
        if rows and self._is_taken_as_stored and planes.can_decode(self._stored(int(indices[0]))):
            # All reads come first, as a system call between two decodings slows them.
            stored = list(map_overlapping(self._stored, indices.tolist()))
            rows = [row for row in rows if not planes.decode(stored[row], pixels[row], flips[row])]
        reads = map_overlapping(self._read, indices[rows].tolist())
        for row, position, read in zip(rows, positions[rows].tolist(), reads, strict=True):
            indices[row], picture = readable(read, position)
            if blends and blends[row][0] < self._blend:
                picture = blend(picture, partial(any_face, position), blends[row][1:])
            if self._user_augmentation:
                seed = derive_seed(self._seed, "own augmentation", position)
                picture = self._user_augmentation.apply(picture, seed)
            planes.write(picture, pixels[row], flips[row])
        return indices, replaced

    def _stored(self, index: int) -> bytes:
        try:
            return self.dataset.encoded(index)
        except InputError:  # `_read` will say why.
            return b""

    def _read(self, index: int) -> _Read:
        try:
            return index, resize(self.dataset.picture(index), self._image_size)
        except InputError as error:
            return index, str(error)

    def _check_share(self, unreadable: dict[int, str], drawn: int) -> None:
        """Stop once the set's share is over the limit, for certain or well beyond chance."""
        share, seen = self._max_unreadable_share, min(drawn, len(self.dataset))
        beyond_chance = share * seen + 5 * math.sqrt(share * seen) + 5
        if len(unreadable) > min(share * len(self.dataset), beyond_chance):
            raise InputError(
                f"{len(unreadable):,} of the {seen:,} images read so far from "
                f"{self.dataset.source} are unreadable, more than max_unreadable_share = {share:g} "
                "allows. `recognition data check SET` lists them all; mend or exclude them, or "
                f"raise the share. The first: {next(iter(unreadable.values()))}"
            )


class Prefetcher:
    """The batches from `step` on."""

    def __init__(self, batches: TrainingBatches, step: int, device: torch.device) -> None:
        self._ready: queue.SimpleQueue[Batch | Exception] = queue.SimpleQueue()
        # Without workers the thread decodes, and ahead of time it would compete with the step.
        self._wanted = threading.Semaphore(_BATCHES_AHEAD if batches.workers else 0)
        self._closed = threading.Event()
        arguments = (batches, step, device)
        self._thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
        self._thread.start()

    def take(self, keep_waiting: Callable[[], bool] = lambda: True) -> Batch | None:
        """The next batch, or None if `keep_waiting` ends the wait. Raises the loader's errors."""
        self._wanted.release()
        while True:
            with suppress(queue.Empty):
                found = self._ready.get(timeout=0.2)
                if isinstance(found, Exception):
                    raise found
                return found
            if not keep_waiting():
                return None

    def close(self) -> None:
        """Ends the workers. A read that never returns is left behind."""
        self._closed.set()
        self._wanted.release()
        self._thread.join(2)

    def _serve(self, batches: TrainingBatches, step: int, device: torch.device) -> None:
        try:
            if device.type == "cuda":  # Pinning memory would otherwise take some of GPU 0's.
                torch.cuda.set_device(device.index or 0)
            with closing(batches.starting_at(step, self._closed)) as stream:
                while self._wanted.acquire() and not self._closed.is_set():
                    self._ready.put(next(stream))
        except Exception as error:
            self._ready.put(error)
