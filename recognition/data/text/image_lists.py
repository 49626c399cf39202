"""List files that name an image, and its identity, on each line."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from recognition.data.images import find_file, is_image_name
from recognition.data.index.names import (
    NamePacker,
    PackedNames,
    composed,
)
from recognition.data.text.tables import Row, Table, is_number, portable_path, whole_number
from recognition.errors import InputError

PATH_COLUMNS = ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file")
LABEL_COLUMNS = (
    *("identity", "identity_id", "label", "labels", "class", "class_id", "person", "person_id"),
    *("subject", "subject_id", "cls", "name", "id"),
)
# What pandas, R and spreadsheets write for no value. "Nan" and "Na" are people's names.
_MISSING_LABEL = re.compile(r"|nan|NaN|-?inf|NA|n/a|N/A|<NA>|None|null|NULL|#N/A|#[A-Z/0]+[!?]")


def read_path_list(path: Path) -> Sequence[str]:
    """The images that a list names, with or without labels."""
    table = _open_table(path)
    packer = NamePacker()
    # "Jane Doe/1.jpg" is one path, but "Jane 1.jpg" may be a label and a path.
    first = table.sample[0].fields
    whole_lines = (
        table.separator == " "
        and is_image_name(first[-1])
        and any(
            find_file(path.parent / portable_path(" ".join(row.fields))) for row in table.sample
        )
    )
    for row in table:
        fields = [" ".join(row.fields)] if whole_lines else _fields(table, row)
        names = [field for field in fields if is_image_name(field)]
        if len(names) != 1:
            raise table.error(row, "expected the path of one image.")
        packer.append(portable_path(names[0]))
    return PackedNames(packer.arrays("images"), "images")


def read_image_list(path: Path) -> Iterator[tuple[str, str]]:
    """The path and the label on each line."""
    table = _open_table(path)
    path_column, label_column, width = _columns(table)
    has_header = len(table.header) == width and table.separator != " "
    by_suffix = is_image_name(_fields(table, table.sample[0])[path_column])
    for row in table:
        fields = _fields(table, row)
        if has_header:
            fields = fields + [""] * (width - len(fields))
        if len(fields) != width:
            raise table.error(row, f"expected {width} columns like the lines above it.")
        name, label = fields[path_column], fields[label_column]
        if not name or (by_suffix and not is_image_name(name)):
            raise table.error(row, f"expected the path of an image in column {path_column + 1}.")
        try:
            yield portable_path(name), label_text(label)
        except ValueError as error:
            raise table.error(row, f"{error}.") from None


def label_text(label: str) -> str:
    """A label as its class is named: "3.000000" is "3", and nothing is ever rounded."""
    if label.isdigit():
        return label
    if _MISSING_LABEL.fullmatch(label):
        raise ValueError("the label is missing")
    if not is_number(label):
        return composed(label)
    if re.fullmatch(r"[1-9][0-9]{0,2}[.,]000", label):
        raise ValueError(f"the label {label} may mean ones or thousands; write only its digits")
    value = whole_number(label)
    if value is None and label.isalnum():
        return label  # a hash such as 1234e5
    if value is None:
        raise ValueError(f"the label {label} is not a whole number or a name; write it in full")
    return str(value)


def _open_table(path: Path) -> Table:
    table = Table(path, _is_entry)
    if not table.sample:
        raise InputError(f"{path} names no images. Each line should hold a path and a label.")
    return table


def _is_entry(fields: Sequence[str]) -> bool:
    if any(map(is_image_name, fields)):
        return True
    return any(map(is_number, fields)) and any("/" in field for field in fields[:2])


def _fields(table: Table, row: Row) -> list[str]:
    """The row's fields, where a path with spaces in a space-separated list is joined again."""
    fields = row.fields
    if table.separator != " " or len(fields) < 3:
        return fields
    end = next((i + 1 for i, field in enumerate(fields) if is_image_name(field)), 0)
    start = next((i for i, field in enumerate(fields) if not is_number(field)), 0)
    if end - start < 2 or (start == 0 and end == len(fields)):
        return fields
    if len(table.header) == len(fields):
        return fields
    return [*fields[:start], " ".join(fields[start:end]), *fields[end:]]


def _columns(table: Table) -> tuple[int, int, int]:
    """The path's column, the label's column, and the number of columns."""
    row = table.sample[0]
    fields = _fields(table, row)
    width = len(fields)
    images = [i for i, field in enumerate(fields) if is_image_name(field)]
    named_path = table.column(*PATH_COLUMNS, "image")
    if len(images) > 1 and named_path is None:
        raise table.error(row, "two images on a line make a pair list, not a training list.")
    path = images[0] if len(images) == 1 else named_path
    if path is None or path >= width or width < 2:
        raise table.error(row, "expected the path of an image and a label.")
    if len(table.header) >= width and (table.separator != " " or len(table.header) == width):
        named = (table.column(name) for name in LABEL_COLUMNS)
        label = next((column for column in named if column not in (None, path)), None)
        if label is not None:
            return path, label, len(table.header)
    if width == 2:
        return path, 1 - path, width
    if len(table.header) != width and is_number(fields[0]):
        if path == width - 1:  # im2rec: index, label, more labels, path
            return path, 1, width
        if path == 1:  # InsightFace: aligned, path, label, box and landmarks
            return path, 2, width
    raise table.error(
        row, "it is unclear which column is the identity. Add a header that names it 'label'."
    )
