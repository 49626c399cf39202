"""Images that are loose files: in folders of identities, in any folder, or named by a list."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.images import (
    FIRST_SUFFIXES,
    IMAGE_SUFFIXES,
    LATER_SUFFIXES,
    has_image_suffix,
    read_image_file,
    starts_like_image,
)
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import (
    LabelCollector,
    NamePacker,
    PackedNames,
    in_class_order,
    label_doubt,
)
from recognition.data.photo import Photo, open_photo
from recognition.data.text.columns import ListOptions
from recognition.data.text.image_lists import ImageList
from recognition.data.text.paths import NAME_THE_FOLDER, Places
from recognition.errors import InputError
from recognition.terminal import progress

# Where operating systems, storage boxes and cameras keep deleted files, snapshots and previews.
_STRAY_FOLDERS = {
    *("__macosx", "$recycle.bin", "recycler", "lost+found", "system volume information"),
    *("#recycle", "#snapshot", "~snapshot", "@eadir", "@tmp", "@sharebin", "@recycle"),
    *("@recently-snapshot", "@transcode", "@__thumb", "network trash folder", "temporary items"),
    *("lost.dir", "found.000"),
}
# What `recognition data align` leaves beside the faces.
ALIGN_JOURNAL, ALIGN_SHEET, ALIGN_UNFINISHED = ".align.sqlite", "review.png", ".align-unfinished"
ALIGN_LANDMARKS, ALIGN_REVIEW, ALIGN_PAGE = "landmarks.txt", "review.csv", "review.html"
_METHOD = "passes over storage boxes' folders"
# These often lie beside each image, and are not worth opening.
_SIDECARS = (".txt", ".json", ".xml", ".xmp", ".csv", ".npy", ".npz", ".mat", ".pts", ".cls")
_NOT_PEOPLE = {
    *("train", "training", "val", "valid", "validation", "dev", "test", "testing"),
    *("images", "imgs", "img", "data", "faces", "photos"),
}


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

    def __init__(self, root: Path, index: Index, source: Path, format: str) -> None:
        super().__init__(root, PackedNames(index.arrays, "images"), source)
        self.format, self.reading = format, index.reading
        self.labels = index.arrays["labels"]
        self.class_names = PackedNames(index.arrays, "classes")
        self._digest, self.has_later_types = index.digest, "later_types" in index.arrays

    def _layout_digest(self) -> str:
        return self._digest


def open_identity_folders(root: Path, later_types: bool = True) -> LabelledFiles:
    """Each folder directly in `root` is one identity, with all the images below it.

    Without `later_types`, the files that the first release passed over are left out.
    """

    def build(suffixes: tuple[str, ...], watch: Watch) -> Index:
        return _index_identities(root, _Walk(watch, suffixes))

    index = cached_index("folders", root, partial(build, IMAGE_SUFFIXES), _METHOD)
    if "later_types" in index.arrays and not later_types:
        index = cached_index("first-folders", root, partial(build, FIRST_SUFFIXES), _METHOD)
    return LabelledFiles(root, index, root, "folders of identities")


def open_image_folder(root: Path) -> ImageFiles:
    """All the images in and below `root`."""

    def build(watch: Watch) -> Index:
        names, walk = NamePacker(), _Walk(watch, IMAGE_SUFFIXES)
        with progress(f"Listing {root.name}") as bar:
            for name in walk.images_below(str(root), ""):
                names.append(name)
                bar.update()
        if not names:
            raise _no_images(root, walk.notes())
        return Index(names.arrays("images"), walk.notes())

    index = cached_index("images", root, build, _METHOD)
    return ImageFiles(root, PackedNames(index.arrays, "images"))


def _index_identities(root: Path, walk: "_Walk") -> Index:
    loose, folders = walk.entries(str(root))
    names, labels = NamePacker(), LabelCollector()
    identities, any_direct, later_types = [], False, 0
    with progress(f"Listing {root.name}", len(folders), " folders") as bar:
        for folder in in_class_order(folders):
            found = list(walk.images_below(f"{root}/{folder}", f"{folder}/", str(root)))
            for name in found:
                names.append(name)
                labels.append(folder)
                later_types += name.lower().endswith(LATER_SUFFIXES)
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
        raise _no_images(root, walk.notes())
    notes = walk.notes()
    generic = {name.lower() for name in identities} <= _NOT_PEOPLE
    if generic and any_direct:
        raise InputError(
            f"The folders in {root}, such as {identities[0]}, are not people. Name the list file "
            "that labels their images, or put each person's images in a folder of their own."
        )
    if not any_direct:
        if len(identities) == 1 or generic:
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
    later = {"later_types": np.array([later_types])} if later_types else {}
    return Index(names.arrays("images") | labels.arrays() | later, notes)


def _no_images(root: Path, notes: list[str]) -> InputError:
    advice = " ".join(notes) or "Check the path."
    return InputError(f"{root} holds no images ({', '.join(IMAGE_SUFFIXES)}). {advice}")


def _check_aligned_whole(folder: Path) -> None:
    # The lists are written last, and the journal's log stays only if its job was killed.
    has_stopped = any(
        (folder / name).exists() for name in (ALIGN_UNFINISHED, f"{ALIGN_JOURNAL}-wal")
    )
    if has_stopped or not any((folder / name).exists() for name in (ALIGN_LANDMARKS, ALIGN_REVIEW)):
        raise InputError(
            f"`recognition data align` has not finished in {folder}, so faces are missing or are "
            "the wrong person's. Run that command again, and it carries on."
        )


def _is_other_image(entry: os.DirEntry[str]) -> bool:
    if has_image_suffix(entry.name):
        return True
    may_be = not entry.name.lower().endswith(_SIDECARS) and entry.is_file()
    return may_be and starts_like_image(Path(entry.path))


class _Walk:
    """Lists folders, watching each, and counts the images that it must pass over."""

    def __init__(self, watch: Watch, suffixes: tuple[str, ...]) -> None:
        self._watch, self._suffixes = watch, suffixes
        self._unsupported, self._example = 0, ""

    def entries(self, folder: str) -> tuple[list[str], list[str]]:
        """The names of the images and of the folders directly in `folder`, sorted."""
        self._watch.add(folder)
        images, folders, has_journal = [], [], False
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    has_journal |= entry.name == ALIGN_JOURNAL
                    if entry.name.startswith(".") or entry.name.lower() in _STRAY_FOLDERS:
                        continue
                    if entry.is_dir():
                        folders.append(entry.name)
                    elif entry.name.lower().endswith(self._suffixes):
                        images.append(entry.name)
                    elif _is_other_image(entry):
                        self._unsupported += 1
                        self._example = self._example or entry.path
        except OSError as error:
            raise InputError(f"{error.filename} cannot be listed: {error.strerror}.") from error
        if has_journal:
            _check_aligned_whole(Path(folder))
            images = [name for name in images if name != ALIGN_SHEET]
        return sorted(images), sorted(folders)

    def images_below(self, folder: str, prefix: str, *above: str) -> Iterator[str]:
        images, folders = self.entries(folder)
        if folders:
            real = os.path.realpath(folder)
            if real in above:  # a link back up the tree
                return
            above += (real,)
        yield from (prefix + name for name in images)
        for name in folders:
            yield from self.images_below(f"{folder}/{name}", f"{prefix}{name}/", *above)

    def notes(self) -> list[str]:
        if not self._unsupported:
            return []
        return [
            f"{self._unsupported:,} image(s), such as {self._example}, are passed over, as their "
            "suffix is not one that is read. Convert them to JPEG or PNG, or name them so."
        ]


def open_image_list(path: Path, options: ListOptions) -> LabelledFiles:
    def build(watch: Watch) -> Index:
        watch.add(path)
        listed = ImageList(path, options, warns=False)  # The index does, at every open.
        names, labels = NamePacker(), LabelCollector()
        with progress(f"Reading {path.name}") as bar:
            for name, label in listed.entries():
                names.append(name)
                labels.append(label)
                bar.update()
        for missed in dict.fromkeys(listed.places.missed):
            watch.add(missed)
        arrays = names.arrays("images") | labels.arrays()
        # Nothing is kept of a list that was read without its images.
        _images_root(path, options, names.names())
        notes = listed.table.warnings() + label_doubt(arrays, path)
        return Index(arrays, notes, reading=listed.table.report())

    index = cached_index("list", path, build, f"reader 4, {options}")
    root = _images_root(path, options, PackedNames(index.arrays, "images"))
    return LabelledFiles(root, index, path, "list file")


def open_path_list(path: Path, options: ListOptions) -> ImageFiles:
    names = NamePacker(ImageList(path, options).paths()).names()
    return ImageFiles(_images_root(path, options, names), names, path)


def _images_root(path: Path, options: ListOptions, names: Sequence[str]) -> Path:
    root = Places(path, options.images).root(names)
    if root is None:
        first = (options.images or path.parent) / names[0]
        advice = "" if names[0].isascii() else " If that name is garbled, save the list as UTF-8."
        raise InputError(
            f"The images of {path} are not there: for one, {first} does not exist. "
            f"{NAME_THE_FOLDER}{advice}"
        )
    return root
