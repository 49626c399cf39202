"""Opening whatever a user names as a data set."""

import logging
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias, TypeVar

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.files import ImageFiles
from recognition.data.formats.built_in import DemoDataset, is_demo
from recognition.data.formats.lists import open_image_list, open_path_list
from recognition.data.formats.parquet import ParquetShards, find_parquet
from recognition.data.formats.recordio import RecordImages, RecordIODataset, companions_of, find_rec
from recognition.data.images import is_image_name
from recognition.data.text.columns import ListOptions
from recognition.data.text.exclusions import without_excluded
from recognition.data.trees.archives import is_compressed
from recognition.data.trees.paths import foreign_format
from recognition.data.trees.sets import images_in, people_in
from recognition.data.trees.tree import Tree, archive_around, open_tree
from recognition.data.views import JoinedImages, MixedDataset, UnlabelledDataset
from recognition.errors import InputError
from recognition.storage import fetched, is_url, local_path

logger = logging.getLogger(__name__)
Source: TypeAlias = str | Path
TreeReader: TypeAlias = Callable[[Tree, ListOptions | None], ImageSet]
T = TypeVar("T")


def resolve_source(source: Source) -> Path:
    """The absolute path, which exists. A linked file keeps its name and its neighbours."""
    if not str(source).strip():
        raise InputError("The path of a data set is empty. Name a folder or a file.")
    path = local_path(source)
    if is_url(source) and path.is_file() and (rec := find_rec(path)):
        for companion in companions_of(rec):
            fetched(companion)
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if not path.exists() and not archive_around(path):
        raise InputError(f"{path} does not exist. Check the path.")
    if path.exists() and not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is not a folder or a regular file. Save it to a file first.")
    return path


def is_list_file(path: Path) -> bool:
    """Whether it can only be a text file: a list of images or of pairs."""
    is_other = find_rec(path) or find_parquet(path) or archive_around(path) or _is_json_table(path)
    is_binary = is_image_name(path.name) or foreign_format(path.name)
    return path.is_file() and not is_other and not is_binary


def read_tree(tree: Tree, options: ListOptions | None) -> ImageSet:
    """With its people, unless there are no `options` for finding them."""
    return images_in(tree) if options is None else people_in(tree, options)


def open_dataset(
    sources: Source | Sequence[Source],
    *,
    exclude: Source | Sequence[Source | None] | None = None,
    sequential: bool = False,
    labelled: bool = True,
    images: Source | Sequence[Source | None] | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    labels_from: str | int | Sequence[str | int | None] | None = None,
    announce: bool = True,
    tree_reader: TreeReader = read_tree,
) -> FaceDataset:
    """RecordIO, a folder, archives, a list file or "demo:train"; or several of them, mixed.

    `exclude` is one exclusion list for the result, or a list (or None) for each source.
    `sequential` promises reading in order, which admits compressed tars and Parquet. Without
    `labelled`, a source is anything that `open_images` takes, and its labels are not read.

    `images` is the folder that the lists' paths start in, or a folder (or None) for each source.
    `path_column` and `label_column` name their columns, by header or by number from 1.
    `labels_from` chooses the labels of a folder or an archive, for all sources or for each.
    With `announce`, a line is logged of where each source's labels came from.
    """
    listed = [sources] if isinstance(sources, str | Path) else list(sources)
    if not listed:
        raise InputError("No data set is named. Name a folder, a .rec file or a list file.")
    options = _list_options(listed, images, path_column, label_column, labels_from)
    parts = [
        _open_labelled(source, own, sequential, tree_reader)
        if labelled
        else UnlabelledDataset(_open_images(source, own, sequential, tree_reader))
        for source, own in zip(listed, options, strict=True)
    ]
    if len({part.source for part in parts}) < len(parts):
        raise InputError(
            f"One set is named twice in {', '.join(part.source for part in parts)}, which would "
            "make two classes of each person. Name it once."
        )
    if announce and labelled:
        for part in parts:
            logger.info(part.labels_line())
    if exclude is None or isinstance(exclude, str | Path):
        return _without(parts[0] if len(parts) == 1 else MixedDataset(parts), exclude)
    parts = list(map(_without, parts, _one_for_each(listed, exclude, "exclusion lists")))
    return parts[0] if len(parts) == 1 else MixedDataset(parts)


def _without(dataset: FaceDataset, exclude: Source | None) -> FaceDataset:
    return dataset if exclude is None else without_excluded(dataset, resolve_source(exclude))


def _one_for_each(
    sources: Sequence[Source], given: Sequence[T | None], what: str
) -> Sequence[T | None]:
    if given and len(given) != len(sources):
        raise InputError(
            f"There are {len(given)} {what} for {len(sources)} data sets. Give one for each set, "
            "null where it has none."
        )
    return given or [None] * len(sources)


