"""What a reader decided about a text file, for `data check` and for warnings."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)
_SEPARATOR_NAMES = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar", " ": "spaces"}


@dataclass
class Reading:
    encoding: str = ""
    separator: str = "\t"
    columns: dict[str, str] = field(default_factory=dict)  # what was read, and from where
    skipped: Counter[str] = field(default_factory=Counter)  # rows, by what they were taken for
    _doubts: int = 0
    _first_doubt: str = ""

    def start(self) -> None:
        self.skipped.clear()
        self._doubts, self._first_doubt = 0, ""

    def skip(self, kind: str, line: int, is_doubtful: bool = False) -> None:
        """A doubtful row may have been meant as an entry."""
        self.skipped[kind] += 1
        if is_doubtful:
            self._doubts += 1
            self._first_doubt = self._first_doubt or f"line {line}, was taken for a {kind}"

    def warnings(self, path: Path) -> list[str]:
        lost = f"{self._doubts:,} row(s) of {path} are left out. The first, {self._first_doubt}."
        return [lost] * bool(self._doubts)

    def warn(self, path: Path) -> None:
        for warning in self.warnings(path):
            logger.warning(warning)

    def report(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            "encoding": self.encoding.upper().replace("_", "-").replace("CP", "Windows-"),
            "separator": _SEPARATOR_NAMES[self.separator],
            "columns": self.columns,
            "skipped_rows": dict(self.skipped),
        }
