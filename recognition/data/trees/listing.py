"""Listing a tree: its images and the files that may label them, in one order for every kind."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from recognition.data.images import has_image_suffix, is_image_name, starts_like_image
from recognition.data.index.cache import Index, Watch
from recognition.data.index.names import NamePacker
from recognition.data.trees.archives import Place, members_of
from recognition.data.trees.folders import files_below
from recognition.data.trees.paths import (
    LABEL_FILES,
    TABLES,
    archive_stem,
    foreign_format,
    is_archive_name,
    is_stray,
    splits_of,
)
from recognition.errors import InputError
from recognition.terminal import progress

# These often lie beside each image, and are not worth opening.
_NEVER_IMAGES = (".xml", ".xmp", ".npy", ".npz", ".mat", ".pts")
_PLACE_FIELDS = len(Place._fields)


class _Files:
    def __init__(self) -> None:
        self.paths, self._places = NamePacker(), array("q")

    def add(self, path: str, place: Place | None) -> None:
        self.paths.append(path)
        self._places.extend(place or ())

    def arrays(self, key: str) -> dict[str, np.ndarray]:
        places = np.frombuffer(self._places, np.int64).reshape(-1, _PLACE_FIELDS)
        return self.paths.arrays(key) | {f"{key}_places": places}


class _Sorter:
    """Takes a tree's files in order, and keeps what matters of each. `folder` is one on disk."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._images, self._texts = _Files(), _Files()
        self._suffixes: set[str] = set()
        self._archives: list[str] = []
        self._unsupported, self._example = 0, ""
        self._other_set: str | None = None

    def add(self, path: str, place: Place | None = None) -> None:
        lower = path.lower()
        if is_image_name(path):
            self._images.add(path, place)
            self._suffixes.add(lower[lower.rfind(".") :])
        elif lower.endswith(LABEL_FILES + TABLES):
            self._texts.add(path, place)
        elif is_archive_name(path):
            self._archives.append(path)
        elif self._is_other_image(path):
            self._unsupported += 1
            self._example = self._example or path
        elif not self._other_set and (lower.endswith((".rec", ".parquet")) or foreign_format(path)):
            self._other_set = path

    def _is_other_image(self, path: str) -> bool:
        if has_image_suffix(path):
            return True
        if self._folder is None or path.lower().endswith(_NEVER_IMAGES):
            return False
        file = self._folder / path
        return file.is_file() and starts_like_image(file)

    def index(self, source: Path) -> Index:
        notes = []
        if self._unsupported:
            notes.append(
                f"{self._unsupported:,} image(s), such as {source / self._example}, are passed "
                "over, as their suffix is not one that is read. Convert them to JPEG or PNG, or "
                "name them so."
            )
        facts = {
            "suffixes": sorted(self._suffixes),
            "archives": self._archives,
            "other_set": self._other_set,
            "notes": notes,
        }
        return Index(self._images.arrays("images") | self._texts.arrays("texts"), facts=facts)


def list_folder(root: Path, watch: Watch) -> Index:
    sorter = _Sorter(root)
    with progress(f"Listing {root.name}", unit=" files") as bar:
        for path in files_below(str(root), watch):
            sorter.add(path)
            bar.update()
    return sorter.index(root)


def list_archives(source: Path, archives: Sequence[Path], inside: str, watch: Watch) -> Index:
    """As if each were unpacked where it lies in `source`. Only the folder `inside` is listed."""
    if len(splits := splits_of(archive.name for archive in archives)) > 1:
        raise InputError(
            f"{source} holds the splits {' and '.join(splits)}, which should not be mixed. "
            "Put the archives of one split in a folder of their own."
        )
    members = _Members()
    with progress("Indexing archives", len(archives), " archives") as bar:
        for number, archive in enumerate(archives):
            watch.add(archive)
            for path, place in members_of(archive, number):
                members.add(path, place)
            bar.update()
    in_source = [PurePosixPath(a.name if a == source else a.relative_to(source)) for a in archives]
    homes = [f"{path.parent}/" if path.parent.name else "" for path in in_source]
    if members.images_collide(homes):  # So each goes into a folder of its own name.
        homes = [f"{archive_stem(str(path))}/" for path in in_source]
    sorter = _Sorter()
    for path, place in members.in_order(homes):
        if path.startswith(inside):
            sorter.add(path.removeprefix(inside), place)
    return sorter.index(source)


class _Members:
    """The members of several archives, held compactly. `homes` has a folder for each archive."""

    def __init__(self) -> None:
        self._names, self._places = NamePacker(), array("q")
        self._by_folder: dict[tuple[int, str], array[int]] = defaultdict(lambda: array("q"))

    def add(self, path: str, place: Place) -> None:
        if not any(map(is_stray, path.split("/"))):
            folder, slash, name = path.rpartition("/")
            self._by_folder[place.archive, folder + slash].append(len(self._names))
            self._names.append(name)
            self._places.extend(place)

    def images_collide(self, homes: Sequence[str]) -> bool:
        """Whether unpacking one archive would overwrite an image of another."""
        if len(homes) > 1:
            for _, files in self._folders(homes):
                owners: dict[str, int] = {}
                for name, place in files:
                    if (
                        is_image_name(name)
                        and owners.setdefault(name, place.archive) != place.archive
                    ):
                        return True
        return False

    def in_order(self, homes: Sequence[str]) -> Iterator[tuple[str, Place]]:
        """The order of a walk on disk. Of two members with one path, the later counts."""
        for folder, files in self._folders(homes):
            yield from ((folder + name, place) for name, place in sorted(dict(files).items()))

    def _folders(self, homes: Sequence[str]) -> Iterator[tuple[str, Iterator[tuple[str, Place]]]]:
        names, places = self._names.names(), self._places
        unpacked = defaultdict(list)
        for (archive, folder), members in self._by_folder.items():
            unpacked[homes[archive] + folder].append(members)

        def files(folder: str) -> Iterator[tuple[str, Place]]:
            for members in unpacked[folder]:
                for member in members:
                    start = member * _PLACE_FIELDS
                    yield names[member], Place(*places[start : start + _PLACE_FIELDS])

        for folder in sorted(unpacked, key=lambda folder: folder.split("/")):
            yield folder, files(folder)
