"""Images that are aligned by their landmarks as they are read."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from recognition.data import ImageSet, align_face, read_landmarks
from recognition.errors import InputError


class AlignedImages(ImageSet):
    """`landmarks` holds (5, 2) points for each image."""

    def __init__(self, images: ImageSet, landmarks: Sequence[np.ndarray] | np.ndarray) -> None:
        self.source, self.format = images.source, images.format
        self._images, self._landmarks = images, landmarks

    def __len__(self) -> int:
        return len(self._images)

    def image_name(self, index: int) -> str:
        return self._images.image_name(index)

    def describe(self, index: int) -> str:
        return self._images.describe(index)

    def encoded(self, index: int) -> bytes:
        return self._images.encoded(index)

    def image(self, index: int, size: int | None = None) -> Tensor:
        picture = self._images.picture(index)
        try:
            return align_face(picture, self._landmarks[index], size or 112)
        except InputError as error:
            raise InputError(f"{self.describe(index)}: {error}") from error


def with_landmarks(images: ImageSet, path: Path) -> AlignedImages:
    """Every image must have a line in the file: unaligned, it would get a wrong embedding."""
    landmarks = read_landmarks(path)
    names = [images.image_name(index) for index in range(len(images))]
    if missing := [name for name in names if name not in landmarks]:
        raise InputError(
            f"{path} has no landmarks for {len(missing):,} of {len(names):,} images, such as "
            f"{missing[0]!r}; it names images like {next(iter(landmarks))!r}. Add them, or embed "
            "a list of the images that have landmarks."
        )
    return AlignedImages(images, [landmarks[name] for name in names])
