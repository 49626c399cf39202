"""One reader for every text table, as editors and spreadsheets really save them."""

import csv
import io
import logging
import math
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeAlias

import numpy as np
from charset_normalizer import from_fp

from recognition.data.images import has_image_suffix
from recognition.errors import InputError

logger = logging.getLogger(__name__)
_SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar", " ": "spaces"}
MAX_LINE_CHARACTERS = 65_536
_SAMPLE_ROWS, _MAX_TITLE_ROWS = 200, 8
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,30})(?:[.,]0*)?")
_SCIENTIFIC = re.compile(r"[+-]?[0-9](?:\.[0-9]{1,20})?[eE][+-]?[0-9]{1,2}")
# Excel's "sep=;" line and a Markdown fence count as comments; a failed formula does not.
_COMMENT = re.compile(r"\s*(?:#(?!N/A|[A-Z/0]{3,6}[!?])|```|(?i:sep=).?$)")
_SAVE = "Save it as text in UTF-8; a spreadsheet, as CSV UTF-8."
_TOO_LONG = f"a line may have at most {MAX_LINE_CHARACTERS:,} characters. Give each entry its own."
RowTest: TypeAlias = Callable[[Sequence[str]], bool]


class Row(NamedTuple):
    line: int  # counted from 1
    fields: list[str]  # without outer spaces, and without empty fields at the end


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def whole_number(text: str) -> int | None:
    """The value of "3", "3,0" or "3.0e+00". None for "1.2E+07", whose digits Excel dropped."""
    text = text.replace("−", "-")
    if match := _WHOLE_NUMBER.fullmatch(text):
        return int(match[1])
    is_exact = _SCIENTIFIC.fullmatch(text) and int(Decimal(text).as_tuple().exponent) <= 0
    return int(Decimal(text)) if is_exact and Decimal(text) == int(Decimal(text)) else None


def has_number_or_image(fields: Sequence[str]) -> bool:
    return any(has_image_suffix(field) or is_number(field) for field in fields)


