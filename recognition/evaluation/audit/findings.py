"""An audit as ranked lists for a person to review, and an exclusion list for training."""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recognition.data import FaceDataset, write_exclusions
from recognition.evaluation.audit.people import People
from recognition.evaluation.audit.scores import Audit
from recognition.files import atomic_path

EXCLUSIONS_FILE = "exclusions.txt"
# A spreadsheet would run such a cell as a formula.
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")

Cell = str | int | float


@dataclass(frozen=True)
class Finding:
    """A ranked list, whose first `excluded` rows are on the exclusion list."""

    name: str
    header: list[str]
    rows: list[list[Cell]]
    excluded: int


def rank_findings(
    audit: Audit, dataset: FaceDataset, test_sets: Mapping[str, People], top: int
) -> list[Finding]:
    """Each list has `top` rows, or more if more are excluded. The first column names the entry."""
    names, sizes = dataset.class_names, np.bincount(dataset.labels)
    suspicion = audit.suspicion
    images, excluded = _ranked(suspicion, audit.margin, top)
    findings = [
        Finding(
            "mislabelled",
            ["image", "identity", "nearest_other", "own_cosine", "other_cosine", "suspicion"],
            [
                [
                    dataset.image_name(i),
                    names[int(dataset.labels[i])],
                    names[int(audit.other.index[i])],
                    *(float(of[i]) for of in (audit.own_cosine, audit.other.cosine, suspicion)),
                ]
                for i in images
            ],
            excluded,
        )
    ]
    identities, excluded = _ranked(audit.duplicate.cosine, audit.same_person, top)
    twins, cosines = audit.duplicate.index.tolist(), audit.duplicate.cosine.tolist()
    rows: list[list[Cell]] = [
        [names[i], int(sizes[i]), names[twins[i]], int(sizes[twins[i]]), cosines[i]]
        for i in identities
    ]
    header = ["identity", "images", "same_as", "its_images", "cosine"]
    findings.append(Finding("duplicates", header, rows, excluded))
    if test_sets:
        findings.append(_shared(audit, dataset, test_sets, top))
    return findings


def _shared(
    audit: Audit, dataset: FaceDataset, test_sets: Mapping[str, People], top: int
) -> Finding:
    cosines = np.concatenate([audit.shared[name].cosine for name in test_sets])
    entries, excluded = _ranked(cosines, audit.same_person, top)
    rows: list[list[Cell]] = []
    for entry in entries:
        number, identity = divmod(entry, dataset.num_classes)
        name = list(test_sets)[number]
        person = test_sets[name].names[int(audit.shared[name].index[identity])]
        rows.append([dataset.class_names[identity], name, person, float(cosines[entry])])
    return Finding("shared", ["identity", "set", "person", "cosine"], rows, excluded)


def _ranked(scores: np.ndarray, limit: float, top: int) -> tuple[list[int], int]:
    """Positions by falling score, and how many of them lie above the limit."""
    known = np.flatnonzero(np.isfinite(scores))
    above = int(np.count_nonzero(scores[known] > limit))
    return known[np.argsort(-scores[known], kind="stable")[: max(top, above)]].tolist(), above


def write_findings(folder: Path, findings: list[Finding]) -> None:
    """Make a new folder with a CSV file for each list, and the exclusion list."""
    with atomic_path(folder) as partial:
        partial.mkdir()
        for finding in findings:
            # Excel reads UTF-8 only after a byte order mark.
            path = partial / f"{finding.name}.csv"
            with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
                csv.writer(file).writerows(_csv_rows(finding))
        images, *identities = (
            [str(row[0]) for row in finding.rows[: finding.excluded]] for finding in findings
        )
        distinct = dict.fromkeys(name for names in identities for name in names)
        write_exclusions(partial / EXCLUSIONS_FILE, images, distinct)


def _csv_rows(finding: Finding) -> Iterator[list[str]]:
    yield [*finding.header, "excluded"]
    for number, row in enumerate(finding.rows):
        cells = [f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else cell_text(c) for c in row]
        yield [*cells, "yes" if number < finding.excluded else "no"]


def cell_text(cell: Cell) -> str:
    return f"{cell:.4f}" if isinstance(cell, float) else str(cell)
