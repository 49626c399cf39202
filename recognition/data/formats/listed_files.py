"""Images that a list file names."""

from collections.abc import Sequence
from pathlib import Path

from recognition.data.formats.folders import ImageFiles, LabelledFiles
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import LabelCollector, NamePacker, PackedNames, label_doubt
from recognition.data.text.columns import ListOptions
from recognition.data.text.image_lists import ImageList
from recognition.data.text.places import NAME_THE_FOLDER, Places
from recognition.errors import InputError
from recognition.progress import progress


def open_image_list(path: Path, options: ListOptions) -> LabelledFiles:
    def build(watch: Watch) -> Index:
        watch.add(path)
        listed, names, labels = ImageList(path, options), NamePacker(), LabelCollector()
        with progress(f"Reading {path.name}") as bar:
            for name, label in listed.entries():
                names.append(name)
                labels.append(label)
                bar.update()
        for missed in dict.fromkeys(listed.places.missed):
            watch.add(missed)
        arrays = names.arrays("images") | labels.arrays()
        # Nothing is kept of a list that was read without its images.
        _images_root(path, options, PackedNames(arrays, "images"))
        notes = listed.reading.warnings(path) + label_doubt(arrays, path)
        return Index(arrays, notes, reading=listed.reading.report())

    index = cached_index("list", path, build, f"reader 3, {options}")
    root = _images_root(path, options, PackedNames(index.arrays, "images"))
    return LabelledFiles(root, index, path, "list file")


def open_path_list(path: Path, options: ListOptions) -> ImageFiles:
    listed = ImageList(path, options)
    names = PackedNames(NamePacker(listed.paths()).arrays("images"), "images")
    listed.reading.warn(path)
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
