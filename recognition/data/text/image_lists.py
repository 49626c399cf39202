"""List files that name an image, and its identity, on each line."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from recognition.data.images import has_image_suffix
from recognition.data.index.names import composed
from recognition.data.text.columns import (
    COMPARED_ROWS,
    NAME_THE_LABEL,
    ListOptions,
    check_identity,
    chosen_column,
    column_name,
    find_column,
    identity_column,
)
from recognition.data.text.landmarks import has_label_before_points
from recognition.data.text.paths import (
    Places,
    leading_path,
    portable_path,
    unescaped,
    with_whole_path,
)
from recognition.data.text.tables import Row, Table, is_number, whole_number
from recognition.errors import InputError

_PATH_COLUMNS = ("path", "image_path", "file_path", "filepath", "file_name", "filename", "file")
_NAME_THE_PATH = (
    "Keep one column of images. Or name it with --path-column (in training, data.path_column)."
)
# What pandas, R and spreadsheets write for no value. "Nan" and "Na" are people's names.
_MISSING_LABEL = re.compile(r"|nan|NaN|-?inf|NA|n/a|N/A|<NA>|None|null|NULL|#N/A|#[A-Z/0]+[!?]")
_FULL_WIDTH = {ord(digit) + 0xFEE0: digit for digit in "0123456789."}  # from CJK keyboards
_TWO_CELLS = re.compile(r"[,;]\S")


class ImageList:
    """The table's report and warnings are complete once `paths` or `entries` has run to its end."""

    def __init__(
        self, path: Path, options: ListOptions, warns: bool = True, content: bytes | None = None
    ) -> None:
        self._content = content
        self._options, self._path, self.places = options, path, Places(path, options.images)
        self.table = table = Table(path, _is_entry, self._names_image, warns, content)
        if not table.sample:
            raise InputError(f"{path} names no images. Each line should hold a path and a label.")
        typical = (row for row in table.sample if any(map(has_image_suffix, row.fields)))
        self._first = next(typical, table.sample[0])
        self._width = width = len(self._fields(self._first))
        # Spaces also cut a title, or the names in a header, into any number of words.
        fits = len(table.header) == width if table.separator == " " else len(table.header) >= width
        self._header = table.header if fits else []

    def paths(self) -> Iterator[str]:
        """The images, whether or not they have labels."""
        chosen = self._chosen(self._options.path_column)
        for row in self.table:
            fields = self._fields(row)
            names = fields[chosen : chosen + 1] if chosen is not None else self._images(fields)
            if len(names) != 1 or not names[0]:
                raise self.table.error(row, f"expected the path of one image. {_NAME_THE_PATH}")
            yield portable_path(names[0])

    def entries(self) -> Iterator[tuple[str, str]]:
        """The path and the label on each line."""
        table, path = self.table, self._path_column()
        label = self._label_column(path)
        table.columns = {
            "path": column_name(self._header, path),
            "label": "the path's folder" if label is None else column_name(self._header, label),
        }
        first = self._fields(self._first)[path]
        by_suffix, above = has_image_suffix(first), portable_path(first).split("/")[:-2]
        is_padded = bool(self._header) and table.separator != " " and label is not None
        width = len(self._header) if is_padded else self._width
        for row in table:
            fields = self._fields(row)
            if is_padded:
                fields = fields + [""] * (width - len(fields))
            if len(fields) != width:
                raise table.error(row, f"expected {width} columns like the other lines.")
            name = fields[path]
            if not name or (by_suffix and not (has_image_suffix(name) or self.places.holds(name))):
                raise table.error(row, f"expected the path of an image in column {path + 1}.")
            name = portable_path(name)
            try:
                identity = _folder(name, above) if label is None else label_text(fields[label])
            except ValueError as error:
                raise table.error(row, f"{error}.") from None
            if label is not None and table.separator == " " and _TWO_CELLS.search(identity):
                raise table.error(row, "use one separator, and not both spaces and , or ;.")
            yield name, identity if label is None else unescaped(identity)

    def _names_image(self, fields: Sequence[str]) -> bool:
        if self.places.holds(leading_path(fields)):
            return True
        # "# ..." is a remark, and "#7" among numbered rows is one of them, struck out.
        mark, rest = fields[0][:1], fields[0].lstrip("#")
        if mark == "#" and (not rest[:1].strip() or (is_number(rest) and self._is_numbered)):
            return False
        return not has_image_suffix(fields[0]) and any(map(self.places.holds, fields[1:4]))

    @cached_property
    def _is_numbered(self) -> bool:
        rows = Table(self._path, _is_entry, content=self._content).sample
        return any(is_number(row.fields[0]) for row in rows)

    def _images(self, fields: Sequence[str]) -> list[str]:
        return list(filter(has_image_suffix, fields)) or list(filter(self.places.holds, fields))

    def _fields(self, row: Row) -> list[str]:
        """The row's fields, where a path with spaces in a space-separated list is joined again."""
        fields = row.fields
        if self.table.separator != " " or len(fields) in (1, 2, len(self.table.header)):
            return fields
        start = next((i for i, field in enumerate(fields) if not is_number(field)), 0)
        joined = with_whole_path(fields, start)
        return joined if len(joined) > 1 else fields

    def _chosen(self, choice: str | None) -> int | None:
        width = max(self._width, len(self._header))
        return None if choice is None else chosen_column(self._header, width, choice, self._path)

    def _path_column(self) -> int:
        fields = self._fields(self._first)
        images = self._images(fields)
        column = self._chosen(self._options.path_column)
        if column is None:
            named = find_column(self.table.header, *_PATH_COLUMNS, "image")
            column = fields.index(images[0]) if len(images) == 1 else named
        if column is None or column >= len(fields):
            problem = "expected the path of an image and a label."
            if len(images) > 1:
                problem = "two images on a line make a pair list, unless one is the image to use."
            raise self.table.error(self._first, f"{problem} {_NAME_THE_PATH}")
        return column

    def _label_column(self, path: int) -> int | None:
        """None where the list has only paths."""
        label = self._chosen(self._options.label_column)
        if label == path:
            raise InputError(f"Column {path + 1} of {self._path} holds paths. Name the labels'.")
        if label is None:
            label = identity_column(self._header, path, self._values, self._path)
            label = self._label_by_layout(path) if label is None else label
            if label is not None:
                folders = [portable_path(name).rpartition("/")[0] for name in self._values(path)]
                columns = [column for column in range(self._width) if column != path]
                check_identity(label, columns, self._header, self._values, folders, self._path)
        return label

    @cached_property
    def _compared_rows(self) -> list[list[str]]:
        return list(map(self._fields, islice(self.table, COMPARED_ROWS)))

    def _values(self, column: int) -> list[str]:
        return ["".join(fields[column : column + 1]) for fields in self._compared_rows]

    def _label_by_layout(self, path: int) -> int | None:
        table, width = self.table, self._width
        if width <= 2:
            return None if width == 1 else 1 - path
        if len(table.header) != width and is_number(self._first.fields[0]):
            if path == width - 1:  # im2rec: index, label, more labels, path
                return 1
            if path == 1:  # InsightFace: aligned, path, label, box and landmarks
                return 2
        if path == 0 and has_label_before_points(list(map(self._fields, table.sample))):  # CASIA
            return 1
        raise table.error(
            self._first, f"it is unclear which column is the identity. {NAME_THE_LABEL}"
        )


def label_of(value: object, where: object) -> str:
    """`label_text` for a value from JSON or Parquet."""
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


def label_text(label: str) -> str:
    """A label as its class is named: "3.000000" is "3", and nothing is ever rounded."""
    if not label.isascii() and is_number(digits := label.translate(_FULL_WIDTH)):
        label = digits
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


def _folder(path: str, above: list[str]) -> str:
    """The identity in a list without labels, whose people's folders all lie in `above`."""
    *folders, _ = path.split("/")
    if not folders or folders[-1] in ("", ".", ".."):
        raise ValueError("expected a label, or a path in a person's folder")
    if folders[:-1] != above:
        raise ValueError("with no label, it is unclear which of the folders is the person; add one")
    return composed(folders[-1])


def _is_entry(fields: Sequence[str]) -> bool:
    if any(map(has_image_suffix, fields)):
        return True
    return any(map(is_number, fields)) and any("/" in field for field in fields[:2])
