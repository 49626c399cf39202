"""Lines, tables and progress for a terminal. Names from users' files stay text in them."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from recognition.aliases import as_named


class ResultTable(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def printable(text: str) -> str:
    """Spell out control characters, which a terminal would obey, and what it cannot encode."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in as_named(text))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def amount(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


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


def progress(
    title: str, total: int | None = None, unit: str = " images", shown: bool = True
) -> tqdm:
    """It appears only for work that takes a while."""
    style: dict[str, Any] = {"delay": 1, "leave": False, "dynamic_ncols": True}
    if not sys.stderr.isatty():
        style = {"delay": 10, "mininterval": 30, "maxinterval": 60, "ncols": 0, "file": _Lines()}
    return tqdm(desc=title, total=total, unit=unit, unit_scale=True, disable=not shown, **style)


class _Lines(io.StringIO):
    """Turns each redrawing of a bar into a line."""

    def write(self, text: str) -> int:
        return sys.stderr.write(f"{text.strip()}\n") if text.strip() else 0
