"""WebDataset tar shards and Hugging Face Parquet files, which are best read in order."""

import bisect
import gzip
import itertools
import json
import os
import tarfile
import zlib
from abc import abstractmethod
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from recognition.data.dataset import FaceDataset
from recognition.data.images import check_image_bytes, is_image_name, read_image_file
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import LabelCollector, NamePacker, PackedNames
from recognition.data.text.image_lists import LABEL_COLUMNS, label_text
from recognition.errors import InputError, import_extra
from recognition.progress import progress

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_LABEL_MEMBERS = ("cls", "cls.txt", "label", "identity", "id", "json", "txt")
_MAX_LABEL_BYTES = 2**20
_TAR_ERRORS = (tarfile.TarError, EOFError, OSError, zlib.error)
# An image's name, its label, and two numbers that locate it in its shard.
_Sample = tuple[str, Any, tuple[int, int]]


def find_shards(path: Path) -> list[Path]:
    """The shard that `path` is, or those in it or in its `data` folder."""
    suffixes = (*_TAR_SUFFIXES, ".parquet")
    if not path.is_dir():
        return [path] if path.name.lower().endswith(suffixes) else []
    shards, folders = [], 0
    for folder in (path, path / "data"):
        if folder.is_dir():
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.name.startswith("."):
                        folders += entry.is_dir() and entry.name != "data"
                        if entry.name.lower().endswith(suffixes) and entry.is_file():
                            shards.append(Path(entry.path))
    # An archive often lies beside the folders of identities that came out of it.
    return [] if folders > 1 else sorted(shards)


def open_shards(source: Path, shards: list[Path]) -> FaceDataset:
    splits = sorted(
        {shard.name.split("-")[0] for shard in shards} & {"train", "test", "validation"}
    )
    if len(splits) > 1:
        raise InputError(
            f"{source} holds the splits {' and '.join(splits)}, which should not be mixed. "
            "Put the shards of one split in a folder of their own."
        )
    kinds = {shard.suffix.lower() == ".parquet" for shard in shards}
    if len(kinds) > 1:
        raise InputError(f"{source} holds both tar and Parquet shards. Keep one kind in a folder.")
    return ParquetShards(source, shards) if kinds.pop() else TarShards(source, shards)


class _Shards(FaceDataset):
    applies_exif = True  # They hold the original files.

    def __init__(self, source: Path, shards: list[Path]) -> None:
        self.source = str(source)
        self._shards = shards

        def build(watch: Watch) -> Index:
            for path in {source, *(shard.parent for shard in shards if shard != source), *shards}:
                watch.add(path)
            return self._build_index()

        self._index = cached_index("shards", source, build)
        self.labels = self._index.arrays["labels"]
        self.class_names = PackedNames(self._index.arrays, "classes")
        self._names = PackedNames(self._index.arrays, "images")
        self._ends = self._index.arrays["shard_ends"].tolist()

    def _build_index(self) -> Index:
        names, labels, places, ends = NamePacker(), LabelCollector(), array("q"), []
        with progress("Indexing shards", len(self._shards), " shards") as bar:
            for shard in self._shards:
                for name, label, place in self._samples(shard):
                    names.append(name)
                    labels.append(label_of(label, f"{shard}, image {name}"))
                    places.extend(place)
                ends.append(len(names))
                bar.update()
        if not names:
            raise InputError(f"{self.source} holds no images. Check the path.")
        arrays = {"places": np.array(places).reshape(-1, 2), "shard_ends": np.array(ends)}
        return Index(names.arrays("images") | labels.arrays() | arrays)

    @abstractmethod
    def _samples(self, shard: Path) -> Iterator[_Sample]: ...

    def _locate(self, index: int) -> tuple[Path, int, int]:
        first, second = self._index.arrays["places"][index].tolist()
        return self._shards[bisect.bisect_right(self._ends, index)], first, second

    def image_name(self, index: int) -> str:
        return self._names[index]

    def describe(self, index: int) -> str:
        return f"{self._locate(index)[0]}, image {self._names[index]}"

    def _layout_digest(self) -> str:
        return self._index.digest


