"""What every source of images offers, with or without identities."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from recognition.data.images import check_aligned, decode_image, resize, to_tensor
from recognition.data.index.names import composed
from recognition.data.photo import Photo
from recognition.errors import InputError


class ImageSet(ABC):
    """Images by position. Reading is safe in forked processes."""

    source: str  # where the images come from, for messages
    format: str
    applies_exif = False
    reading: dict[str, Any] | None = None  # how its list was read

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def image_name(self, index: int) -> str:
        """The relative path or the record key: what an exclusion list names."""

    @abstractmethod
    def encoded(self, index: int) -> bytes:
        """The image as it is stored. Raises InputError if it is unreadable."""

    def origin(self, index: int) -> str:
        """The name of the file that a packed image was made from, or else the image's own name."""
        return self.image_name(index)

    def describe(self, index: int) -> str:
        return f"{self.source}, image {self.image_name(index)}"

    def picture(self, index: int) -> Image.Image:
        """The image in RGB at its own size. Raises InputError if it is unreadable."""
        return decode_image(self.encoded(index), self.describe(index), upright=self.applies_exif)

    def photo(self, index: int) -> Photo:
        """The image as a photograph, to find or align a face in."""
        return Photo(self.encoded(index), self.describe(index), self.applies_exif)

    def image(self, index: int, size: int | None = None, if_larger: str | None = None) -> Tensor:
        """uint8 RGB (3, H, W), or (3, size, size). Raises InputError if it is unreadable.

        `if_larger` is the advice with which what may be a whole photograph is refused.
        """
        picture = self.picture(index := range(len(self))[index])
        if size is not None and if_larger:
            check_aligned(picture.size, size, self.describe(index), if_larger)
        return to_tensor(picture if size is None else resize(picture, size))

    def find_images(self, names: Collection[str]) -> dict[str, list[int]]:
        """The positions of those of `names` that are here."""
        return find_names(map(self.image_name, range(len(self))), names)


class FaceDataset(ImageSet):
    """Images with a class each. Classes run from 0 to `num_classes` - 1."""

    labels: np.ndarray  # the class of each image
    class_names: Sequence[str]  # each class's name or raw label
    label_origin = "the file itself"  # where the labels came from, in words
    wrappers = ""  # the folders of a tree that the images' names leave out
    is_by_folder = False  # whether the labels are the names of folders
    _fingerprinted_images = 256  # 0 where the layout's digest already stands for the pixels

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.image(index), int(self.labels[index])

    def wholes(self) -> list["FaceDataset"]:
        """The stored sets that this one is made of, before any mixing or exclusion."""
        return [self]

    def labels_line(self) -> str:
        examples = ", ".join(map(repr, self.class_names[:3]))
        return (
            f"{self.source}: {self.num_classes:,} people, such as {examples}. The labels come "
            f"from {self.label_origin}."
        )

    @abstractmethod
    def _layout_digest(self) -> str:
        """A digest of the names, labels and order of all images."""

    @cached_property
    def fingerprint(self) -> str:
        """Covers all names, labels and their order, and the bytes of 256 evenly spaced images."""
        digest = hashlib.sha256(self._layout_digest().encode())
        count = min(len(self), self._fingerprinted_images)
        for index in np.linspace(0, len(self) - 1, count).round().astype(np.int64).tolist():
            with suppress(InputError):
                digest.update(self.encoded(index))
        return digest.hexdigest()[:32]


def find_names(names: Iterable[str], wanted: Collection[str]) -> dict[str, list[int]]:
    """Where each wanted, composed name stands; or else where it does but for case and padding."""
    found: dict[str, list[int]] = {}
    nearly: dict[str, list[int]] = {}  # as in a list that was typed by hand
    folded = {name.casefold(): name for name in sorted(wanted)}
    for position, name in enumerate(map(composed, names if wanted else ())):
        if name in wanted:
            found.setdefault(name, []).append(position)
        elif name.strip() in wanted:
            nearly.setdefault(name.strip(), []).append(position)
        elif (spelling := folded.get(name.strip().casefold())) is not None:
            nearly.setdefault(spelling, []).append(position)
    return nearly | found
