"""Sets that a list file names."""

import logging
from collections.abc import Sequence
from pathlib import Path

from recognition.data.files import ImageFiles, LabelledFiles
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import LabelCollector, NamePacker, PackedNames, label_doubt
from recognition.data.text.columns import ListOptions
from recognition.data.text.image_lists import ImageList
from recognition.data.text.paths import NAME_THE_FOLDER, Places
from recognition.errors import InputError
from recognition.terminal import progress

logger = logging.getLogger(__name__)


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
        facts = {"reading": listed.table.report(), "origin": listed.table.columns["label"]}
        return Index(arrays, notes, facts=facts)

    index = cached_index("list", path, build, f"reader 5, {options}")
    root = _images_root(path, options, PackedNames(index.arrays, "images"))
    dataset = LabelledFiles(root, index, path)
    dataset.format, dataset.reading = "list file", index.facts["reading"]
    dataset.label_origin += f", for the images in {root}"
    return dataset


def open_path_list(path: Path, options: ListOptions) -> ImageFiles:
    names = NamePacker(ImageList(path, options).paths()).names()
    root = _images_root(path, options, names)
    logger.info(f"The images of {path} are read from {root}.")
    return ImageFiles(root, names, path)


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
