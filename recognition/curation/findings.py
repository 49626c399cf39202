"""An audit as ranked lists and a page for a person to review, and an exclusion list."""

import csv
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recognition.curation.audit import Audit, LabelledImages
from recognition.curation.review import MOST_ENTRIES, Entry, Members, Section, Shown, review_page
from recognition.data import FaceDataset, write_exclusions
from recognition.data.text.exclusions import exclusion_lines
from recognition.data.text.paths import spreadsheet_text
from recognition.files import atomic_path

EXCLUSIONS_FILE, REVIEW_FILE = "exclusions.txt", "review.html"
_PICTURES_OF_A_PERSON = 4
_HEADINGS = {
    "mislabelled": "Images that may be filed under the wrong person",
    "duplicates": "People who may be there under another name too",
    "shared": "People who may be in a test set",
}
Cell = str | int | float


@dataclass(frozen=True)
class Finding:
    """A ranked list, whose first `excluded` rows are on the exclusion list."""

    name: str
    header: list[str]  # The first is the kind of entry: image or identity.
    rows: list[list[Cell]]
    excluded: int
    pictures: list[list[Shown]]  # for the first rows
    files: list[str] | None = None  # for images: what each was before it was packed

    def names(self, rows: slice) -> list[str]:
        return [str(row[0]) for row in self.rows[rows]]


class _Album:
    def __init__(self, people: LabelledImages) -> None:
        self._people, self._members = people, Members(people.labels)

    def of(self, label: int, caption: str = "{}", without: int = -1) -> Shown:
        indices = self._members[label][: _PICTURES_OF_A_PERSON + 1]
        chosen = indices[indices != without][:_PICTURES_OF_A_PERSON].tolist()
        return Shown(caption.format(self._people.names[label]), self._people.images, chosen)


def rank_findings(
    audit: Audit, dataset: FaceDataset, test_sets: Mapping[str, LabelledImages], top: int
) -> list[Finding]:
    """Each list has `top` rows, or more if more are excluded. The first column names the entry."""
    album = _Album(LabelledImages(dataset, dataset.labels, dataset.class_names))
    findings = [_mislabelled(audit, dataset, album, top), _duplicates(audit, dataset, album, top)]
    return findings + ([_shared(audit, dataset, album, test_sets, top)] if test_sets else [])


def _mislabelled(audit: Audit, dataset: FaceDataset, album: _Album, top: int) -> Finding:
    names, suspicion = dataset.class_names, audit.suspicion
    images, excluded = _ranked(suspicion, audit.margin, top)
    entries = [(i, int(dataset.labels[i]), int(audit.other.index[i])) for i in images]
    scores = (audit.own_cosine, audit.other.cosine, suspicion)
    return Finding(
        "mislabelled",
        ["image", "identity", "nearest_other", "own_cosine", "other_cosine", "suspicion"],
        [
            [dataset.image_name(i), names[label], names[other], *(float(of[i]) for of in scores)]
            for i, label, other in entries
        ],
        excluded,
        [
            [
                Shown("this image", dataset, [i]),
                album.of(label, "filed under {}", without=i),
                album.of(other, "looks like {}"),
            ]
            for i, label, other in entries[:MOST_ENTRIES]
        ],
        [dataset.origin(i) for i in images],
    )


def _duplicates(audit: Audit, dataset: FaceDataset, album: _Album, top: int) -> Finding:
    names, sizes = dataset.class_names, np.bincount(dataset.labels)
    identities, excluded = _ranked(audit.duplicate.cosine, audit.same_person, top)
    twins, cosines = audit.duplicate.index.tolist(), audit.duplicate.cosine.tolist()
    return Finding(
        "duplicates",
        ["identity", "images", "same_as", "its_images", "cosine"],
        [
            [names[i], int(sizes[i]), names[twins[i]], int(sizes[twins[i]]), cosines[i]]
            for i in identities
        ],
        excluded,
        [[album.of(i), album.of(twins[i], "looks like {}")] for i in identities[:MOST_ENTRIES]],
    )


def _shared(
    audit: Audit,
    dataset: FaceDataset,
    album: _Album,
    test_sets: Mapping[str, LabelledImages],
    top: int,
) -> Finding:
    cosines = np.concatenate([audit.shared[name].cosine for name in test_sets])
    entries, excluded = _ranked(cosines, audit.same_person, top)
    albums = {name: _Album(people) for name, people in test_sets.items()}
    rows: list[list[Cell]] = []
    pictures = []
    for entry in entries:
        number, identity = divmod(entry, dataset.num_classes)
        name = list(test_sets)[number]
        label = int(audit.shared[name].index[identity])
        person = test_sets[name].names[label]
        rows.append([dataset.class_names[identity], name, person, float(cosines[entry])])
        if len(rows) <= MOST_ENTRIES:
            pictures.append([album.of(identity), albums[name].of(label, "in the test set: {}")])
    return Finding("shared", ["identity", "set", "person", "cosine"], rows, excluded, pictures)


def _ranked(scores: np.ndarray, limit: float, top: int) -> tuple[list[int], int]:
    """Positions by falling score, and how many of them lie above the limit."""
    known = np.flatnonzero(np.isfinite(scores))
    above = int(np.count_nonzero(scores[known] > limit))
    return known[np.argsort(-scores[known], kind="stable")[: max(top, above)]].tolist(), above


def write_findings(folder: Path, findings: list[Finding], title: str) -> None:
    """Make a new folder with a CSV file for each list, the exclusion list and the page."""
    with atomic_path(folder) as partial:
        partial.mkdir()
        for finding in findings:
            # Excel reads UTF-8 only after a byte order mark.
            path = partial / f"{finding.name}.csv"
            with path.open(
                "w", encoding="utf-8-sig", errors="backslashreplace", newline=""
            ) as file:
                csv.writer(file).writerows(_csv_rows(finding))
        images, *identities = (finding.names(slice(finding.excluded)) for finding in findings)
        distinct = dict.fromkeys(name for names in identities for name in names)
        write_exclusions(partial / EXCLUSIONS_FILE, images, distinct)
        unshown = "".join(
            exclusion_lines(finding.header[0], finding.names(slice(MOST_ENTRIES, finding.excluded)))
            for finding in findings
        )
        page = review_page(title, list(map(_section, findings)), unshown)
        (partial / REVIEW_FILE).write_text(page, "utf-8")


def _section(finding: Finding) -> Section:
    entries = []
    for number, pictures in enumerate(finding.pictures):
        name, *_, score = map(cell_text, finding.rows[number])
        title = f"{finding.files[number] if finding.files else name}: {finding.header[-1]} {score}"
        line = exclusion_lines(finding.header[0], [name])
        entries.append(Entry(title, pictures, line, number < finding.excluded))
    explanation = f"The first {len(entries):,} rows of {finding.name}.csv, the likeliest first."
    if finding.excluded > len(entries):
        explanation += f" The next {finding.excluded - len(entries):,} are on the list too."
    return Section(_HEADINGS[finding.name], explanation, entries)


def _csv_rows(finding: Finding) -> Iterator[list[str]]:
    yield [*finding.header, "excluded", *["file"] * (finding.files is not None)]
    for number, row in enumerate(finding.rows):
        file = (finding.files or [])[number : number + 1]
        cells = [*row, "yes" if number < finding.excluded else "no", *file]
        yield [
            spreadsheet_text(cell) if isinstance(cell, str) else cell_text(cell) for cell in cells
        ]


def cell_text(cell: Cell) -> str:
    return f"{cell:.4f}" if isinstance(cell, float) else str(cell)
