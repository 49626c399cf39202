"""Tables for a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """A name from a user's files, with no control character that a terminal would obey."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print(f"\n{printable(title)}")
    for row in cells:
        print(("  " + "   ".join(map(str.ljust, row, widths))).rstrip())