class Table:
    """Iterating streams the data rows. `sample` holds the first ones.

    `is_data` tells them from the titles above, the last of which is the `header`. A row that
    `names_image` is never a title or a comment. If it `warns`, it does so once, at the last row.
    `content` is that of a file which is not on disk.
    """

    def __init__(
        self,
        path: Path | str,
        is_data: RowTest = has_number_or_image,
        names_image: RowTest = lambda fields: False,
        warns: bool = True,
        content: bytes | None = None,
    ) -> None:
        self.path, self._is_data, self._names_image = Path(path), is_data, names_image
        self._content = content
        with self._open() as file:
            self.encoding = _encoding_of(file, self.path)
        self.separator = self._find_separator()
        self.columns: dict[str, str] = {}  # what the caller has read, and from where
        self.skipped: Counter[str] = Counter()  # rows, by what they were taken for
        self._doubts: list[tuple[int, str]] = []  # those that may have been meant as entries
        self._warns = False
        self.titles: list[Row] = []
        rows = list(islice(self, _SAMPLE_ROWS))
        data = (i for i, (_, fields) in enumerate(rows) if is_data(fields) or names_image(fields))
        first = next(data, len(rows))
        first = first if first <= _MAX_TITLE_ROWS else 0  # The caller says what is wrong with them.
        # A row as wide as the data, with a number in it, is a faulty entry and must not vanish.
        while 0 < first < len(rows) and len(above := rows[first - 1][1]) == len(rows[first][1]):
            if not has_number_or_image(above):
                break
            first -= 1
        self.titles = rows[:first]
        self.header = [field.lower() for field in rows[first - 1].fields] if first else []
        self.sample = list(islice(self, _SAMPLE_ROWS))
        self._warns = warns

    def __iter__(self) -> Iterator[Row]:
        self.skipped, self._doubts = Counter(), []
        titles = [title.fields for title in self.titles]  # Files that were joined repeat them.
        for line, text in self._lines():
            fields = _split(text, self.separator)
            if len(fields) == 1 and self.separator == "\t" and not has_image_suffix(fields[0]):
                fields = _split(text, " ")  # a line added by hand
            if not fields or not text.strip(' \t,;|"\xa0'):
                self._skip("blank", line)
            elif _COMMENT.match(text) and not self._names_image(fields):
                self._skip("comment", line, text[1:2] > " " and self._is_data(fields))
            elif fields in titles:
                is_header = fields == titles[-1] and not re.search(r"[/\\]|\.\w", text)
                self._skip("header" if is_header else "title", line, not is_header)
            else:
                yield Row(line, fields)
        if self._warns:
            self._warns = False
            for warning in self.warnings():
                logger.warning(warning)

    def _skip(self, kind: str, line: int, is_doubtful: bool = False) -> None:
        self.skipped[kind] += 1
        if is_doubtful:
            self._doubts.append((line, kind))

    def warnings(self) -> list[str]:
        return self._about_skipped_rows() + self._about_encoding()

    def _about_encoding(self) -> list[str]:
        """Any older code page can be read as Windows-1252, so only the user can tell."""
        lines = self._lines() if self.encoding == "cp1252" else ()
        return [
            f"{self.path} is not in UTF-8, and is read as Windows-1252. Line {line} then reads "
            f"{text[:120]!r}. If that is garbled: {_SAVE}"
            for line, text in islice((own for own in lines if not own[1].isascii()), 1)
        ]

    def _about_skipped_rows(self) -> list[str]:
        return [
            f"{len(self._doubts):,} row(s) of {self.path} are left out. The first, line {line}, "
            f"was taken for a {kind}."
            for line, kind in self._doubts[:1]
        ]

    def report(self) -> dict[str, Any]:
        """How it was read, ready for JSON."""
        return {
            "encoding": self.encoding.upper().replace("_", "-").replace("CP", "Windows-"),
            "separator": _SEPARATOR_NAMES[self.separator],
            "columns": self.columns,
            "skipped_rows": dict(self.skipped),
        }

    def error(self, row: Row, problem: str) -> InputError:
        found = " | ".join(row.fields)
        found = found if len(found) <= 120 else found[:120] + "…"
        return InputError(f"{self.path}, line {row.line}: {problem} The line reads {found!r}.")

    def _find_separator(self) -> str:
        for comments in (False, True):  # Every entry may start with "#".
            lines = (text for _, text in self._lines() if comments or not _COMMENT.match(text))
            texts = list(islice(filter(str.strip, lines), _SAMPLE_ROWS))
            data = {
                separator: [row for text in texts if self._is_data(row := _split(text, separator))]
                for separator in _SEPARATOR_NAMES
            }
            if any(data.values()):
                break
        cut = {separator: sum(len(row) > 1 for row in rows) for separator, rows in data.items()}
        # Spaces come last, since they also stand inside the fields of the other kinds.
        best = next(separator for separator in cut if 2 * cut[separator] >= max(cut.values()))
        if not cut[best]:  # A single column, whose rows may still end in a separator.
            return max(data, key=lambda separator: len(data[separator]))
        whole = (text for text in map(str.strip, texts) if best in text and has_image_suffix(text))
        return "\t" if any(self._names_image([text]) for text in whole) else best

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb") if self._content is None else io.BytesIO(self._content)
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}.") from error

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with io.TextIOWrapper(self._open(), self.encoding) as file:
                lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
                for line, text in enumerate(lines, 1):
                    if "\0" in text:
                        raise InputError(f"{self.path}, line {line}: this is binary data. {_SAVE}")
                    if len(text) > MAX_LINE_CHARACTERS:
                        raise InputError(f"{self.path}, line {line}: {_TOO_LONG}")
                    yield line, text.rstrip("\n\x1a").lstrip("\ufeff")
        except UnicodeError as error:
            raise InputError(f"{self.path} is not in one encoding throughout. {_SAVE}") from error


def _encoding_of(file: BinaryIO, path: Path) -> str:
    # Lists are not prose: none is too odd to be text, and what can be UTF-8 is.
    found = from_fp(file, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not found:
        raise InputError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. {_SAVE}")
    return min(found, key=lambda match: match.encoding != "utf_8").encoding


def _split(text: str, separator: str) -> list[str]:
    if separator == " ":  # A spreadsheet holds such a row in one cell, and may add empty ones.
        text = text.replace("\t", " ").strip().rstrip(",;")
    if '"' in text:
        fields = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    else:
        fields = text.split(None if separator == " " else separator)
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def read_plain_integers(path: Path, dtype: type, **layout: Any) -> np.ndarray | None:
    """numpy's parser, which is twenty times as fast as `Table`. None leaves the file to that."""
    with path.open("rb") as file:
        # numpy would hold a line of any length, six times over.
        blocks = iter(lambda: file.read(2**16), b"")
        if any(len(block) == 2**16 and b"\n" not in block for block in blocks):
            return None
    try:
        # numpy 1 cuts 0.7 to 0 and wraps what is too large, with only a warning.
        with warnings.catch_warnings(action="error"):
            # With comments, it would drop a row that starts with a spreadsheet's #N/A.
            return np.loadtxt(path, dtype, comments=None, ndmin=2, **layout)
    except (ValueError, OverflowError, Warning):
        return None