def label_of(value: Any, where: str) -> str:
    try:
        if value is None:
            raise ValueError("the label is missing")
        if isinstance(value, float) and abs(value) > 2**24:
            raise ValueError(f"the label {value} is a float so large that it may have been rounded")
        if not isinstance(value, int | float | str):
            raise ValueError("the label is not a number or a name")
        return label_text(str(value).strip())
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from None


def _open_tar(shard: Path) -> IO[bytes] | gzip.GzipFile:
    return shard.open("rb") if shard.suffix.lower() == ".tar" else gzip.open(shard)


class TarShards(_Shards):
    """A sample is `key.jpg` with `key.cls` or `key.json`; or `identity/name.jpg` alone."""

    format = "WebDataset tar"
    _open: tuple[tuple[int, Path], IO[bytes] | gzip.GzipFile] | None = None

    def _samples(self, shard: Path) -> Iterator[_Sample]:
        return tar_samples(shard)

    def encoded(self, index: int) -> bytes:
        shard, offset, size = self._locate(index)
        check_image_bytes(size, self.describe(index))
        try:
            # Forked processes must not share a file position.
            if self._open is None or self._open[0] != (os.getpid(), shard):
                self._open = (os.getpid(), shard), _open_tar(shard)
            self._open[1].seek(offset)
            return self._open[1].read(size)
        except _TAR_ERRORS as error:
            raise InputError(f"{self.describe(index)} cannot be read: {error}.") from error


def tar_samples(shard: Path) -> Iterator[_Sample]:
    images, texts = _tar_members(shard)
    folders: dict[str, str] = {}
    for name, place in images:
        # WebDataset's key ends at the first dot, but real file names hold dots too.
        folder, slash, file = name.rpartition("/")
        keys = (name.rpartition(".")[0], folder + slash + file.partition(".")[0])
        members = (f"{key}.{kind}" for key in keys for kind in _LABEL_MEMBERS)
        member = next((member for member in members if member in texts), None)
        if member is not None:
            label = _member_label(texts[member], member, shard)
        elif folder and not any(text.endswith(".cls") for text in itertools.islice(texts, 8)):
            label = folder.rpartition("/")[2]
            if folders.setdefault(label, folder) != folder:
                raise InputError(
                    f"{shard}: it is unclear whether {folders[label]} and {folder} are one person. "
                    "Unpack the archive, and name the folder that holds the identities."
                )
        else:
            raise InputError(
                f"{shard}: {name} at offset {place[0]} has no label. Add {keys[0]}.cls."
            )
        yield name, label, place


