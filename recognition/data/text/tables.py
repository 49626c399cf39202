"""One reader for every text table, as editors and spreadsheets really save them.

It takes UTF-8, UTF-16 and Windows-1252, any line ends, tabs, semicolons, commas, bars or spaces
between columns, quotes, blank rows, `#` comments, and title and header rows above the data.
"""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from recognition.data.images import is_image_name
from recognition.errors import InputError

MAX_LINE_CHARACTERS = 65_536
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 8
_SEPARATORS = ("\t", ";", ",", "|", " ")
_NUMBER = re.compile(r"[+-]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")
_WHOLE_NUMBER = re.compile(r"([+-]?[0-9]{1,30})(?:[.,]0*)?")
_SCIENTIFIC = re.compile(r"[+-]?[0-9](?:\.[0-9]{1,20})?[eE][+-]?[0-9]{1,2}")
_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|[A-Z/0]{3,6}[!?])")
_BLANK = ' \t,;|"\xa0\x1a\ufeff'


class Row(NamedTuple):
    line: int  # counted from 1
    fields: list[str]  # without outer spaces, and without empty fields at the end


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def whole_number(text: str) -> int | None:
    """The value of "3", "3.000000", "3,0" or "3.0e+00"; None for anything else.

    "1.2E+07" is refused too: that is how a spreadsheet writes a number whose digits it dropped.
    """
    text = text.replace("−", "-")
    if match := _WHOLE_NUMBER.fullmatch(text):
        return int(match[1])
    if _SCIENTIFIC.fullmatch(text):
        value = Decimal(text)
        if int(value.as_tuple().exponent) <= 0 and value == int(value):
            return int(value)
    return None


def has_number_or_image(fields: Sequence[str]) -> bool:
    return any(is_image_name(field) or is_number(field) for field in fields)


def portable_path(text: str) -> str:
    """A path from a list, with forward slashes and no leading "./"."""
    return text.replace("\\", "/").removeprefix("./")


def listed_path(path: str) -> str:
    """A spreadsheet would take "=..." for a formula, and our reader "#..." for a comment."""
    return path if path[0].isalnum() or path.startswith(("../", "/")) else f"./{path}"


def spreadsheet_text(text: str) -> str:
    """For a cell that only people read. A spreadsheet would run some text as a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text


class Table:
    """Iterating gives the data rows, streamed from the file.

    `is_data` tells a data row from the titles and the header above the first one. `header` holds
    the last such row in lower case, and `sample` the first data rows.
    """

    def __init__(
        self, path: Path | str, is_data: Callable[[Sequence[str]], bool] = has_number_or_image
    ) -> None:
        self.path = Path(path)
        try:
            self.encoding = _detect_encoding(self.path)
        except OSError as error:
            raise InputError(f"{self.path} cannot be read: {error.strerror}.") from error
        lines = list(itertools.islice(self._lines(), _SAMPLE_ROWS))
        self.separator = _detect_separator([text for _, text in lines], is_data)
        rows = [Row(line, _split(text, self.separator)) for line, text in lines]
        first = next((i for i, row in enumerate(rows) if is_data(row.fields)), len(rows))
        if first > _MAX_TITLE_ROWS:
            first = 0  # Not titles: let the caller say what is wrong with them.
        # A row as wide as the data, with a number in it, is a faulty entry and must not vanish.
        while 0 < first < len(rows) and len(rows[first - 1].fields) == len(rows[first].fields):
            if not has_number_or_image(rows[first - 1].fields):
                break
            first -= 1
        self._title_rows = first
        self.titles = rows[:first]
        self.header = [field.lower() for field in rows[first - 1].fields] if first else []
        self.sample = list(itertools.islice(self, _SAMPLE_ROWS))

    def __iter__(self) -> Iterator[Row]:
        for line, text in itertools.islice(self._lines(), self._title_rows, None):
            fields = _split(text, self.separator)
            if len(fields) == 1 and self.separator == "\t" and not is_image_name(fields[0]):
                fields = _split(text, " ")  # a line added by hand
            # Files that were joined repeat their header.
            if fields and not (self.titles and fields == self.titles[-1].fields):
                yield Row(line, fields)

    def column(self, *names: str) -> int | None:
        """The column whose header is the earliest of `names` that is there; " " and "-" are "_"."""
        header = [re.sub(r"[ -]+", "_", name) for name in self.header]
        return next((header.index(name) for name in names if name in header), None)

    def error(self, row: Row, problem: str) -> InputError:
        found = " | ".join(row.fields)
        found = found if len(found) <= 120 else found[:120] + "…"
        return InputError(f"{self.path}, line {row.line}: {problem} The line reads {found!r}.")

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self.path.open(encoding=self.encoding, errors="replace") as file:
            for line in itertools.count(1):
                text = file.readline(MAX_LINE_CHARACTERS + 1)
                if not text:
                    return
                if "\0" in text:
                    raise InputError(
                        f"{self.path}, line {line}: this is binary data, not a text list. "
                        "Save a spreadsheet as CSV."
                    )
                if len(text) > MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{self.path}, line {line}: a line may have at most "
                        f"{MAX_LINE_CHARACTERS:,} characters. Put each entry on its own line."
                    )
                text = text.rstrip("\n\x1a").lstrip("\ufeff")
                if text.strip(_BLANK) and not _is_comment(text):
                    yield line, text


def _is_comment(text: str) -> bool:
    """Excel's "sep=;" line and a Markdown fence count as comments; a failed formula does not."""
    text = text.lstrip()
    if text.startswith(("#", "```")):
        return not _SPREADSHEET_ERROR.match(text)
    return len(text) <= 5 and text.lower().startswith("sep=")


def _detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        for encoding, high, low in (("utf-16-le", 1, 0), ("utf-16-be", 0, 1)):
            if len(start) > 3 and not any(start[high::2]) and all(start[low::2]):
                return encoding
        file.seek(0)
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while (block := file.read(io.DEFAULT_BUFFER_SIZE << 7)) and b"\0" not in block:
                decoder.decode(block)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8-sig"


def _detect_separator(lines: list[str], is_data: Callable[[Sequence[str]], bool]) -> str:
    def score(separator: str) -> int:
        rows = (_split(text, separator) for text in lines)
        return sum(len(fields) > 1 and is_data(fields) for fields in rows)

    scores = [score(separator) for separator in _SEPARATORS]
    # Spaces come last, since they also stand inside the fields of the other kinds.
    return next(s for s, n in zip(_SEPARATORS, scores, strict=True) if 2 * n >= max(scores))


def _split(text: str, separator: str) -> list[str]:
    if '"' in text:
        text = text.replace("\t", " ").strip() if separator == " " else text
        fields = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    else:
        fields = text.split(None if separator == " " else separator)
    fields = [field.strip() for field in fields]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def format_rows(rows: Iterable[Sequence[str]], separator: str = "\t") -> str:
    """Text that `Table` reads back."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator="\n")
    for fields in rows:
        for field in fields:
            if re.search("[\r\n\0\ud800-\udfff]", field):
                raise InputError(
                    f"{field!r} cannot be written to a list, as it holds a line break or is not "
                    "Unicode. Rename it."
                )
        writer.writerow(fields)
    return buffer.getvalue()
