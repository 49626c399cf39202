"""Images that a list file names, and where they lie."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from recognition.data.formats.folders import ImageFiles, LabelledFiles
from recognition.data.images import find_file
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import LabelCollector, NamePacker, PackedNames, spelling_doubt
from recognition.data.text.image_lists import read_image_list, read_path_list
from recognition.errors import InputError
from recognition.progress import progress

_SEARCHED_FOLDERS = 64


def open_image_list(path: Path) -> LabelledFiles:
    def build(watch: Watch) -> Index:
        watch.add(path)
        names, labels = NamePacker(), LabelCollector()
        with progress(f"Reading {path.name}") as bar:
            for name, label in read_image_list(path):
                names.append(name)
                labels.append(label)
                bar.update()
        arrays = names.arrays("images") | labels.arrays()
        classes = list(PackedNames(arrays, "classes"))
        doubt = spelling_doubt(classes)
        if len(classes) == 1 and len(names) > 1:
            doubt = f"every image has the label {classes[0]!r}"
        return Index(arrays, [f"Check the labels in {path}: {doubt}."] if doubt else [])

    index = cached_index("list", path, build)
    root = _images_root(path, PackedNames(index.arrays, "images"))
    return LabelledFiles(root, index, path, "list file")


def open_path_list(path: Path) -> ImageFiles:
    names = read_path_list(path)
    return ImageFiles(_images_root(path, names), names, path)


def candidate_roots(path: Path) -> Iterator[list[Path]]:
    """Where a list's images may be, as groups of equally likely folders, the likeliest first."""
    yield [path.parent]
    yield [path.with_suffix("")]
    folders = sorted(entry for entry in path.parent.glob("[!.]*") if entry.is_dir())
    yield folders if len(folders) <= _SEARCHED_FOLDERS else []
    yield [path.parent.parent]


def _images_root(path: Path, names: Sequence[str]) -> Path:
    sample = names[:: max(1, len(names) // 16)]
    for roots in candidate_roots(path):
        found = [root for root in roots if any(find_file(root / name) for name in sample)]
        if len(found) > 1:
            raise InputError(
                f"The images of {path} could be those in {found[0]} or in {found[1]}. "
                "Move the list into the right folder."
            )
        if found:
            return found[0]
    raise InputError(
        f"The images of {path} are not there: for one, {path.parent / names[0]} does not exist. "
        "Paths are absolute, or relative to the list's folder or to a folder beside the list."
    )
