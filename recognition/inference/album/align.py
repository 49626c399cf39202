"""Aligning an album: find every photograph's faces on all cores, then choose each one's subject."""

import itertools
from array import array
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from recognition.data.formats.folders import ALIGN_JOURNAL, ImageFiles, open_image_folder
from recognition.errors import InputError
from recognition.files import check_new_folder, stamp_of
from recognition.inference.album.journal import Entry, Journal, open_journal
from recognition.inference.album.outputs import AlignedTree, Lists, writing_lists
from recognition.inference.album.subjects import choose_subjects
from recognition.inference.detection.detector import FaceDetector
from recognition.inference.detection.face import whole_face
from recognition.inference.detection.sets import RUNNERS_UP, scan_photos
from recognition.inference.embedder import Embedder

_MOST_FACES = 32  # of a crowd, the most prominent
_FACES_AT_ONCE = 32


@dataclass(frozen=True)
class Aligned:
    counts: Counter[str]  # aligned, of which doubtful; no face; unreadable
    done_before: int
    errors: list[str]


@dataclass(frozen=True)
class _Found:
    index: int
    entry: Entry
    encoded: bytes  # the most prominent face
    pixels: list[np.ndarray]  # each face, if there is a model


def align_album(
    source: Path,
    destination: Path,
    detector: FaceDetector | None,
    embedder: Embedder | None = None,
    model_digest: str = "",
    workers: int | None = None,
) -> Aligned:
    """With `embedder`, each folder directly in `source` is taken to be one person's.

    Without `detector`, the images are aligned already, and are only resized and judged.
    """
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Name the folder of the photographs.")
    if destination.is_relative_to(source) or source.is_relative_to(destination):
        raise InputError(f"One of {source} and {destination} holds the other. Write elsewhere.")
    if not (destination / ALIGN_JOURNAL).is_file():
        check_new_folder(destination)
    photos = open_image_folder(source)
    destination.mkdir(parents=True, exist_ok=True)
    with open_journal(destination / ALIGN_JOURNAL) as journal:
        earlier = journal.setting("album")
        if earlier not in (None, str(source)) and Path(earlier or "").exists():
            raise InputError(f"{destination} holds the faces of {earlier}. Name a new folder.")
        if journal.setting("method") != (
            method := f"{detector and detector.digest} {model_digest}"
        ):
            journal.clear()
        journal.set("album", str(source))
        journal.set("method", method)
        job = _Job(photos, AlignedTree(photos, destination), journal, detector, embedder)
        pending = array("q", filter(job.is_pending, range(len(photos))))
        job.find_faces(pending, workers)
        with writing_lists(photos, job.tree) as lists:
            for _, indices in itertools.groupby(range(len(photos)), job.person_of):
                job.choose(list(indices), lists)
    return Aligned(lists.counts, len(photos) - len(pending), list(job.errors.values()))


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
        return bool(entry.faces) and stamp_of(self.tree.path(index))[0] != entry.written_bytes

    def find_faces(self, pending: "array[int]", workers: int | None) -> None:
        waiting: list[_Found] = []
        results = scan_photos(lambda at: self._find(pending[at]), len(pending), "Aligning", workers)
        with closing(results):
            for index, result in zip(pending, results, strict=True):
                if isinstance(result, InputError):
                    self.errors[index] = str(result)
                else:
                    waiting.append(result)
                if len(waiting) == _FACES_AT_ONCE:
                    self._record(waiting)
                    waiting = []
        self._record(waiting)

    def choose(self, indices: list[int], lists: Lists) -> None:
        entries = {}
        for index in indices:
            entry = (
                None if index in self.errors else self.journal.get(self.photos.image_name(index))
            )
            if entry and entry.faces:
                entries[index] = entry
            else:
                lists.add_failure(index, self.errors.get(index))
        subjects = choose_subjects(list(entries.values()))
        for (index, entry), (number, doubts) in zip(entries.items(), subjects, strict=True):
            face = entry.faces[number]
            if number != entry.written:
                encoded = self.tree.encode(index, self.photos.photo(index).aligned(face.landmarks))
                self._write(index, replace(entry, written=number), encoded)
            lists.add_face(index, face, doubts)

    def _find(self, index: int) -> _Found:
        """In a worker, and so without PyTorch."""
        stamp, photo = self._stamp(index), self.photos.photo(index)
        faces = [whole_face(photo.size)]
        if self.detector is not None:
            faces = self.detector.search(photo, 0 if self.embedder else RUNNERS_UP)[:_MOST_FACES]
        encoded = self.tree.encode(index, photo.aligned(faces[0].landmarks)) if faces else b""
        size = self.embedder.model.image_size if self.embedder else 0
        pixels = [np.asarray(photo.aligned(face.landmarks, size)) for face in faces if size]
        return _Found(index, Entry(stamp, photo.size, faces, np.empty(0)), encoded, pixels)

    def _record(self, results: list[_Found]) -> None:
        rows = np.empty(0)
        if self.embedder and (pixels := [face for own in results for face in own.pixels]):
            images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)
            rows = self.embedder.embed_here(images).numpy()
        for found in results:
            own, rows = np.split(rows, [len(found.pixels)])
            self._write(found.index, replace(found.entry, embeddings=own), found.encoded)

    def _write(self, index: int, entry: Entry, encoded: bytes) -> None:
        if encoded:
            self.tree.write(index, encoded)
        else:
            self.tree.path(index).unlink(missing_ok=True)
        self.journal.put(self.photos.image_name(index), replace(entry, written_bytes=len(encoded)))

    def _stamp(self, index: int) -> list[int]:
        # Without the time of the last move, which changes no pixel.
        return stamp_of(self.photos.root / self.photos.image_name(index))[:2]
