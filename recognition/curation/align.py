"""Aligning an album: find every photograph's faces, then choose each one's subject.

The faces mirror the photographs. What is gone from the album, or unreadable, leaves nothing behind.
"""

import csv
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np
from PIL import Image

from recognition.curation.journal import Journal, Recorded, open_journal
from recognition.curation.review import Tile, save_tiles
from recognition.data.formats.files import (
    ALIGN_JOURNAL,
    ALIGN_LANDMARKS,
    ALIGN_REVIEW,
    ALIGN_SHEET,
    ALIGN_UNFINISHED,
    ImageFiles,
    open_image_folder,
)
from recognition.data.images import encode_image
from recognition.data.index.cache import uncached
from recognition.data.photo import open_photo
from recognition.data.text.paths import format_rows, listed_path, spreadsheet_text
from recognition.errors import InputError
from recognition.files import atomic_path, is_partial, remove_abandoned, stamp_of
from recognition.inference.detector import FaceDetector
from recognition.inference.embedder import Embedder
from recognition.inference.subjects import Sighting, choose_subjects, survey
from recognition.inference.yunet import Face

_HEIF_SUFFIXES = (".heic", ".heif")
_SHEET_COLUMNS, _SHEET_TILES = 12, 360


@dataclass(frozen=True)
class Aligned:
    counts: Counter[str]  # aligned, of which doubtful; no face; unreadable
    done_before: int
    removed: int  # photographs that have left the album
    errors: list[str]


class AlignedTree:
    """A face has its photograph's name and type. Few programs read HEIC, so that becomes JPEG."""

    def __init__(self, photos: ImageFiles, folder: Path) -> None:
        self._photos, self.folder, self._unfinished = photos, folder, folder / ".partial-face"
        names = partial(map, photos.image_name, range(len(photos)))
        heif = {_stem(name) for name in names() if name.lower().endswith(_HEIF_SUFFIXES)}
        self._uses = Counter(stem for stem in map(_stem, names()) if stem in heif)

    def path(self, index: int) -> Path:
        name = self._photos.image_name(index)
        if name.lower().endswith(_HEIF_SUFFIXES):
            name = (name if self._uses[_stem(name)] > 1 else name.rpartition(".")[0]) + ".jpg"
        return self.folder / (f"{name}.png" if name == ALIGN_SHEET else name)

    def encode(self, index: int, face: Image.Image) -> bytes:
        return encode_image(face, Image.registered_extensions()[self.path(index).suffix.lower()])

    def write(self, index: int, encoded: bytes) -> None:
        path = self.path(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Not `atomic_path`: waiting for the disk would take longer than finding the face.
        self._unfinished.write_bytes(encoded)
        self._unfinished.replace(path)

    def remove(self, face: Path) -> None:
        """With the folders that it leaves empty, as their names are people's."""
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            face.unlink()
        with suppress(OSError):
            for folder in face.relative_to(self.folder).parents[:-1]:
                (self.folder / folder).rmdir()

    def remove_all_but_current(self, earlier: Iterable[str]) -> None:
        """Whatever was written for the photographs of these names, unless one has its place now."""
        current = set(map(self.path, range(len(self._photos))))
        self._unfinished.unlink(missing_ok=True)
        for name in earlier:
            spellings = [f"{name}.png" if name == ALIGN_SHEET else name]
            if name.lower().endswith(_HEIF_SUFFIXES):
                spellings = [f"{name}.jpg", f"{name.rpartition('.')[0]}.jpg"]
            for face in {self.folder / spelling for spelling in spellings} - current:
                # A journal from elsewhere must not reach outside its folder.
                if face.resolve().is_relative_to(self.folder):
                    self.remove(face)


class Lists:
    def __init__(
        self, photos: ImageFiles, tree: AlignedTree, points: TextIO, review: TextIO
    ) -> None:
        self._photos, self._tree, self._points = photos, tree, points
        self._review = csv.writer(review)
        self._review.writerow(["photograph", "written", "reason"])
        self.counts: Counter[str] = Counter()
        self.tiles: list[Tile] = []

    def add_face(self, index: int, face: Face, doubts: list[str]) -> None:
        points = (f"{value:.2f}" for value in face.landmarks.ravel())
        self._points.write(format_rows([[listed_path(self._photos.image_name(index)), *points]]))
        self.counts["aligned"] += 1
        if doubts:
            self._list(index, "doubtful", ", ".join(doubts), self._tree.path(index))

    def add_failure(self, index: int, error: str | None) -> None:
        path = self._photos.root / self._photos.image_name(index)
        self._list(index, "unreadable" if error else "no face", error or "no face", path)

    def _list(self, index: int, kind: str, reason: str, shown: Path) -> None:
        name = self._photos.image_name(index)
        written = "yes" if kind == "doubtful" else "no"
        self._review.writerow([spreadsheet_text(name), written, spreadsheet_text(reason)])
        self.counts[kind] += 1
        if len(self.tiles) < _SHEET_TILES and kind != "unreadable":
            folder, _, file = name.rpartition("/")
            self.tiles.append((partial(open_photo, shown), [folder[-18:], file[-18:], reason]))


@contextmanager
def writing_lists(photos: ImageFiles, tree: AlignedTree) -> Iterator[Lists]:
    with (
        atomic_path(tree.folder / ALIGN_LANDMARKS) as points_path,
        atomic_path(tree.folder / ALIGN_REVIEW) as review_path,
        points_path.open("w", encoding="utf-8") as points,
        # Excel reads UTF-8 only after a byte order mark.
        review_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as review,
    ):
        yield (lists := Lists(photos, tree, points, review))
    starts = range(0, len(lists.tiles), _SHEET_COLUMNS)
    if rows := [lists.tiles[start : start + _SHEET_COLUMNS] for start in starts]:
        save_tiles(rows, tree.folder / ALIGN_SHEET)
    else:
        (tree.folder / ALIGN_SHEET).unlink(missing_ok=True)


def _stem(name: str) -> str:
    return name.rpartition(".")[0].lower()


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
        job = self.photos, pending, self.detector, self.embedder, "Aligning"
        results = survey(*job, workers=workers, encode=self.tree.encode)
        with closing(results):
            for (index, found), stamp in zip(results, stamps, strict=True):
                if isinstance(found, Sighting):
                    self._write(index, Recorded(stamp.tolist(), found), found.encoded)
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

    def _settle(self, index: int, entry: Recorded, subject: int) -> None:
        if subject != entry.written:
            face = self.photos.photo(index).aligned(entry.found.faces[subject].landmarks)
            self._write(index, replace(entry, written=subject), self.tree.encode(index, face))
        if self._stamp(index) != entry.stamp:
            raise InputError(
                f"{self.photos.describe(index)} changed while it was being aligned. Run this again."
            )

    def _write(self, index: int, entry: Recorded, encoded: bytes) -> None:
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
