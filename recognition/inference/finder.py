"""Where a set's faces lie, by a detector or a file of landmarks; and whether they are aligned."""

import logging
import sys
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from recognition.data import ALIGNMENT_TEMPLATE, ImageSet
from recognition.data.formats.built_in import is_demo
from recognition.data.images import ALIGNED_SIZE
from recognition.data.loading.workers import PHOTOS_AT_ONCE, available_cores, scan
from recognition.data.text.landmarks import landmarks_for
from recognition.data.views import FacesInPhotos
from recognition.distributed import balanced_shard, failing_together, gather_rows, rank, world_size
from recognition.errors import InputError
from recognition.inference.detector import FaceDetector
from recognition.inference.yunet import file_at_hand

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
# A second look can change a face's prominence, so the runners-up get one too.
RUNNERS_UP = 0.6
_SAMPLED_IMAGES = 24
# Root mean square, in the template's pixels. Aligned faces of any pose mostly stay within half.
_FAR_OFF = 12.0


@dataclass(frozen=True)
class FaceFinder:
    """It has a detector or a file. All ranks make the same calls, and share the work."""

    detector: FaceDetector | None = None
    file: Path | None = None
    workers: int | None = None
    skips_unreadable: bool = False  # for a caller that meets them again, and reports them

    def landmarks(self, photos: ImageSet) -> np.ndarray:
        """(N, 5, 2), and NaN for a photograph without a face."""
        if self.file is not None:
            with failing_together():
                return landmarks_for(photos, self.file)
        with failing_together():
            share = self._detect(photos)
        return torch.cat(gather_rows(torch.from_numpy(share))).numpy()

    def faces(self, photos: ImageSet, consequence: str = "They are left out.") -> FacesInPhotos:
        cause = f"have no landmarks in {self.file}" if self.file else "show no face"
        return faces_at(photos, self.landmarks(photos), cause, consequence)

    def _detect(self, photos: ImageSet) -> np.ndarray:
        shard = balanced_shard(len(photos), world_size(), rank())
        workers = self.workers if world_size() == 1 else available_cores() // world_size()

        def main_face(position: int) -> np.ndarray | float:
            assert self.detector is not None
            faces = self.detector.search(photos.photo(shard.start + position), RUNNERS_UP)
            return faces[0].landmarks if faces else np.nan

        points = np.full((len(shard), 5, 2), np.nan)
        with closing(scan_photos(main_face, len(shard), "Detecting", workers)) as results:
            for position, result in enumerate(results):
                if not isinstance(result, InputError):
                    points[position] = result
                elif not self.skips_unreadable:
                    raise result
        return points


def faces_at(
    photos: ImageSet, landmarks: np.ndarray, cause: str, consequence: str = "They are left out."
) -> FacesInPhotos:
    """`cause` says why some photographs have no landmarks."""
    if not len(faces := FacesInPhotos(photos, landmarks)):
        raise InputError(f"No face was found in {photos.source}. Check the images.")
    missing = np.setdiff1d(np.arange(len(photos)), faces.kept).tolist()
    if missing and rank() == 0:
        names = ", ".join(repr(photos.origin(index)) for index in missing[:10])
        logger.warning(
            f"{len(missing):,} of the {len(photos):,} images of {photos.source} {cause}: "
            f"{names}{', ...' * (len(missing) > 10)}. {consequence}"
        )
    return faces


def scan_photos(
    function: Callable[[int], Result], count: int, title: str | None, workers: int | None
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


def warn_if_unaligned(sets: Iterable[ImageSet], detector: FaceDetector | None = None) -> bool:
    """Without `detector`, one is used only if it is at hand. Nothing is fetched.

    Only the first rank looks. Returns whether it warned.
    """
    sets = [images for images in sets if rank() == 0 and not is_demo(images.source)]
    if sets and detector is None and find_spec("cv2") and (path := file_at_hand()):
        with suppress(InputError):
            detector = FaceDetector(path)
    if detector is None:
        return False
    has_warned = False
    for images in sets:
        offsets = _offsets(images, detector)
        if (count := sum(offset > _FAR_OFF for offset in offsets)) > len(offsets) / 4:
            logger.warning(
                f"The faces in {images.source} are not aligned: in {count} of {len(offsets)} "
                "sampled images they lie far from the template. That costs much accuracy. "
                "`recognition data align PHOTOS OUT` aligns them."
            )
            has_warned = True
    return has_warned


def _offsets(images: ImageSet, detector: FaceDetector) -> list[float]:
    """For each readable image of a sample; 0 if it shows no face, which proves nothing."""
    offsets = []
    for index in range(0, len(images), -(-len(images) // _SAMPLED_IMAGES)):
        with suppress(InputError):
            photo = images.photo(index)
            misses = [
                face.landmarks * ALIGNED_SIZE / photo.size - ALIGNMENT_TEMPLATE
                for face in detector.search(photo, quickly=True)
            ]
            offsets.append(
                min((float(np.linalg.norm(miss)) / 5**0.5 for miss in misses), default=0)
            )
    return offsets
