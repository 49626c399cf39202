"""An audit is a merge that writes no set. It lists what the judge would move or drop.

Its lists go on with the nearest misses. They are ranked by cosines after subtracting the set's mean
embedding, which removes what all its faces have in common.
"""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.curation.findings import Finding, Row
from recognition.curation.judging.judge import judge
from recognition.curation.judging.scale import sums_by
from recognition.curation.judging.verdicts import Judgement, Reason
from recognition.curation.review import Shown
from recognition.curation.store import FOUND, LabelledImages, Store, TestPeople
from recognition.data import FaceDataset, open_dataset, open_pair_set
from recognition.data.sources import is_list_file
from recognition.data.text.pair_lists import is_cfp_split
from recognition.evaluation.protocols.ijb import is_ijb, open_ijb_images
from recognition.inference.neighbours import linked_groups, members_of, neighbours
from recognition.storage import local_path

_NEIGHBOURS, _ROWS_AT_ONCE, _PICTURES = 12, 16384, 4
_MISFILED = (Reason.WRONG_LABEL, Reason.TWO_PEOPLE, Reason.STRANGER, Reason.TEST_PERSON)


def open_people(source: str) -> LabelledImages:
    """In a set of pairs, a person is the images that genuine pairs connect."""
    path = local_path(source).absolute()
    if is_ijb(path):
        images, templates = open_ijb_images(path)
        return LabelledImages(images, templates.of_image, [f"template {i}" for i in templates.ids])
    if is_cfp_split(path) or is_list_file(path):
        pairs = open_pair_set(source)
        labels = linked_groups(len(pairs.images), *pairs.pairs[pairs.same].T)
        firsts = np.unique(labels, return_index=True)[1].tolist()
        names = [f"image {pairs.images.image_name(index)}" for index in firsts]
        return LabelledImages(pairs.images, labels, names)
    dataset = open_dataset(source)
    return LabelledImages(dataset, np.asarray(dataset.labels), dataset.class_names)


@dataclass(frozen=True)
class AuditOptions:
    """A limit on a list's score overrules the judge."""

    top: int
    margin: float | None = None
    same_person: float | None = None


@dataclass(frozen=True)
class TestSet:
    images: LabelledImages
    people: TestPeople


def audit(
    dataset: FaceDataset,
    faces: np.ndarray,
    test_sets: Mapping[str, TestSet],
    store: Store,
    options: AuditOptions,
) -> list[Finding]:
    """`faces` are the set's `face_records`, from `store`."""
    with tempfile.TemporaryFile(dir=store.folder) as scratch:
        rows = np.memmap(scratch, np.float16, "w+", shape=faces["embedding"].shape)
        rows[:] = faces["embedding"]  # The judge centres them in its own way.
        tested = [own.people for own in test_sets.values()]
        one_set = np.zeros(dataset.num_classes, np.int64)
        judged = judge(faces, dataset.labels, one_set, store.nobody(), tested)
        lists = _Lists(dataset, faces, torch.from_numpy(np.asarray(rows)), judged, options)
        findings = [lists.mislabelled(), lists.duplicates()]
        return [*findings, lists.shared(test_sets)] if test_sets else findings


