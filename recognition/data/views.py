"""Sets made of others: a choice of images, aligned images, several sets mixed, or one filtered."""

import bisect
import hashlib
import itertools
import json
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from PIL import Image
from torch import Tensor

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.images import ALIGNED_SIZE, to_tensor
from recognition.data.index.names import LazyNames
from recognition.data.people import Person, in_mix, out_of_mix, same_in_mix
from recognition.data.photo import Photo, align_picture, as_written, check_within
from recognition.errors import InputError


class _View(ImageSet):
    @abstractmethod
    def _locate(self, index: int) -> tuple[ImageSet, int]:
        """The set that holds an image, and its position there."""

    def image_name(self, index: int) -> str:
        part, position = self._locate(index)
        return part.image_name(position)

    def describe(self, index: int) -> str:
        part, position = self._locate(index)
        return part.describe(position)

    def encoded(self, index: int) -> bytes:
        part, position = self._locate(index)
        return part.encoded(position)

    def picture(self, index: int) -> Image.Image:
        part, position = self._locate(index)
        return part.picture(position)

    def photo(self, index: int) -> Photo:
        part, position = self._locate(index)
        return part.photo(position)

    def origin(self, index: int) -> str:
        part, position = self._locate(index)
        return part.origin(position)


class ChosenImages(_View):
    def __init__(self, whole: ImageSet, indices: Sequence[int]) -> None:
        self.source, self.format, self.applies_exif = whole.source, whole.format, whole.applies_exif
        self._whole, self._indices = whole, indices

    def __len__(self) -> int:
        return len(self._indices)

    def _locate(self, index: int) -> tuple[ImageSet, int]:
        return self._whole, self._indices[index]


