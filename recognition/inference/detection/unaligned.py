"""Noticing faces that are not where a model expects them."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec

import numpy as np

from recognition.data import ALIGNMENT_TEMPLATE, ImageSet
from recognition.data.formats.demo import is_demo
from recognition.data.images import ALIGNED_SIZE
from recognition.distributed import rank
from recognition.errors import InputError
from recognition.inference.detection.detector import FaceDetector
from recognition.inference.detection.yunet import file_at_hand

logger = logging.getLogger(__name__)
_SAMPLED_IMAGES = 24
# Root mean square, in the template's pixels. Aligned faces of any pose mostly stay within half.
_FAR_OFF = 12.0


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
                "`recognition data align` aligns them."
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
            offsets.append(min((float(np.linalg.norm(own)) / 5**0.5 for own in misses), default=0))
    return offsets