def _tar_members(shard: Path) -> tuple[list[tuple[str, tuple[int, int]]], dict[str, bytes]]:
    """The images with their offsets and sizes, and the contents of what may be labels."""
    images, texts, offset = [], {}, 0
    try:
        with _open_tar(shard) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                offset, name = member.offset, member.name.removeprefix("./")
                if member.size < 0 or archive.offset <= offset:
                    raise tarfile.ReadError("a member has an impossible size")
                if member.isdir() or "/." in f"/{name}" or name.startswith("__MACOSX/"):
                    continue
                if is_image_name(name):
                    stored = archive.getmember(member.linkname) if member.islnk() else member
                    if not stored.isreg() or stored.issparse():
                        raise InputError(
                            f"{shard}: {name} at offset {offset} is not a regular file. "
                            "Make the archive with tar --dereference."
                        )
                    images.append((name, (stored.offset_data, stored.size)))
                elif name.endswith(_LABEL_MEMBERS) and member.size <= _MAX_LABEL_BYTES:
                    file.seek(member.offset_data)
                    texts[name] = file.read(member.size)
            # tarfile takes a damaged or missing header for the end of the archive.
            offset = archive.offset
            file.seek(offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except InputError:
        raise
    except (
        *_TAR_ERRORS,
        ValueError,
        KeyError,
        OverflowError,
        MemoryError,
        RecursionError,
    ) as error:
        raise InputError(
            f"{shard} is truncated or damaged at or after offset {offset}: {error}. Copy it again."
        ) from error
    return images, texts


def _member_label(content: bytes, member: str, shard: Path) -> Any:
    try:
        if not member.endswith(".json"):
            return content.decode("utf-8-sig")
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{shard}: {member} cannot be read: {error}.") from error
    if not isinstance(fields, dict):
        return fields
    return next((fields[name] for name in LABEL_COLUMNS if name in fields), None)


class ParquetShards(_Shards):
    """An image column, of bytes or Hugging Face's {bytes, path}, and a label column."""

    format = "Parquet"
    _group: tuple[tuple[Path, int], Any] | None = None

    def _samples(self, shard: Path) -> Iterator[_Sample]:
        arrow = import_extra("pyarrow", "parquet")
        try:
            with import_extra("pyarrow.parquet", "parquet").ParquetFile(shard) as file:
                image, label = _parquet_columns(file.schema_arrow, shard)
                names = _class_label_names(file.schema_arrow, label)
                image_type = file.schema_arrow.field(image).type
                has_paths = (
                    arrow.types.is_struct(image_type) and image_type.get_field_index("path") >= 0
                )
                rows = itertools.count()
                for group in range(file.num_row_groups):
                    columns = [label, f"{image}.path"] if has_paths else [label]
                    table = file.read_row_group(group, columns, use_threads=False)
                    for position, values in enumerate(table.to_pylist()):
                        name = f"{shard.name}/{next(rows)}"
                        name = (values.get(image) or {}).get("path") or name
                        value = values[label]
                        if names and isinstance(value, int):
                            value = names[value] if 0 <= value < len(names) else None
                        yield str(name), value, (group, position)
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"{shard} is truncated or not Parquet: {error}") from error

    def encoded(self, index: int) -> bytes:
        shard, group, position = self._locate(index)
        if self._group is None or self._group[0] != (shard, group):
            arrow = import_extra("pyarrow", "parquet")
            try:
                parquet = import_extra("pyarrow.parquet", "parquet")
                # Arrow's thread pools do not survive a fork.
                with parquet.ParquetFile(shard, pre_buffer=False) as file:
                    image, _ = _parquet_columns(file.schema_arrow, shard)
                    table = file.read_row_group(group, [image], use_threads=False)
            except (arrow.ArrowException, OSError) as error:
                raise InputError(f"{self.describe(index)} cannot be read: {error}") from error
            self._group = (shard, group), table.column(0)
        value = self._group[1][position].as_py()
        if isinstance(value, dict):
            if value["bytes"] is None and value.get("path"):
                return read_image_file(shard.parent / value["path"])
            value = value["bytes"]
        check_image_bytes(len(value or b""), self.describe(index))
        return value or b""


def _parquet_columns(schema: Any, shard: Path) -> tuple[str, str]:
    types = import_extra("pyarrow", "parquet").types

    def holds_bytes(kind: Any) -> bool:
        if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
            return types.is_null(kind) or holds_bytes(kind)
        return types.is_binary(kind) or types.is_large_binary(kind)

    images = [field.name for field in schema if holds_bytes(field.type)]
    images = ["image"] if "image" in images else images
    by_lower_case = {name.lower(): name for name in schema.names}
    label = next((by_lower_case[name] for name in LABEL_COLUMNS if name in by_lower_case), None)
    if len(images) != 1 or label is None:
        raise InputError(
            f"{shard} has the columns {', '.join(schema.names)}. It needs one with images, and "
            "one named 'label' or 'identity'."
        )
    return images[0], label


def _class_label_names(schema: Any, column: str) -> list[str]:
    """The names that Hugging Face gives to the numbers in a column, if they are distinct."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return list(names) if len(set(names)) == len(names) else []
    except (TypeError, LookupError, ValueError):
        return []
