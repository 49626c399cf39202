"""Ranking a set's likely wrong labels, its duplicate identities, and those in a test set.

Embeddings are taken relative to the set's mean, which removes what all its faces have in common.
"""

import csv
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.curation.judge import sums_by
from recognition.curation.review import MOST_ENTRIES, Entry, Section, Shown, Ticks, review_page
from recognition.curation.store import FOUND, LabelledImages, TestPeople
from recognition.data import FaceDataset, open_dataset, open_pair_set, write_exclusions
from recognition.data.formats.recordio import find_rec
from recognition.data.text.exclusions import EXCLUSIONS_TITLE, exclusion_lines
from recognition.data.text.pair_lists import is_cfp_split
from recognition.data.text.paths import spreadsheet_text
from recognition.evaluation.protocols.ijb import is_ijb, open_ijb_images
from recognition.inference.neighbours import linked_groups, members_of, neighbours
from recognition.outputs import replacing_folder

EXCLUSIONS_FILE, REVIEW_FILE = "exclusions.txt", "review.html"
# Scores differ from model to model, so a limit lies this many deviations above the usual score.
_DEVIATIONS, _SAME_PERSON_RANGE, _MARGIN_RANGE = 4.0, (0.5, 0.9), (0.2, 0.6)
_NEIGHBOURS, _ROWS_AT_ONCE, _PICTURES = 12, 16384, 4
_Row = tuple[list[str | int | float], list[Shown]]


def open_people(source: str) -> LabelledImages:
    """In a set of pairs, a person is the images that genuine pairs connect."""
    path = Path(source).expanduser().absolute()
    if is_ijb(path):
        images, templates = open_ijb_images(path)
        return LabelledImages(images, templates.of_image, [f"template {i}" for i in templates.ids])
    if is_cfp_split(path) or (path.is_file() and not find_rec(path)):
        pairs = open_pair_set(source)
        labels = linked_groups(len(pairs.images), *pairs.pairs[pairs.same].T)
        firsts = np.unique(labels, return_index=True)[1].tolist()
        names = [f"image {pairs.images.image_name(index)}" for index in firsts]
        return LabelledImages(pairs.images, labels, names)
    dataset = open_dataset(source)
    return LabelledImages(dataset, np.asarray(dataset.labels), dataset.class_names)


class Finding:
    """A list that is ranked by `scores`. It has `top` rows, or more if more lie above the `limit`.

    `row_of` gives an entry's cells and pictures. The first cell names an image or an identity.
    """

    def __init__(
        self,
        name: str,
        heading: str,
        header: str,
        scores: np.ndarray,
        limit: float,
        top: int,
        row_of: Callable[[int], _Row],
    ) -> None:
        self.name, self.header, self.limit = name, header.split(), limit
        (known,) = np.nonzero(np.isfinite(scores))
        self.excluded = int(np.count_nonzero(scores[known] > limit))
        ranked = known[np.argsort(-scores[known], kind="stable")[: max(top, self.excluded)]]
        self.rows, self.files, entries = list[list[str]](), list[str](), []
        for number, (cells, pictures) in enumerate(map(row_of, ranked.tolist())):
            row = [f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in cells]
            self.rows.append(row)
            if self.header[0] == "image":  # What it was before it was packed.
                self.files.append(pictures[0].images.origin(pictures[0].indices[0]))
            if number < MOST_ENTRIES:
                title, line = (
                    f"{self.subject(number)}: {self.header[-1]} {row[-1]}",
                    self.lines(number, number + 1),
                )
                entries.append(Entry(title, pictures, line, number < self.excluded))
        explanation = f"The first {len(entries):,} rows of {name}.csv, the likeliest first."
        if self.excluded > len(entries):
            explanation += f" The next {self.excluded - len(entries):,} are on the list too."
        self.section = Section(heading, explanation, entries)

    def subject(self, number: int) -> str:
        return self.files[number] if self.files else self.rows[number][0]

    def lines(self, start: int, stop: int) -> str:
        """Those rows, as lines of an exclusion list."""
        return exclusion_lines(self.header[0], [row[0] for row in self.rows[start:stop]])


