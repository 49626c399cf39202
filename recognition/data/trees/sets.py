"""A tree as a set of images, with or without its people."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.files import ImageFiles, LabelledFiles
from recognition.data.images import check_image_bytes
from recognition.data.index.cache import Index, Watch, cached_index, digest_of
from recognition.data.index.names import LabelCollector, NamePacker, PackedNames, label_doubt
from recognition.data.text.columns import ListOptions
from recognition.data.trees.archives import Archives, Place
from recognition.data.trees.labels import Labelling, UnclearLabels, find_labels
from recognition.data.trees.tree import Tree, open_tree
from recognition.errors import InputError

logger = logging.getLogger(__name__)
_RULE = "rule 1"


class ArchivedImages(ImageSet):
    format = "archives"
    applies_exif = True  # They hold the original files.

    def __init__(
        self, source: Path, archives: Archives, names: Sequence[str], places: np.ndarray
    ) -> None:
        self.source = str(source)
        self._archives, self._names, self._places = archives, names, places

    def __len__(self) -> int:
        return len(self._names)

    def image_name(self, index: int) -> str:
        return self._names[index]

    def describe(self, index: int) -> str:
        return f"{self._archives.paths[self._places[index, 0]]}, image {self._names[index]}"

    def encoded(self, index: int) -> bytes:
        place = Place._make(self._places[index].tolist())
        try:
            check_image_bytes(place.size, "it")
            return self._archives.read(place)
        except ValueError as error:
            cause = str(error).rstrip(".")
            raise InputError(f"{self.describe(index)} cannot be read: {cause}.") from error


class LabelledArchives(ArchivedImages, FaceDataset):
    def __init__(self, source: Path, archives: Archives, index: Index) -> None:
        names = PackedNames(index.arrays, "images")
        super().__init__(source, archives, names, index.arrays["places"])
        self.labels = index.arrays["labels"]
        self.class_names = PackedNames(index.arrays, "classes")
        self.label_origin, self._digest = index.facts["origin"], index.digest
        self.is_by_folder, self.wrappers = index.facts["is_by_folder"], index.facts["wrappers"]

    def _layout_digest(self) -> str:
        return self._digest


class FolderImages(ImageFiles):
    def __init__(self, tree: Tree) -> None:
        super().__init__(tree.source, tree.images)
        self.tree = tree


class LabelledFolder(LabelledFiles):
    def __init__(self, tree: Tree, index: Index) -> None:
        super().__init__(tree.source / index.facts["wrappers"], index, tree.source)
        self.tree, self.is_by_top_folder = tree, index.facts["is_by_top_folder"]
        self.is_by_folder, self.wrappers = index.facts["is_by_folder"], index.facts["wrappers"]
        self.format = "folders of identities" if self.is_by_folder else "labelled files"


def images_in(tree: Tree) -> ImageSet:
    _give_notes(tree)
    if tree.archives is None:
        return FolderImages(tree)
    names, places = tree.images, tree.listing.arrays["images_places"]
    if tree.is_sequential:
        order = tree.in_stored_order("images", range(len(names)))
        names, places = NamePacker(names[number] for number in order).names(), places[order]
    return ArchivedImages(tree.source, tree.archives, names, places)


def open_image_folder(root: Path) -> ImageFiles:
    """All the images in and below a folder on disk."""
    images = images_in(open_tree(root))
    if not isinstance(images, ImageFiles):
        raise InputError(f"{root} holds archives, and no images beside them. Unpack them first.")
    return images


def people_in(tree: Tree, options: ListOptions) -> FaceDataset:
    def build(watch: Watch) -> Index:
        if tree.archives:
            for archive in tree.archives.paths:
                watch.add(archive)
        return _index(tree, find_labels(tree, options, watch))

    _give_notes(tree)
    method, expected = f"{_RULE}, {tree.source}, {options}", {"listing": tree.listing.digest}
    index = cached_index("people", tree.on_disk, build, method, expected)
    if tree.archives is None:
        return LabelledFolder(tree, index)
    return LabelledArchives(tree.source, tree.archives, index)


def _give_notes(tree: Tree) -> None:
    for note in tree.notes:
        logger.warning(note)


def _index(tree: Tree, labelling: Labelling) -> Index:
    """The labelled images, person by person, so that their order is the same in any container."""
    collector, is_labelled = LabelCollector(), np.zeros(len(tree.images), bool)
    for number, label in enumerate(labelling.labels):
        if label is not None:
            collector.append(label)
            is_labelled[number] = True
    if not is_labelled.any():
        raise UnclearLabels(f"{tree.source} holds images but no folders of identities.")
    arrays, kept = collector.arrays(), np.flatnonzero(is_labelled)
    if tree.is_sequential:
        order = kept.searchsorted(tree.in_stored_order("images", kept))
    else:
        order = np.argsort(arrays["labels"], kind="stable")
    arrays["labels"], kept = arrays["labels"][order], kept[order]
    paths = (tree.images[number] for number in kept.data)
    arrays |= NamePacker(path.removeprefix(labelling.wrappers) for path in paths).arrays("images")
    notes = [] if labelling.is_by_folder else label_doubt(arrays, tree.source)
    if unused := len(tree.images) - len(kept):
        reason = "are in no identity's folder" if labelling.is_by_folder else "have no label"
        notes.append(
            f"{unused:,} image(s) in {tree.source}, such as "
            f"{tree.images[int(is_labelled.argmin())]}, {reason} and are not used."
        )
    facts = {
        "listing": tree.listing.digest,
        "wrappers": labelling.wrappers,
        "origin": labelling.origin,
        "is_by_folder": labelling.is_by_folder,
        "is_by_top_folder": labelling.is_by_top_folder,
    }
    places = {"places": tree.listing.arrays["images_places"][kept]} if tree.archives else {}
    return Index(arrays | places, notes, digest_of(arrays), facts)
