"""Progress on standard error: a bar on a terminal, a line now and then in a job's log."""

import io
import sys
from typing import Any

from tqdm import tqdm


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
