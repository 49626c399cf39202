"""What a spreadsheet makes of a name that is like a number or a date, or has rare letters."""

import math
import re
from contextlib import suppress

from recognition.data.text.tables import is_number

_MONTH = r"(?:jan|feb|mar|mär|apr|may|mai|jun|jul|aug|sep|oct|okt|nov|dec|dez)[a-z]*"
_DATE = re.compile(rf"(?=.*[0-9])(?:[0-9]{{1,4}}|{_MONTH}|[ap]m|[-/.: ]){{2,12}}", re.IGNORECASE)
_ROUNDED = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]+")
_LOST_LETTERS = re.compile("\\?\\?|\ufffd")


def is_same_number(name: str, cell: str) -> bool:
    """As 0001 and 1 are."""
    if not (is_number(name) and is_number(cell)) or _ROUNDED.fullmatch(cell):
        return False
    return float(name.replace(",", ".")) == float(cell.replace(",", "."))


def could_become(name: str, cell: str) -> bool:
    """Whether a spreadsheet that was given `name` may have saved it as this other text."""
    if name == cell:
        return False
    if is_number(name) and is_number(cell):
        first, second = (float(text.replace(",", ".")) for text in (name, cell))
        return math.isclose(first, second, rel_tol=0.05 if _ROUNDED.fullmatch(cell) else 0)
    if not name.isascii():
        with suppress(UnicodeError):
            if cell.encode("cp1252").decode("utf-8") == name:
                return True
        return has_lost_letters(name, cell)
    if name.lower() in ("true", "false"):
        return cell.lower() == name.lower()
    return bool(_DATE.fullmatch(name) and _DATE.fullmatch(cell)) and not name.isdecimal()


def has_lost_letters(name: str, cell: str) -> bool:
    """In an encoding that lacks them, they become question marks."""
    same_length = len(name) == len(cell) and name != cell
    return same_length and all(
        new in (old, "?", "\ufffd") for old, new in zip(name, cell, strict=True)
    )


def is_spoilt(cell: str) -> bool:
    """Whether it cannot be a name as anybody typed it."""
    return bool(_ROUNDED.fullmatch(cell) or _LOST_LETTERS.search(cell))


def may_be_altered(cell: str) -> bool:
    """A quick test before `could_become`."""
    is_plain = cell.isascii() and "?" not in cell and cell.lower() not in ("true", "false")
    return not is_plain or is_number(cell) or bool(_DATE.fullmatch(cell))
