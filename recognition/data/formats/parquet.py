"""Hugging Face Parquet files."""

import bisect
import itertools
import json
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recognition.data.dataset import FaceDataset
from recognition.data.images import check_image_bytes, read_image_file
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import LabelCollector, NamePacker, PackedNames, label_doubt
from recognition.data.text.columns import (
    COMPARED_ROWS,
    NAME_THE_LABEL,
    ListOptions,
    chosen_column,
    identity_column,
)
from recognition.data.text.image_lists import label_of
from recognition.data.text.matching import name_keys
from recognition.data.trees.paths import splits_of
from recognition.errors import InputError, import_extra
from recognition.terminal import progress


class _Sample(NamedTuple):
    row: str  # its shard's name and its number there
    path: str | None
    label: Any
    group: int
    position: int  # in the row group


def find_parquet(path: Path) -> list[Path]:
    """The shard that `path` is, or those in it or in its `data` folder."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".parquet" and path.is_file() else []
    pattern = "[!.]*.[pP][aA][rR][qQ][uU][eE][tT]"
    shards = sorted(file for glob in (pattern, f"data/{pattern}") for file in path.glob(glob))
    # A table often lies beside the folders of identities that came out of it.
    folders = (entry for entry in path.glob("[!.]*") if entry.is_dir() and entry.name != "data")
    return shards if shards and len(list(itertools.islice(folders, 2))) < 2 else []


class ParquetShards(FaceDataset):
    """An image column, of bytes or Hugging Face's {bytes, path}, and a label column.

    They are quick only if they are read in order.
    """

    format = "Parquet"
    applies_exif = True  # They hold the original files.
    _group: tuple[tuple[Path, int], Any] | None = None
    _label: str | None = None

    def __init__(self, source: Path, shards: list[Path], options: ListOptions) -> None:
        if len(splits := splits_of(shard.name for shard in shards)) > 1:
            raise InputError(
                f"{source} holds the splits {' and '.join(splits)}, which should not be mixed. "
                "Put the shards of one split in a folder of their own."
            )
        self.source = str(source)
        self._shards, self._options = shards, options

        def build(watch: Watch) -> Index:
            for path in {source, *(shard.parent for shard in shards if shard != source), *shards}:
                watch.add(path)
            return self._build_index()

        self._index = cached_index("parquet", source, build, f"reader 1, {options}")
        self.labels, self.label_origin = self._index.arrays["labels"], self._index.facts["origin"]
        self.class_names = PackedNames(self._index.arrays, "classes")
        self._names = PackedNames(self._index.arrays, "images")
        self._ends = self._index.arrays["shard_ends"].tolist()

    def _build_index(self) -> Index:
        paths, with_labels, with_rows = NamePacker(), NamePacker(), NamePacker()
        labels, places, ends = LabelCollector(), array("q"), []
        with progress("Indexing shards", len(self._shards), " shards") as bar:
            for shard in self._shards:
                for sample in self._samples(shard):
                    path = str(sample.path or sample.row)
                    label = label_of(sample.label, f"{shard}, image {path}")
                    paths.append(path)
                    with_labels.append(f"{label}/{path}")
                    with_rows.append(f"{sample.row}/{path}")
                    labels.append(label)
                    places.extend((sample.group, sample.position))
                ends.append(len(paths))
                bar.update()
        if not paths:
            raise InputError(f"{self.source} holds no images. Check the path.")
        # The Hub keeps only a file's base name, and everybody may have a 5.jpg.
        names = next(filter(_are_distinct, (paths, with_labels)), with_rows)
        arrays = {"places": np.array(places).reshape(-1, 2), "shard_ends": np.array(ends)}
        arrays |= names.arrays("images") | labels.arrays()
        facts = {"origin": f"the column {self._label!r}"}
        return Index(arrays, label_doubt(arrays, self.source), facts=facts)

    def _locate(self, index: int) -> tuple[Path, int, int]:
        group, position = self._index.arrays["places"][index].tolist()
        return self._shards[bisect.bisect_right(self._ends, index)], group, position

    def image_name(self, index: int) -> str:
        return self._names[index]

    def describe(self, index: int) -> str:
        return f"{self._locate(index)[0]}, image {self._names[index]}"

    def _layout_digest(self) -> str:
        return self._index.digest

    def _samples(self, shard: Path) -> Iterator[_Sample]:
        with self._opened(shard, f"{shard} is truncated or not Parquet") as (file, image):
            # The first shard decides for all.
            self._label = label = self._label_column(file, image, shard)
            names = _class_label_names(file.schema_arrow, label)
            parts = {part.name for part in file.schema_arrow.field(image).flatten()}
            columns = [label, *parts & {f"{image}.path"}]
            rows = itertools.count()
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, columns, use_threads=False)
                for position, values in enumerate(table.to_pylist()):
                    row = f"{shard.name}/{next(rows)}"
                    path = (values.get(image) or {}).get("path")
                    value = values[label]
                    if names and isinstance(value, int):
                        value = names[value] if 0 <= value < len(names) else None
                    yield _Sample(row, path, value, group, position)

    @contextmanager
    def _opened(self, shard: Path, failure: str) -> Iterator[tuple[Any, str]]:
        """The file, and the name of its column of images."""
        arrow, parquet = (import_extra(name, "parquet") for name in ("pyarrow", "pyarrow.parquet"))
        try:
            # Arrow's thread pools do not survive a fork.
            with parquet.ParquetFile(shard, pre_buffer=False) as file:
                yield file, _image_column(file.schema_arrow, shard, self._options.path_column)
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"{failure}: {error}") from error

    def _label_column(self, file: Any, image: str, shard: Path) -> str:
        header = file.schema_arrow.names

        def values(column: int) -> list[object]:
            batches = file.iter_batches(COMPARED_ROWS, columns=[header[column]], use_threads=False)
            return next((batch.column(0).to_pylist() for batch in batches), [])

        if choice := self._label or self._options.label_column:
            return header[chosen_column(header, len(header), choice, shard)]
        column = identity_column(header, header.index(image), values, shard)
        if column is None:
            raise InputError(
                f"{shard} has the columns {', '.join(header)}, and it is unclear which is the "
                f"identity. {NAME_THE_LABEL}"
            )
        return header[column]

    def encoded(self, index: int) -> bytes:
        shard, group, position = self._locate(index)
        if self._group is None or self._group[0] != (shard, group):
            with self._opened(shard, f"{self.describe(index)} cannot be read") as (file, image):
                table = file.read_row_group(group, [image], use_threads=False)
            self._group = (shard, group), table.column(0)
        value = self._group[1][position].as_py()
        if isinstance(value, dict):
            if value["bytes"] is None and value.get("path"):
                return read_image_file(shard.parent / value["path"])
            value = value["bytes"]
        check_image_bytes(len(value or b""), self.describe(index))
        return value or b""


def _are_distinct(names: NamePacker) -> bool:
    return len(np.unique(name_keys(names.names()))) == len(names)


def _image_column(schema: Any, shard: Path, choice: str | None) -> str:
    types = import_extra("pyarrow", "parquet").types

    def holds_bytes(kind: Any) -> bool:
        if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
            return types.is_null(kind) or holds_bytes(kind)
        return types.is_binary(kind) or types.is_large_binary(kind)

    images = [field.name for field in schema if holds_bytes(field.type)]
    wanted = "image"
    if choice is not None:
        wanted = schema.names[chosen_column(schema.names, len(schema.names), choice, shard)]
    if wanted in images:
        return wanted
    if len(images) != 1 or choice is not None:
        raise InputError(
            f"{shard} has the columns {', '.join(schema.names)}. It needs one that holds images; "
            "of several, name one with --path-column."
        )
    return images[0]


def _class_label_names(schema: Any, column: str) -> list[str]:
    """The names that Hugging Face gives to the numbers in a column, if they are distinct."""
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
        return list(names) if len(set(names)) == len(names) else []
    except (TypeError, LookupError, ValueError):
        return []
