"""Opening whatever a user names as a data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.formats.built_in import DemoDataset, is_demo
from recognition.data.formats.files import (
    ImageFiles,
    open_identity_folders,
    open_image_folder,
    open_image_list,
    open_path_list,
)
from recognition.data.formats.parquet import ParquetShards
from recognition.data.formats.recordio import RecordImages, RecordIODataset, find_rec
from recognition.data.formats.shards import find_shards, splits_of
from recognition.data.formats.tar import TarShards
from recognition.data.images import is_image_name
from recognition.data.text.columns import ListOptions
from recognition.data.text.exclusions import without_excluded
from recognition.data.views import JoinedImages, MixedDataset, UnlabelledDataset
from recognition.errors import InputError

Source: TypeAlias = str | Path


def resolve_source(source: Source) -> Path:
    """The absolute path, which exists. A linked file keeps its name and its neighbours."""
    if not str(source).strip():
        raise InputError("The path of a data set is empty. Name a folder or a file.")
    path = Path(source).expanduser()
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is not a folder or a regular file. Save it to a file first.")
    if path.is_file() and path.suffix.lower() in (".zip", ".7z", ".rar"):
        raise InputError(f"{path} is an archive. Unpack it, and name the folder.")
    return path


def open_dataset(
    sources: Source | Sequence[Source],
    *,
    exclude: Source | Sequence[Source | None] | None = None,
    sequential: bool = False,
    labelled: bool = True,
    later_types: bool = True,
    images: Source | Sequence[Source | None] | None = None,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
) -> FaceDataset:
    """RecordIO, folders of identities, a list file or "demo:train"; or several of them, mixed.

    `exclude` is one exclusion list for the result, or a list (or None) for each source.
    `sequential` promises reading in order, which admits tar and Parquet shards. Without
    `labelled`, a source is anything that `open_images` takes, and its labels are not read. Without
    `later_types`, folders are listed as the first release did.

    `images` is the folder that the lists' paths start in, or a folder (or None) for each source.
    `path_column` and `label_column` name their columns, by header or by number from 1.
    """
    listed = [sources] if isinstance(sources, str | Path) else list(sources)
    if not listed:
        raise InputError("No data set is named. Name a folder, a .rec file or a list file.")
    options = _list_options(listed, images, path_column, label_column)
    parts = [
        _open_one(source, sequential, later_types, listing)
        if labelled
        else UnlabelledDataset(_open_images(source, listing))
        for source, listing in zip(listed, options, strict=True)
    ]
    if len({part.source for part in parts}) < len(parts):
        raise InputError(
            f"One set is named twice in {', '.join(part.source for part in parts)}, which would "
            "make two classes of each person. Name it once."
        )
    if exclude is None or isinstance(exclude, str | Path):
        return _without(parts[0] if len(parts) == 1 else MixedDataset(parts), exclude)
    parts = list(map(_without, parts, _one_for_each(listed, exclude, "exclusion lists")))
    return parts[0] if len(parts) == 1 else MixedDataset(parts)


def _without(dataset: FaceDataset, exclude: Source | None) -> FaceDataset:
    return dataset if exclude is None else without_excluded(dataset, resolve_source(exclude))


def _one_for_each(
    sources: Sequence[Source], given: Sequence[Source | None], what: str
) -> Sequence[Source | None]:
    if given and len(given) != len(sources):
        raise InputError(
            f"There are {len(given)} {what} for {len(sources)} data sets. Give one for each set, "
            "null where it has none."
        )
    return given or [None] * len(sources)


def _list_options(
    sources: Sequence[Source],
    images: Source | Sequence[Source | None] | None,
    *columns: str | int | None,
) -> list[ListOptions]:
    """One for each source. What no source can use is refused, and not ignored."""
    folders: Sequence[Source | None]
    if images is None or isinstance(images, str | Path):
        folders = [images] * len(sources)
        if images is not None and not any(map(_is_list, sources)):
            raise _not_a_list(sources[0], "folder of images")
    else:
        folders = _one_for_each(sources, images, "folders of images")
        for source, folder in zip(sources, folders, strict=True):
            if folder is not None and not _is_list(source):
                raise _not_a_list(source, "folder of images")
    path, label = (None if column is None else str(column) for column in columns)
    if (path, label) != (None, None) and not any(
        _is_list(source) or (not is_demo(source) and find_shards(resolve_source(source)))
        for source in sources
    ):
        raise _not_a_list(sources[0], "column")
    return [
        ListOptions(None if folder is None else resolve_source(folder), path, label)
        for folder in folders
    ]


def _is_list(source: Source) -> bool:
    if is_demo(source):
        return False
    path = resolve_source(source)
    return path.is_file() and not (find_rec(path) or find_shards(path) or is_image_name(path.name))


def _not_a_list(source: Source, setting: str) -> InputError:
    return InputError(f"A {setting} is named, but {source} is not a list file. Leave that out.")


def _open_one(
    source: Source, sequential: bool, later_types: bool, options: ListOptions
) -> FaceDataset:
    if is_demo(source):
        return DemoDataset(str(source))
    path = resolve_source(source)
    if find_rec(path):
        return RecordIODataset(path)
    if shards := find_shards(path):
        if not sequential:
            raise InputError(
                f"{path} is in tar or Parquet shards, which cannot be read in random order. "
                f"Convert it first: recognition data pack SOURCE DEST"
            )
        return _open_shards(path, shards, options)
    if path.is_dir():
        return open_identity_folders(path, later_types)
    if path.suffix.lower() == ".bin" or is_image_name(path.name):
        raise InputError(
            f"{path} has no identities to train on. Name RecordIO, folders of identities or a "
            "list file."
        )
    return open_image_list(path, options)


def _open_shards(source: Path, shards: list[Path], options: ListOptions) -> FaceDataset:
    splits = splits_of(shards)
    if len(splits) > 1:
        raise InputError(
            f"{source} holds the splits {' and '.join(splits)}, which should not be mixed. "
            "Put the shards of one split in a folder of their own."
        )
    kinds = {shard.suffix.lower() == ".parquet" for shard in shards}
    if len(kinds) > 1:
        raise InputError(f"{source} holds both tar and Parquet shards. Keep one kind in a folder.")
    return (ParquetShards if kinds.pop() else TarShards)(source, shards, options)


def _open_images(source: Source, options: ListOptions) -> ImageSet:
    if is_demo(source):
        return DemoDataset(str(source))
    path = resolve_source(source)
    if find_rec(path):
        return RecordImages(path)
    if path.is_dir():
        return open_image_folder(path)
    if is_image_name(path.name):
        return ImageFiles(path.parent, [path.name], path)
    return open_path_list(path, options)


def open_images(
    *sources: Source, images: Source | None = None, path_column: str | None = None
) -> ImageSet:
    """Images without labels: any folder, a list of paths, RecordIO, or one image.

    With more than one source, an image's name begins with its source as it was typed. `images` and
    `path_column` are those of `open_dataset`.
    """
    parts = list(map(_open_images, sources, _list_options(sources, images, path_column, None)))
    prefixes = [
        source.removesuffix(Path(source).name)
        if is_image_name(source)
        else f"{source.rstrip('/')}/"
        for source in map(str, sources)
    ]
    return parts[0] if len(parts) == 1 else JoinedImages(parts, prefixes)
