"""Names as the fields of a list: written so that they read back, whatever they hold."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

# What a reader would take for a line end, a folder's slash, padding or an escape, or cannot decode.
_NEVER_PLAIN = r"[\0-\x1f\\\ud800-\udfff\ufeff]"
_UNSAFE = _NEVER_PLAIN + r"|\A\s|\s\Z|%(?=\{)"
_HAS_CODE = re.compile(_NEVER_PLAIN + r"|[\s%;]")
_ESCAPE = re.compile(r"%\{([0-9a-f]{2,4})\}")


def format_rows(rows: Iterable[Sequence[str]], separator: str = "\t") -> str:
    """Text that `Table` reads back. A character that it could not hold is written as %{code}."""
    unsafe = re.compile(_UNSAFE + "|;" * (separator == ","))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(
        [unsafe.sub(lambda found: f"%{{{ord(found[0]):02x}}}", field) for field in fields]
        for fields in rows
    )
    return buffer.getvalue()


def unescaped(field: str) -> str:
    return _ESCAPE.sub(_character_of, field) if "%" in field else field


def _character_of(code: re.Match[str]) -> str:
    """A code that we never write, such as "%{41}", is part of the name."""
    character = chr(int(code[1], 16))
    return character if _HAS_CODE.match(character) else code[0]


def listed_path(path: str) -> str:
    """A spreadsheet would take "=..." for a formula, and a reader "#..." for a comment."""
    return path if path[0].isalnum() or path.startswith(("../", "/")) else f"./{path}"


def portable_path(field: str) -> str:
    """A path from a list, with forward slashes and no leading "./"."""
    return unescaped(field.replace("\\", "/").removeprefix("./"))


def spreadsheet_text(text: str) -> str:
    """For a cell that only people read. A spreadsheet would run some text as a formula."""
    return f"'{text}" if re.match(r"\s*[=+\-@]|[\t\r]", text) else text
