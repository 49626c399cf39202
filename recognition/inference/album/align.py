"""Aligning an album: find every photograph's faces, then choose each one's subject.

The faces mirror the photographs. What is gone from the album, or unreadable, leaves nothing behind.
"""

import itertools
from array import array
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from recognition.data.formats.folders import (
    ALIGN_JOURNAL,
    ALIGN_UNFINISHED,
    ImageFiles,
    open_image_folder,
)
from recognition.data.index.cache import uncached
from recognition.errors import InputError
from recognition.files import is_partial, remove_abandoned, stamp_of
from recognition.inference.album.journal import Entry, Journal, open_journal
from recognition.inference.album.outputs import AlignedTree, Lists, writing_lists
from recognition.inference.album.subjects import choose_subjects
from recognition.inference.album.survey import Sighting, survey
from recognition.inference.detection.detector import FaceDetector
from recognition.inference.embedder import Embedder


@dataclass(frozen=True)
class Aligned:
    counts: Counter[str]  # aligned, of which doubtful; no face; unreadable
    done_before: int
    removed: int  # photographs that have left the album
    errors: list[str]


def align_album(
    source: Path,
    destination: Path,
    detector: FaceDetector | None,
    embedder: Embedder | None = None,
    model_digest: str = "",
    workers: int | None = None,
    overwrite: bool = False,
) -> Aligned:
    """With `embedder`, each folder directly in `source` is taken to be one person's.

    Without `detector`, the images are aligned already, and are only resized and judged.
    """
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Name the folder of the photographs.")
    if destination.is_relative_to(source) or source.is_relative_to(destination):
        raise InputError(f"One of {source} and {destination} holds the other. Write elsewhere.")
    is_used = not all(map(is_partial, destination.glob("*")))
    if is_used and not (overwrite or (destination / ALIGN_JOURNAL).is_file()):
        raise InputError(
            f"{destination} is not an empty folder. Write elsewhere, or into it with --overwrite."
        )
    with uncached(source, destination):
        photos = open_image_folder(source)
    destination.mkdir(parents=True, exist_ok=True)
    with open_journal(destination / ALIGN_JOURNAL) as journal:
        job = _Job(photos, AlignedTree(photos, destination), journal, detector, embedder)
        known = set(journal.names())
        gone = known.difference(map(photos.image_name, range(len(photos))))
        earlier = journal.setting("album") or str(source)
        # An album that has moved is gone from its old place, and still has some of its names.
        is_other = earlier != str(source) and (Path(earlier).exists() or gone == known)
        if is_other and not overwrite:
            raise InputError(
                f"{destination} holds the faces of {earlier}. Write elsewhere, or replace them "
                "with --overwrite."
            )
        (destination / ALIGN_UNFINISHED).touch()
        remove_abandoned(destination)
        job.tree.remove_all_but_current(known)
        method = f"{detector and detector.digest} {model_digest}"
        if is_other or journal.setting("method") != method:
            journal.outdate()
        journal.set("album", str(source))
        journal.set("method", method)
        journal.forget(gone)
        pending = array("q", filter(job.is_pending, range(len(photos))))
        job.find_faces(pending, workers)
        with writing_lists(photos, job.tree) as lists:
            for _, indices in itertools.groupby(range(len(photos)), job.person_of):
                job.choose(list(indices), lists)
        (destination / ALIGN_UNFINISHED).unlink()
    return Aligned(lists.counts, len(photos) - len(pending), len(gone), list(job.errors.values()))


@dataclass
class _Job:
    photos: ImageFiles
    tree: AlignedTree
    journal: Journal
    detector: FaceDetector | None
    embedder: Embedder | None
    errors: dict[int, str] = field(default_factory=dict)

    def person_of(self, index: int) -> str | int:
        """Without a model or a folder, each photograph stands alone."""
        person, has_folder, _ = self.photos.image_name(index).partition("/")
        return person if has_folder and self.embedder else index

    def is_pending(self, index: int) -> bool:
        entry = self.journal.get(self.photos.image_name(index))
        if entry is None or entry.stamp != self._stamp(index):
            return True
        return bool(entry.found.faces) and stamp_of(self.tree.path(index))[0] != entry.written_bytes

    def find_faces(self, pending: "array[int]", workers: int | None) -> None:
        stamps = np.fromiter(map(self._stamp, pending), (np.int64, 2), len(pending))
        # Named before any face is written, so that a later run can remove it if this one is killed.
        self.journal.expect(map(self.photos.image_name, pending))
        results = survey(
            self.photos,
            pending,
            self.detector,
            self.embedder,
            "Aligning",
            workers,
            self.tree.encode,
        )
        with closing(results):
            for (index, found), stamp in zip(results, stamps, strict=True):
                if isinstance(found, Sighting):
                    self._write(index, Entry(stamp.tolist(), found), found.encoded)
                else:
                    self._fail(index, found)

    def choose(self, indices: list[int], lists: Lists) -> None:
        entries = {}
        for index in indices:
            entry = self.journal.get(self.photos.image_name(index))
            if entry and entry.found.faces:
                entries[index] = entry
            else:
                lists.add_failure(index, self.errors.get(index))
        subjects = choose_subjects([entry.found for entry in entries.values()])
        for (index, entry), (number, doubts) in zip(entries.items(), subjects, strict=True):
            try:
                self._settle(index, entry, number)
            except InputError as error:
                self._fail(index, error)
                lists.add_failure(index, str(error))
            else:
                lists.add_face(index, entry.found.faces[number], doubts)

    def _settle(self, index: int, entry: Entry, subject: int) -> None:
        if subject != entry.written:
            face = self.photos.photo(index).aligned(entry.found.faces[subject].landmarks)
            self._write(index, replace(entry, written=subject), self.tree.encode(index, face))
        if self._stamp(index) != entry.stamp:
            raise InputError(
                f"{self.photos.describe(index)} changed while it was being aligned. Run this again."
            )

    def _write(self, index: int, entry: Entry, encoded: bytes) -> None:
        if encoded:
            self.tree.write(index, encoded)
        else:
            self.tree.remove(self.tree.path(index))
        self.journal.put(self.photos.image_name(index), replace(entry, written_bytes=len(encoded)))

    def _fail(self, index: int, error: InputError) -> None:
        self.errors[index] = str(error)
        self.tree.remove(self.tree.path(index))
        self.journal.expect([self.photos.image_name(index)])

    def _stamp(self, index: int) -> list[int]:
        # Without the time of the last move, which changes no pixel.
        return stamp_of(self.photos.root / self.photos.image_name(index))[:2]