def audit(
    dataset: FaceDataset,
    faces: np.ndarray,
    test_sets: Mapping[str, tuple[LabelledImages, TestPeople]],
    same_person: float | None,
    margin: float | None,
    top: int,
) -> list[Finding]:
    """From `face_records`. A limit of None is estimated."""
    labels, names = np.asarray(dataset.labels, np.int64), dataset.class_names
    rows, (found,) = torch.from_numpy(faces["embedding"]), np.nonzero(faces["state"] == FOUND)
    sizes = np.bincount(labels[found], minlength=len(names))
    sums = sums_by(labels[found], len(names), rows, found)
    mean = sums.sum(dim=0) / max(1, len(found))
    sums -= torch.from_numpy(sizes)[:, None] * mean
    members = members_of(labels)

    def person(label: int, caption: str = "{}", without: int = -1) -> Shown:
        indices = members[label][members[label] != without][:_PICTURES]
        return Shown(caption.format(names[label]), dataset, indices.tolist())

    # An identity is set against larger ones, or earlier ones of its size, so one of a kind is left.
    seniority = np.argsort(-sizes, kind="stable").argsort()
    to_twin, twin = _nearest(sums, sums, lambda others: seniority[others] < seniority[:, None])
    same_person = (
        _unusually_high(to_twin, _SAME_PERSON_RANGE) if same_person is None else same_person
    )
    (copies,) = np.nonzero(to_twin > same_person)
    persons = linked_groups(len(names), copies, twin[copies])

    to_rest = np.zeros(len(rows))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows[part] = centred = rows[part] - mean
        # Without the image itself, which would vouch for its own label.
        to_rest[part] = functional.cosine_similarity(centred, sums[labels[part]] - centred)
    to_rest[(sizes[labels] < 2) | (faces["state"] != FOUND)] = np.nan
    to_other, other = _nearest(rows, sums, lambda others: persons[others] != persons[labels, None])
    suspicion = to_other - to_rest
    margin = _unusually_high(suspicion, _MARGIN_RANGE) if margin is None else margin

    def mislabelled(i: int) -> _Row:
        label, rival = int(labels[i]), int(other[i])
        scores = (float(of[i]) for of in (to_rest, to_other, suspicion))
        pictures = [person(label, "filed under {}", without=i), person(rival, "looks like {}")]
        cells: list[str | int | float] = [
            dataset.image_name(i),
            names[label],
            names[rival],
            *scores,
        ]
        return cells, [Shown("this image", dataset, [i]), *pictures]

    def duplicate(i: int) -> _Row:
        larger = int(twin[i])
        pictures = [person(i), person(larger, "looks like {}")]
        return [names[i], sizes[i], names[larger], sizes[larger], float(to_twin[i])], pictures

    nearest = [_nearest(sums, tested.means - mean) for _, tested in test_sets.values()]
    for (cosines, _), (_, tested) in zip(nearest, test_sets.values(), strict=True):
        cosines[labels[tested.are_among(faces)]] = 1  # A copy needs no model to be seen.

    def shared(entry: int) -> _Row:
        number, i = divmod(entry, len(names))
        (name, (people, _)), (cosines, places) = list(test_sets.items())[number], nearest[number]
        indices = np.flatnonzero(people.labels == places[i])[:_PICTURES].tolist()
        theirs = Shown(f"in the test set: {people.names[places[i]]}", people.images, indices)
        return [names[i], name, people.names[places[i]], float(cosines[i])], [person(i), theirs]

    heading = "Images that may be filed under the wrong person"
    header = "image identity nearest_other own_cosine other_cosine suspicion"
    findings = [Finding("mislabelled", heading, header, suspicion, margin, top, mislabelled)]
    heading = "People who may be there under another name too"
    header = "identity images same_as its_images cosine"
    findings.append(Finding("duplicates", heading, header, to_twin, same_person, top, duplicate))
    if test_sets:
        heading, header = "People who may be in a test set", "identity set person cosine"
        cosines = np.concatenate([cosines for cosines, _ in nearest])
        findings.append(Finding("shared", heading, header, cosines, same_person, top, shared))
    return findings


def _nearest(
    queries: Tensor,
    candidates: Tensor,
    is_allowed: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's cosine to its nearest allowed candidate, or -inf; and that candidate."""
    cosines, rows = (found.numpy() for found in neighbours(queries, candidates, _NEIGHBOURS))
    cosines = np.where(is_allowed(rows), cosines, -np.inf) if is_allowed else cosines
    return cosines.max(axis=1), rows[range(len(rows)), cosines.argmax(axis=1)]


def _unusually_high(scores: np.ndarray, bounds: tuple[float, float]) -> float:
    known = scores[np.isfinite(scores)]
    if not len(known):
        return bounds[1]
    # Faults score high, so the deviation is measured below the median, where they do not reach.
    one_deviation_below, median = np.quantile(known, [0.1587, 0.5])
    return float(np.clip(median + _DEVIATIONS * (median - one_deviation_below), *bounds))


def write_findings(folder: Path, findings: list[Finding], dataset: FaceDataset) -> None:
    """Make a new folder with a CSV file for each list, the exclusion list and the page."""
    with replacing_folder(folder, "audit") as made:
        for finding in findings:
            rows = [[*finding.header, "excluded", *["file"] * (finding is findings[0])]]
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
