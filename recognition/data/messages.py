"""Warnings and progress, both on standard error."""

import logging
import sys

from tqdm import tqdm

logger = logging.getLogger("recognition.data")


def progress(description: str, total: int | None = None, unit: str = " images") -> tqdm:
    """A bar that appears only for slow work, and that redraws seldom in a job log."""
    on_terminal = sys.stderr.isatty()
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=1 if on_terminal else 10,
        mininterval=0.2 if on_terminal else 30,
        maxinterval=60,
    )
