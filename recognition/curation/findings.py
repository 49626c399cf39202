"""An audit's ranked lists, as CSV files, an exclusion list and a page."""

import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recognition.curation.review import MOST_ENTRIES, Entry, Section, Shown, Ticks, review_page
from recognition.data import FaceDataset, write_exclusions
from recognition.data.text.exclusions import EXCLUSIONS_TITLE, exclusion_lines
from recognition.data.text.paths import spreadsheet_text
from recognition.outputs import replacing_folder

EXCLUSIONS_FILE, REVIEW_FILE = "exclusions.txt", "review.html"


@dataclass(frozen=True)
class Row:
    cells: Sequence[str | int | float]  # The first names an image or an identity.
    pictures: list[Shown]


class Finding:
    """The excluded entries and then the others, each by falling score, up to `top` rows."""

    def __init__(
        self,
        name: str,
        *,
        heading: str,
        header: Sequence[str],
        scores: np.ndarray,
        is_excluded: np.ndarray,
        top: int,
        row_of: Callable[[int], Row],
    ) -> None:
        self.name, self.header = name, header
        known = np.flatnonzero(np.isfinite(scores) | is_excluded)
        self.excluded = int(is_excluded.sum())
        ranked = known[np.lexsort((-scores[known], ~is_excluded[known]))]
        self.rows: list[list[str]] = []
        self.files: list[str] = []  # for images: what they were before they were packed
        entries = []
        for number, row in enumerate(map(row_of, ranked[: max(top, self.excluded)].tolist())):
            cells = [f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in row.cells]
            self.rows.append(cells)
            if header[0] == "image":
                self.files.append(row.pictures[0].images.origin(row.pictures[0].indices[0]))
            if number < MOST_ENTRIES:
                title = f"{self.subject(number)}: {header[-1]} {cells[-1]}"
                line = self.lines(number, number + 1)
                entries.append(Entry(title, row.pictures, line, number < self.excluded))
        explanation = f"The first {len(entries):,} rows of {name}.csv, the likeliest first."
        if self.excluded > len(entries):
            explanation += f" The next {self.excluded - len(entries):,} are on the list too."
        self.section = Section(heading, explanation, entries)

    def subject(self, number: int) -> str:
        return self.files[number] if self.files else self.rows[number][0]

    def lines(self, start: int, stop: int) -> str:
        """Those rows, as lines of an exclusion list."""
        return exclusion_lines(self.header[0], [row[0] for row in self.rows[start:stop]])


def write_findings(folder: Path, findings: list[Finding], dataset: FaceDataset) -> None:
    """Make a new folder with a CSV file for each list, the exclusion list and the page."""
    with replacing_folder(folder, "audit") as made:
        for finding in findings:
            rows = [[*finding.header, "excluded"]]
            if finding.header[0] == "image":
                rows[0].append("file")
            for number, row in enumerate(finding.rows):
                is_excluded = "yes" if number < finding.excluded else "no"
                rows.append([*row, is_excluded, *finding.files[number : number + 1]])
            # Excel reads UTF-8 only after a byte order mark.
            path = made / f"{finding.name}.csv"
            with path.open(
                "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
            ) as file:
                csv.writer(file).writerows(map(spreadsheet_text, row) for row in rows)
        images, *identities = (
            [row[0] for row in found.rows[: found.excluded]] for found in findings
        )
        distinct = dict.fromkeys(name for names in identities for name in names)
        write_exclusions(made / EXCLUSIONS_FILE, images, distinct)
        unshown = "".join(finding.lines(MOST_ENTRIES, finding.excluded) for finding in findings)
        advice = f"Tick what is to be left out. Then train with data.exclude={EXCLUSIONS_FILE}."
        ticks = Ticks(EXCLUSIONS_FILE, EXCLUSIONS_TITLE + unshown, advice)
        sections = [finding.section for finding in findings]
        (made / REVIEW_FILE).write_text(
            review_page(f"Audit of {dataset.source}", sections, ticks), "utf-8"
        )
