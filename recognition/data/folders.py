"""Images that are loose files: folders of identities, and any folder of images."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from recognition.data.cache import Index, Watch, cached_index
from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.images import IMAGE_SUFFIXES, is_image_name, read_image_file
from recognition.data.messages import progress
from recognition.data.names import LabelCollector, NamePacker, PackedNames, in_class_order
from recognition.errors import InputError

_STRAY_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found", "System Volume Information"}
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "dev", "test", "testing"}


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


class LabelledFiles(ImageFiles, FaceDataset):
    """Files with the `images`, `labels` and `classes` of an index."""

    def __init__(self, root: Path, index: Index, source: Path, format: str) -> None:
        super().__init__(root, PackedNames(index.arrays, "images"), source)
        self.format = format
        self.labels = index.arrays["labels"]
        self.class_names = PackedNames(index.arrays, "classes")
        self._digest = index.digest

    def _layout_digest(self) -> str:
        return self._digest


def open_identity_folders(root: Path) -> LabelledFiles:
    """Each folder directly in `root` is one identity, with all the images below it."""
    index = cached_index("folders", root, lambda watch: _index_identities(root, watch))
    return LabelledFiles(root, index, root, "folders of identities")


def open_image_folder(root: Path) -> ImageFiles:
    """All the images in and below `root`."""

    def build(watch: Watch) -> Index:
        names = NamePacker()
        with progress(f"Listing {root.name}") as bar:
            for name in _images_below(str(root), "", watch, frozenset()):
                names.append(name)
                bar.update()
        if not names:
            raise _no_images(root)
        return Index(names.arrays("images"))

    return ImageFiles(root, PackedNames(cached_index("images", root, build).arrays, "images"))


def _index_identities(root: Path, watch: Watch) -> Index:
    loose, folders = _entries(str(root), watch)
    names, labels = NamePacker(), LabelCollector()
    identities, any_direct = [], False
    with progress(f"Listing {root.name}", len(folders), " folders") as bar:
        for folder in in_class_order(folders):
            found = list(
                _images_below(f"{root}/{folder}", f"{folder}/", watch, frozenset([str(root)]))
            )
            for name in found:
                names.append(name)
                labels.append(folder)
            if found:
                identities.append(folder)
                any_direct |= found[0].count("/") == 1
            bar.update()
    if not identities and loose:
        raise InputError(
            f"{root} holds images but no folders of identities. Put each person's images in a "
            "folder of their own, or name a list file with a path and a label on each line."
        )
    if not identities:
        raise _no_images(root)
    notes = []
    if not any_direct:
        if len(identities) == 1 or {name.lower() for name in identities} <= _SPLIT_NAMES:
            raise InputError(
                f"{root} seems to be one level above the folders of identities. "
                f"Try {root / identities[0]}."
            )
        notes.append(
            f"All images in {root} lie two or more folders deep. Its {len(identities):,} top "
            f"folders, such as {identities[0]}, are taken as the identities. If they are not, use "
            "a list file."
        )
    if loose:
        notes.append(
            f"{len(loose):,} image(s) directly in {root}, such as {loose[0]}, are in no "
            "identity's folder and are not used."
        )
    return Index(names.arrays("images") | labels.arrays(), notes)


def _no_images(root: Path) -> InputError:
    return InputError(f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}). Check the path.")


def _entries(folder: str, watch: Watch) -> tuple[list[str], list[str]]:
    """The names of the images and of the folders directly in `folder`, sorted."""
    watch.add(folder)
    images, folders = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _STRAY_FOLDERS:
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif is_image_name(entry.name):
                    images.append(entry.name)
    except OSError as error:
        raise InputError(f"{error.filename} cannot be listed: {error.strerror}.") from error
    return sorted(images), sorted(folders)


def _images_below(folder: str, prefix: str, watch: Watch, above: frozenset[str]) -> Iterator[str]:
    images, folders = _entries(folder, watch)
    if folders:
        real = os.path.realpath(folder)
        if real in above:  # a link back up the tree
            return
        above |= {real}
    yield from (prefix + name for name in images)
    for name in folders:
        yield from _images_below(f"{folder}/{name}", f"{prefix}{name}/", watch, above)
