"""The main face of every photograph in a set, from a detector or from a file of landmarks."""

import logging
import sys
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from recognition.data import ImageSet
from recognition.data.loading.scan import PHOTOS_AT_ONCE, scan
from recognition.data.loading.workers import available_cores
from recognition.data.text.landmarks import landmarks_for
from recognition.data.views import FacesInPhotos
from recognition.distributed import balanced_shard, failing_together, gather_rows, rank, world_size
from recognition.errors import InputError
from recognition.inference.detection.detector import FaceDetector

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
# A second look can change a face's prominence, so the runners-up get one too.
RUNNERS_UP = 0.6


@dataclass(frozen=True)
class FaceFinder:
    """It has a detector or a file. All ranks make the same calls, and share the work."""

    detector: FaceDetector | None = None
    file: Path | None = None
    workers: int | None = None
    skips_unreadable: bool = False

    def landmarks(self, photos: ImageSet) -> np.ndarray:
        """(N, 5, 2), and NaN for a photograph without a face."""
        if self.file is not None:
            with failing_together():
                return landmarks_for(photos, self.file)
        with failing_together():
            own = self._detect(photos)
        return torch.cat(gather_rows(torch.from_numpy(own))).numpy()

    def faces(self, photos: ImageSet, consequence: str = "They are left out.") -> FacesInPhotos:
        faces = FacesInPhotos(photos, self.landmarks(photos))
        if not len(faces):
            raise InputError(f"No face was found in {photos.source}. Check the images.")
        missing = np.setdiff1d(np.arange(len(photos)), faces.kept).tolist()
        if missing and rank() == 0:
            cause = f"have no landmarks in {self.file}" if self.file else "show no face"
            names = ", ".join(repr(photos.origin(index)) for index in missing[:10])
            logger.warning(
                f"{len(missing):,} of the {len(photos):,} images of {photos.source} {cause}: "
                f"{names}{', ...' * (len(missing) > 10)}. {consequence}"
            )
        return faces

    def _detect(self, photos: ImageSet) -> np.ndarray:
        shard = balanced_shard(len(photos), world_size(), rank())
        workers = self.workers if world_size() == 1 else available_cores() // world_size()

        def main_face(position: int) -> np.ndarray | float:
            assert self.detector is not None
            faces = self.detector.search(photos.photo(shard.start + position), RUNNERS_UP)
            return faces[0].landmarks if faces else np.nan

        points, unreadable = np.full((len(shard), 5, 2), np.nan), []
        with closing(scan_photos(main_face, len(shard), "Detecting", workers)) as results:
            for position, result in enumerate(results):
                if not isinstance(result, InputError):
                    points[position] = result
                elif self.skips_unreadable:
                    unreadable.append(result)
                else:
                    raise result
        if unreadable:
            logger.warning(
                f"{len(unreadable):,} image(s) are unreadable. The first: {unreadable[0]}"
            )
        return points


def scan_photos(
    function: Callable[[int], Result], count: int, title: str, workers: int | None
) -> Generator[Result | InputError, None, None]:
    """`scan`, with OpenCV on one thread: its others would not survive the fork."""
    opencv = sys.modules.get("cv2")
    threads = opencv and opencv.getNumThreads()
    try:
        if opencv:
            opencv.setNumThreads(1)
        yield from scan(function, count, title, workers, PHOTOS_AT_ONCE)
    finally:
        if opencv:
            opencv.setNumThreads(threads)