def _list_options(
    sources: Sequence[Source],
    images: Source | Sequence[Source | None] | None,
    path_column: str | int | None,
    label_column: str | int | None = None,
    labels_from: str | int | Sequence[str | int | None] | None = None,
) -> list[ListOptions]:
    """One for each source. What no source can use is refused, and not ignored."""
    lists, trees = list(map(_is_list, sources)), list(map(_is_tree, sources))
    tables = [not is_demo(s) and bool(find_parquet(resolve_source(s))) for s in sources]
    # A column goes to a tree's own table only where no list could be meant.
    has_columns = [a or b for a, b in zip(lists, tables, strict=True)]
    has_columns = has_columns if any(has_columns) else trees
    a_list, a_tree = "a list file", "a folder or an archive of images"
    folders = _for_each(sources, lists, images, "folder of images", a_list)
    paths = _for_each(sources, has_columns, path_column, "column", a_list)
    labels = _for_each(sources, has_columns, label_column, "column", a_list)
    choices = _for_each(sources, trees, labels_from, "choice of labels", a_tree)
    return [
        ListOptions(None if folder is None else resolve_source(folder), path, label, choice)
        for folder, path, label, choice in zip(folders, paths, labels, choices, strict=True)
    ]


def _for_each(
    sources: Sequence[Source],
    can_use: Sequence[bool],
    given: Source | int | Sequence[Source | int | None] | None,
    setting: str,
    needed: str,
) -> list[str | None]:
    """A single value goes to all the sources that can use it."""
    values: Sequence[Source | int | None]
    if given is None or isinstance(given, str | Path | int):
        values = [given if fits or not any(can_use) else None for fits in can_use]
    else:
        values = _one_for_each(sources, given, f"entries for the {setting}")
    for source, fits, value in zip(sources, can_use, values, strict=True):
        if value is not None and not fits:
            raise InputError(f"A {setting} is named, but {source} is not {needed}. Leave that out.")
    return [None if value is None else str(value) for value in values]


def _is_list(source: Source) -> bool:
    return not is_demo(source) and is_list_file(resolve_source(source))


def _is_tree(source: Source) -> bool:
    if is_demo(source):
        return False
    path = resolve_source(source)
    if archive_around(path) or _is_json_table(path):
        return True
    return path.is_dir() and not find_rec(path) and not find_parquet(path)


def _is_json_table(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl" and path.is_file()


def _open_labelled(
    source: Source, options: ListOptions, sequential: bool, tree_reader: TreeReader
) -> FaceDataset:
    if is_demo(source):
        return DemoDataset(str(source))
    path = _readable(source)
    if find_rec(path):
        return RecordIODataset(path)
    if shards := find_parquet(path):
        if not sequential:
            raise _must_be_packed(path, "Parquet")
        return ParquetShards(path, shards, options)
    if _is_json_table(path):
        path, options = path.parent, replace(options, labels_from=path.name)
    if _is_tree(path):
        dataset = tree_reader(_open_tree(path, sequential, may_have_figures=True), options)
        assert isinstance(dataset, FaceDataset)
        return dataset
    if path.suffix.lower() == ".bin" or is_image_name(path.name):
        raise InputError(
            f"{path} has no identities to train on. Name RecordIO, folders of identities or a "
            "list file."
        )
    return open_image_list(path, options)


def _open_images(
    source: Source,
    options: ListOptions,
    sequential: bool = True,
    tree_reader: TreeReader = read_tree,
) -> ImageSet:
    if is_demo(source):
        return DemoDataset(str(source))
    path = _readable(source)
    if find_rec(path):
        return RecordImages(path)
    if path.is_dir() or archive_around(path):
        if options.path_column:
            raise InputError(f"A column is named, but {source} is not a list file. Leave that out.")
        return tree_reader(_open_tree(path, sequential), None)
    if is_image_name(path.name):
        return ImageFiles(path.parent, [path.name], path)
    if find_parquet(path) or _is_json_table(path):
        raise _must_be_packed(path, "a table")
    return open_path_list(path, options)


def _readable(source: Source) -> Path:
    path = resolve_source(source)
    if path.is_file() and (reason := foreign_format(path.name)):
        raise InputError(f"{path} {reason}")
    return path


def _open_tree(path: Path, sequential: bool, may_have_figures: bool = False) -> Tree:
    archive = archive_around(path)
    if archive and is_compressed(archive) and not sequential:  # Listing it could take hours.
        raise _must_be_packed(path, "a compressed tar")
    tree = open_tree(path, may_have_figures)
    if tree.is_sequential and not sequential:
        raise _must_be_packed(path, "compressed tars")
    return tree


def _must_be_packed(path: Path, form: str) -> InputError:
    return InputError(
        f"{path} is in {form}, which cannot be read in random order. Convert it first: "
        f"recognition data pack {shlex.quote(str(path))} DEST"
    )


def open_images(
    *sources: Source, images: Source | None = None, path_column: str | None = None
) -> ImageSet:
    """Images without labels: any folder or archive, a list of paths, RecordIO, or one image.

    With more than one source, an image's name begins with its source as it was typed. `images` and
    `path_column` are those of `open_dataset`.
    """
    parts = list(map(_open_images, sources, _list_options(sources, images, path_column)))
    prefixes = [
        source.removesuffix(Path(source).name)
        if is_image_name(source)
        else f"{source.rstrip('/')}/"
        for source in map(str, sources)
    ]
    return parts[0] if len(parts) == 1 else JoinedImages(parts, prefixes)
