"""Images that are loose files on disk."""

from collections.abc import Sequence
from pathlib import Path

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.images import read_image_file
from recognition.data.index.cache import Index
from recognition.data.index.names import PackedNames
from recognition.data.photo import Photo, open_photo


class ImageFiles(ImageSet):
    """Files named relative to `root`, or absolutely."""

    format = "image files"
    applies_exif = True

    def __init__(self, root: Path, names: Sequence[str], source: Path | None = None) -> None:
        self.root = root
        self.source = str(source or root)
        self._names = names

    def __len__(self) -> int:
        return len(self._names)

    def image_name(self, index: int) -> str:
        return self._names[index]

    def describe(self, index: int) -> str:
        return str(self.root / self._names[index])

    def encoded(self, index: int) -> bytes:
        return read_image_file(self.root / self._names[index])

    def photo(self, index: int) -> Photo:
        return open_photo(self.root / self._names[index])


class LabelledFiles(ImageFiles, FaceDataset):
    """Files with the `images`, `labels` and `classes` of an index."""

    def __init__(self, root: Path, index: Index, source: Path) -> None:
        super().__init__(root, PackedNames(index.arrays, "images"), source)
        self.labels = index.arrays["labels"]
        self.class_names = PackedNames(index.arrays, "classes")
        self.label_origin, self._digest = index.facts["origin"], index.digest

    def _layout_digest(self) -> str:
        return self._digest