class _Lists:
    def __init__(
        self,
        dataset: FaceDataset,
        faces: np.ndarray,
        rows: Tensor,
        judged: Judgement,
        options: AuditOptions,
    ) -> None:
        self.dataset, self.faces, self.rows, self.judged = dataset, faces, rows, judged
        self.options, self.names = options, dataset.class_names
        self.labels = labels = np.asarray(dataset.labels, np.int64)
        self.members = members_of(labels)
        found = np.flatnonzero(faces["state"] == FOUND)
        self.sizes = np.bincount(labels[found], minlength=len(self.names))
        self.sums = sums_by(labels[found], len(self.names), rows, found)
        self.mean = self.sums.sum(dim=0) / max(1, len(found))
        self.sums -= torch.from_numpy(self.sizes)[:, None] * self.mean
        tested = np.bincount(labels, judged.reason == Reason.TEST_PERSON, len(self.names))
        self.is_tested = 2 * tested >= self.sizes.clip(min=1)
        self._find_twins()

    def _find_twins(self) -> None:
        """A label is set against larger ones, or earlier ones of its size, so that one is left."""
        by_seniority = np.argsort(-self.sizes, kind="stable")
        seniority = by_seniority.argsort()
        self.to_twin, self.twin = _nearest(
            self.sums, self.sums, lambda others: seniority[others] < seniority[:, None]
        )
        if self.options.same_person is not None:
            self.is_duplicate = self.to_twin > self.options.same_person
            return
        person = np.full(len(self.names), -1)
        is_joined = self.judged.reason == Reason.JOINED
        person[self.labels[is_joined]] = self.judged.person[is_joined]
        self.is_duplicate, seniors = np.zeros(len(self.names), bool), dict[int, int]()
        for label in by_seniority[person[by_seniority] >= 0].tolist():
            senior = seniors.setdefault(person[label], label)
            if senior != label:
                self.is_duplicate[label], self.twin[label] = True, senior
                self.to_twin[label] = torch.cosine_similarity(
                    self.sums[label], self.sums[senior], 0
                )

    def _shown(self, label: int, caption: str = "{}", without: int = -1) -> Shown:
        indices = self.members[label][self.members[label] != without][:_PICTURES]
        return Shown(caption.format(self.names[label]), self.dataset, indices.tolist())

    def mislabelled(self) -> Finding:
        rows, labels, names = self.rows, self.labels, self.names
        to_rest = np.zeros(len(rows))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            rows[part] = centred = rows[part] - self.mean
            # Without the image itself, which would vouch for its own label.
            to_rest[part] = functional.cosine_similarity(centred, self.sums[labels[part]] - centred)
        to_rest[(self.sizes[labels] < 2) | (self.faces["state"] != FOUND)] = np.nan
        copies = np.flatnonzero(self.is_duplicate)
        person = linked_groups(len(names), copies, self.twin[copies])
        to_other, other = _nearest(
            rows, self.sums, lambda others: person[others] != person[labels, None]
        )
        suspicion = to_other - to_rest
        if self.options.margin is None:
            is_of_test_person = self.is_tested[labels] & (self.judged.reason == Reason.TEST_PERSON)
            is_excluded = np.isin(self.judged.reason, _MISFILED) & ~is_of_test_person
        else:
            is_excluded = suspicion > self.options.margin

        def row_of(index: int) -> Row:
            label, rival = int(labels[index]), int(other[index])
            cosines = [float(to_rest[index]), float(to_other[index]), float(suspicion[index])]
            pictures = [
                Shown("this image", self.dataset, [index]),
                self._shown(label, "filed under {}", without=index),
                self._shown(rival, "looks like {}"),
            ]
            return Row(
                [self.dataset.image_name(index), names[label], names[rival], *cosines], pictures
            )

        return Finding(
            "mislabelled",
            heading="Images that may be filed under the wrong person",
            header=[
                "image",
                "identity",
                "nearest_other",
                "own_cosine",
                "other_cosine",
                "suspicion",
            ],
            scores=suspicion,
            is_excluded=is_excluded,
            top=self.options.top,
            row_of=row_of,
        )

    def duplicates(self) -> Finding:
        def row_of(label: int) -> Row:
            twin, names, sizes = int(self.twin[label]), self.names, self.sizes
            cells = [
                names[label],
                sizes[label],
                names[twin],
                sizes[twin],
                float(self.to_twin[label]),
            ]
            return Row(cells, [self._shown(label), self._shown(twin, "looks like {}")])

        return Finding(
            "duplicates",
            heading="People who may be there under another name too",
            header=["identity", "images", "same_as", "its_images", "cosine"],
            scores=self.to_twin,
            is_excluded=self.is_duplicate,
            top=self.options.top,
            row_of=row_of,
        )

    def shared(self, test_sets: Mapping[str, TestSet]) -> Finding:
        nearest = [_nearest(self.sums, own.people.means - self.mean) for own in test_sets.values()]
        cosines = np.stack([cosines for cosines, _ in nearest])  # by set and label
        for of_set, own in zip(cosines, test_sets.values(), strict=True):
            of_set[self.labels[own.people.are_among(self.faces)]] = 1  # A copy needs no model.
        if self.options.same_person is None:
            is_excluded = self.is_tested & (cosines == cosines.max(axis=0))
        else:
            is_excluded = cosines > self.options.same_person

        def row_of(entry: int) -> Row:
            number, label = divmod(entry, len(self.names))
            name, person = list(test_sets)[number], nearest[number][1][label]
            theirs = test_sets[name].images
            indices = np.flatnonzero(theirs.labels == person)[:_PICTURES].tolist()
            shown = Shown(f"in the test set: {theirs.names[person]}", theirs.images, indices)
            cells = [self.names[label], name, theirs.names[person], float(cosines[number, label])]
            return Row(cells, [self._shown(label), shown])

        return Finding(
            "shared",
            heading="People who may be in a test set",
            header=["identity", "set", "person", "cosine"],
            scores=cosines.ravel(),
            is_excluded=is_excluded.ravel(),
            top=self.options.top,
            row_of=row_of,
        )


def _nearest(
    queries: Tensor,
    candidates: Tensor,
    is_allowed: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's cosine to its nearest allowed candidate, or -inf; and that candidate."""
    cosines, rows = (found.numpy() for found in neighbours(queries, candidates, _NEIGHBOURS))
    cosines = np.where(is_allowed(rows), cosines, -np.inf) if is_allowed else cosines
    return cosines.max(axis=1), rows[range(len(rows)), cosines.argmax(axis=1)]
