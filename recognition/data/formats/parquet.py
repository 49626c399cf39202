"""Hugging Face Parquet files."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recognition.data.formats.shards import Sample, Shards
from recognition.data.images import check_image_bytes, read_image_file
from recognition.data.text.image_lists import LABEL_COLUMNS
from recognition.errors import InputError, import_extra


class ParquetShards(Shards):
    """An image column, of bytes or Hugging Face's {bytes, path}, and a label column."""

    format = "Parquet"
    _group: tuple[tuple[Path, int], Any] | None = None

    def _samples(self, shard: Path) -> Iterator[Sample]:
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
