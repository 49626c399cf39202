"""A listed tree, and which tree a path stands for."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from recognition.data.images import (
    IMAGE_SUFFIXES,
    check_image_bytes,
    read_image_file,
)
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import PackedNames
from recognition.data.trees.archives import Archives, Place, is_compressed
from recognition.data.trees.listing import list_archives, list_folder
from recognition.data.trees.paths import foreign_format, is_archive_name
from recognition.errors import InputError

_READER = "reader 1"
# A download may have a few figures beside its archives.
_MOST_FIGURES = 10
_MAX_TEXT_BYTES = 2**32


class Tree:
    """`images` and `texts` are paths with forward slashes, in the order of a walk.

    `on_disk` is the file or folder that holds the tree; `source` may go on into an archive.
    """

    def __init__(
        self, source: Path, on_disk: Path, listing: Index, archives: Sequence[Path] = ()
    ) -> None:
        self.source, self.on_disk, self.listing = source, on_disk, listing
        self.archives = Archives(archives) if archives else None
        self.images = PackedNames(listing.arrays, "images")
        self.texts = PackedNames(listing.arrays, "texts")
        self.suffixes: set[str] = set(listing.facts["suffixes"])  # of its images
        self.notes: list[str] = list(listing.facts["notes"])

    @property
    def is_sequential(self) -> bool:
        """Whether reading at random would be slow."""
        return self.archives is not None and any(map(is_compressed, self.archives.paths))

    def in_stored_order(self, kind: str, numbers: Iterable[int]) -> list[int]:
        """These of its "images" or "texts", in the order in which they are quickest to read."""
        chosen = np.fromiter(numbers, np.int64)
        if self.archives is None:
            return chosen.tolist()
        archive, offset = self.listing.arrays[f"{kind}_places"][chosen, :2].T
        return chosen[np.lexsort((offset, archive))].tolist()

    def text(self, number: int, watch: Watch) -> bytes:
        path = self.source / self.texts[number]
        if self.archives is None:
            watch.add(path)
            return read_image_file(path, _MAX_TEXT_BYTES)
        place = Place(*self.listing.arrays["texts_places"][number].tolist())
        check_image_bytes(place.size, str(path), _MAX_TEXT_BYTES)
        try:
            return self.archives.read(place)
        except ValueError as error:
            raise InputError(f"{path} cannot be read: {error}.") from error


def archive_around(path: Path) -> Path | None:
    """The archive that `path` is, or that it goes on into, as faces.zip/train does."""
    places = (path, *path.parents)
    return next(
        (place for place in places if is_archive_name(place.name) and place.is_file()), None
    )


def open_tree(source: Path, may_have_figures: bool = False) -> Tree:
    """A folder stands for the archives in it if it has no images, or only a few figures."""
    if archive := archive_around(source):
        return _with_images(_archive_tree(source, archive, [archive]))
    folder = Tree(
        source, source, cached_index("tree", source, partial(list_folder, source), _READER)
    )
    archives = [source / path for path in folder.listing.facts["archives"]]
    if archives and (
        not folder.images or (may_have_figures and _has_only_figures(folder, archives))
    ):
        archived = _archive_tree(source, source, archives)
        if folder.images:
            archived.notes.append(
                f"{source} is read from its archives. The {len(folder.images)} image(s) beside "
                f"them, such as {folder.images[0]}, are not used."
            )
        if archived.images or not folder.images:
            return _with_images(archived)
    if archives:
        folder.notes.append(
            f"{source} is read from its folders. The {len(archives):,} archive(s) in it, such as "
            f"{archives[0].name}, are not read: unpack any that hold more of the set."
        )
    return _with_images(folder)


def _has_only_figures(folder: Tree, archives: Sequence[Path]) -> bool:
    if len(folder.images) > _MOST_FIGURES:
        return False
    subfolders = {path.rpartition("/")[0] for path in folder.images} - {""}
    images = [folder.source / path for path in folder.images]
    return len(subfolders) <= 1 and _bytes_of(images) < _bytes_of(archives)


def _bytes_of(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.exists())


def _archive_tree(source: Path, on_disk: Path, archives: Sequence[Path]) -> Tree:
    inside = "" if source == on_disk else f"{source.relative_to(on_disk)}/"
    names = list(map(str, archives))

    def build(watch: Watch) -> Index:
        listing = list_archives(on_disk, archives, inside, watch)
        listing.facts["read_from"] = names
        return listing

    method = f"{_READER}, {inside}"
    listing = cached_index("archives", on_disk, build, method, expected={"read_from": names})
    return Tree(source, on_disk, listing, archives)


def _with_images(tree: Tree) -> Tree:
    if tree.images:
        return tree
    facts = tree.listing.facts
    other = facts["other_set"] or next(iter(facts["archives"]), None)
    if other and (reason := foreign_format(other)):
        raise InputError(f"{tree.source / other} {reason}")
    advice = " ".join(tree.notes) or "Check the path."
    if other and tree.archives:
        advice = f"It holds {other}, which is not read inside an archive. Unpack it, and name that."
    elif other:
        advice = f"Try {(tree.source / other).parent}."
    raise InputError(f"{tree.source} holds no images ({', '.join(IMAGE_SUFFIXES)}). {advice}")
