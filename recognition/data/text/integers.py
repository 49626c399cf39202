"""The fast way through a table of whole numbers that a program wrote."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np


def read_plain_integers(path: Path, dtype: type, **layout: Any) -> np.ndarray | None:
    """numpy's parser, which is twenty times as fast as `Table`. None leaves the file to that."""
    with path.open("rb") as file:
        # numpy would hold a line of any length, six times over.
        if any(
            len(own) == 2**16 and b"\n" not in own for own in iter(lambda: file.read(2**16), b"")
        ):
            return None
    try:
        # numpy 1 cuts 0.7 to 0 and wraps what is too large, with only a warning.
        with warnings.catch_warnings(action="error"):
            # With comments, it would drop a row that starts with a spreadsheet's #N/A.
            return np.loadtxt(path, dtype, comments=None, ndmin=2, **layout)
    except (ValueError, OverflowError, Warning):
        return None