def readable_sample(images: ImageSet, count: int) -> ImageSet:
    """About `count` evenly spaced images, without those that cannot be read."""
    indices, failure = [], None
    for index in range(0, len(images), -(-len(images) // count)):
        try:
            images.picture(index)
            indices.append(index)
        except InputError as error:  # Training counts and lists unreadable images.
            failure = error
    if failure and not indices:
        raise failure
    return ChosenImages(images, indices)


class AlignedImages(ChosenImages):
    """Images that are aligned as they are read, exactly as InsightFace's IJB script does.

    `landmarks` holds (5, 2) points for each.
    """

    def __init__(self, images: ImageSet, landmarks: Sequence[np.ndarray] | np.ndarray) -> None:
        super().__init__(images, range(len(images)))
        self._landmarks = landmarks

    def image(self, index: int, size: int | None = None, if_larger: str | None = None) -> Tensor:
        picture = self.picture(index)
        try:
            return to_tensor(align_picture(picture, self._landmarks[index], size or ALIGNED_SIZE))
        except InputError as error:
            raise InputError(f"{self.describe(index)}: {error}") from error


class FacesInPhotos(ChosenImages):
    """The aligned faces of those photographs that have one: `kept` holds their positions.

    `landmarks` has (5, 2) points for each photograph, which are NaN where it has no face.
    """

    def __init__(self, photos: ImageSet, landmarks: np.ndarray) -> None:
        self.kept = np.flatnonzero(~np.isnan(landmarks[:, 0, 0]))
        super().__init__(photos, self.kept.data)
        self._landmarks = landmarks

    def picture(self, index: int, size: int = ALIGNED_SIZE) -> Image.Image:
        photo, points = self.photo(index), as_written(self._landmarks[self.kept[index]])
        check_within(points, photo.size, photo.where)
        return photo.aligned(points, size)

    def image(self, index: int, size: int | None = None, if_larger: str | None = None) -> Tensor:
        return to_tensor(self.picture(index, size or ALIGNED_SIZE))


class JoinedImages(_View):
    """Sets one after another. An image's name gets its set's prefix."""

    format = "several sets"

    def __init__(self, parts: Sequence[ImageSet], prefixes: Sequence[str]) -> None:
        self.parts, self._prefixes = parts, prefixes
        self.source = " + ".join(part.source for part in parts[:3]) + " + ..." * (len(parts) > 3)
        self.applies_exif = any(part.applies_exif for part in parts)
        self._starts = [0, *itertools.accumulate(len(part) for part in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[ImageSet, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self.parts[number], index - self._starts[number]

    def image_name(self, index: int) -> str:
        prefix = self._prefixes[bisect.bisect_right(self._starts, index) - 1]
        return prefix + super().image_name(index)


class UnlabelledDataset(ChosenImages, FaceDataset):
    """Images for a loss that needs no labels. All have the one class, which has no name."""

    def __init__(self, images: ImageSet) -> None:
        super().__init__(images, range(len(images)))
        self.images = images
        self.labels, self.class_names = np.broadcast_to(np.int32(0), len(images)), [""]

    def find_images(self, names: Collection[str]) -> dict[str, list[int]]:
        return self._whole.find_images(names)

    def _layout_digest(self) -> str:
        # Of a large set's names, a few thousand stand for the rest.
        names = map(self.image_name, range(0, len(self), 1 + len(self) // 4096))
        return hashlib.sha256(json.dumps([len(self), *names]).encode()).hexdigest()


class MixedDataset(JoinedImages, FaceDataset):
    """Sets one after another, sharing no class. Names get their set's number: "1:", "2:", ..."""

    parts: Sequence[FaceDataset]
    _fingerprinted_images = 0

    def __init__(self, parts: Sequence[FaceDataset]) -> None:
        super().__init__(parts, [in_mix(number + 1, "") for number in range(len(parts))])
        self.source = " + ".join(part.source for part in parts)
        self.format = " + ".join(part.format for part in parts)
        self._class_starts = [0, *itertools.accumulate(part.num_classes for part in parts)]
        self.labels = np.concatenate([part.labels for part in parts], dtype=np.int32)
        for number in range(1, len(parts)):
            start, stop = self._starts[number : number + 2]
            self.labels[start:stop] += self._class_starts[number]
        self.class_names = LazyNames(self._class_starts[-1], self._class_name)

    def _class_name(self, label: int) -> str:
        number = bisect.bisect_right(self._class_starts, label) - 1
        name = self.parts[number].class_names[label - self._class_starts[number]]
        return in_mix(number + 1, name)

    def wholes(self) -> list[FaceDataset]:
        return [whole for part in self.parts for whole in part.wholes()]

    def find_images(self, names: Collection[str]) -> dict[str, list[int]]:
        found = {}
        for number, part in enumerate(self.parts):
            prefix = self._prefixes[number]
            unprefixed = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
            for name, positions in part.find_images(unprefixed).items():
                found[prefix + name] = [self._starts[number] + i for i in positions]
        return found

    def _layout_digest(self) -> str:
        return "+".join(part.fingerprint for part in self.parts)


class FilteredDataset(_View, FaceDataset):
    """The images of `whole` where `keep` is true. Classes that lose all their images vanish."""

    _fingerprinted_images = 0

    def __init__(self, whole: FaceDataset, keep: np.ndarray) -> None:
        self.whole, self.is_by_folder = whole, whole.is_by_folder
        self.source, self.format, self.applies_exif = whole.source, whole.format, whole.applies_exif
        dropped = np.flatnonzero(~keep)
        self._kept_before_dropped = dropped - np.arange(len(dropped))
        labels = whole.labels[keep]
        alive = np.zeros(whole.num_classes, bool)
        alive[labels] = True
        self.labels = (np.cumsum(alive, dtype=np.int32) - 1)[labels]
        self._classes = np.flatnonzero(alive)
        self.class_names = LazyNames(len(self._classes), self._class_name)

    def _locate(self, index: int) -> tuple[FaceDataset, int]:
        return self.whole, index + int(self._kept_before_dropped.searchsorted(index, "right"))

    def _class_name(self, label: int) -> str:
        return self.whole.class_names[int(self._classes[label])]

    def wholes(self) -> list[FaceDataset]:
        return self.whole.wholes()

    def _layout_digest(self) -> str:
        dropped = hashlib.sha256(self._kept_before_dropped.tobytes()).hexdigest()
        return f"{self.whole.fingerprint}-{dropped}"


class Relabelled(ChosenImages, FaceDataset):
    _fingerprinted_images = 0

    def __init__(
        self, whole: FaceDataset, labels: np.ndarray, names: Sequence[str], how: str
    ) -> None:
        super().__init__(whole, range(len(whole)))
        self.labels, self.class_names = labels, names
        self.whole, self._how = whole, how

    def wholes(self) -> list[FaceDataset]:
        return self.whole.wholes()

    def _layout_digest(self) -> str:
        return f"{self.whole.fingerprint}, {self._how}"


def with_groups_joined(mix: FaceDataset, groups: Iterable[Collection[int]]) -> FaceDataset:
    """Each group of classes becomes one, under the name of its first."""
    owners = np.arange(mix.num_classes)
    for group in groups:
        owners[list(group)] = min(group)
    kept, classes = np.unique(owners, return_inverse=True)
    joined = LazyNames(len(kept), lambda label: mix.class_names[int(kept[label])])
    return Relabelled(mix, classes.astype(np.int32)[mix.labels], joined, "with equal names joined")


def shared_people(dataset: FaceDataset, numbers: bool = False) -> list[dict[int, Person]]:
    """The classes of those who stand in several sets of a mix, by name or else by number."""
    groups = same_in_mix(dataset.class_names) if len(dataset.wholes()) > 1 else []
    return [group for group in groups if group[min(group)].is_number == numbers]


def set_of(mix: FaceDataset, index: int) -> int:
    """The number, from 1, of the set that an image of a mix comes from."""
    return out_of_mix(mix.image_name(index))[0]
