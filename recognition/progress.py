"""Progress on standard error: a bar on a terminal, a line now and then in a log."""

import sys

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


def progress_bar(title: str, total: int, enabled: bool, unit: str = "image") -> tqdm:
    if sys.stderr.isatty():
        return tqdm(desc=title, total=total, unit=unit, disable=not enabled, leave=False)
    return tqdm(
        desc=title,
        total=total,
        unit=unit,
        disable=not enabled,
        file=_Lines(),
        mininterval=_SECONDS_BETWEEN_LINES,
        maxinterval=float("inf"),
        bar_format="{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]",
    )


class _Lines:
    """Turns each redrawing of a bar into a line."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass
