"""Hugging Face Parquet files."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recognition.data.formats.shards import Sample, Shards
from recognition.data.images import check_image_bytes, read_image_file
from recognition.data.text.columns import (
    COMPARED_ROWS,
    NAME_THE_LABEL,
    chosen_column,
    identity_column,
)
from recognition.errors import InputError, import_extra


class ParquetShards(Shards):
    """An image column, of bytes or Hugging Face's {bytes, path}, and a label column."""

    format = "Parquet"
    _group: tuple[tuple[Path, int], Any] | None = None
    _label: str | None = None

    def _samples(self, shard: Path) -> Iterator[Sample]:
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
                    name = f"{shard.name}/{next(rows)}"
                    name = (values.get(image) or {}).get("path") or name
                    value = values[label]
                    if names and isinstance(value, int):
                        value = names[value] if 0 <= value < len(names) else None
                    yield str(name), value, (group, position)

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
