"""Lines and tables for a terminal. Names from users' files stay text in them."""

import logging
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text


class ResultTable(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey, and what it cannot encode."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def say(line: str) -> None:
    print(printable(line), flush=True)


def remark(line: str) -> None:
    """Beside a command's results, and once however many processes torchrun has started."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(line), file=sys.stderr, flush=True)


def print_table(table: ResultTable) -> None:
    grid = Table.grid(padding=(0, 3))
    for row in (table.header, *table.rows):
        grid.add_row(*(Text(printable(cell)) for cell in row))
    # Wider than any row, so that no figure is wrapped or cut.
    console = Console(width=10**6, color_system=None)
    with console.capture() as captured:
        console.print(grid)
    lines = (f"  {line}".rstrip() for line in captured.get().splitlines())
    print(f"\n{printable(table.title)}", *lines, sep="\n", flush=True)
