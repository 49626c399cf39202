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
from PIL import Image, ImageOps

from recognition.curation.journal import Journal, Recorded, open_journal
from recognition.curation.review import MOST_ENTRIES, Entry, Section, Shown, review_page
from recognition.data import ImageSet
from recognition.data.formats.files import (
    ALIGN_JOURNAL,
    ALIGN_LANDMARKS,
    ALIGN_PAGE,
    ALIGN_REVIEW,
    ALIGN_SHEET,
    ALIGN_UNFINISHED,
    ImageFiles,
    open_image_folder,
)
from recognition.data.images import ALIGNED_SIZE, encode_image
from recognition.data.index.cache import uncached
from recognition.data.photo import open_photo
from recognition.data.text.paths import format_rows, listed_path, spreadsheet_text
from recognition.errors import InputError
from recognition.files import (
    atomic_path,
    is_partial,
    remove_abandoned,
    stamp_of,
    write_text_atomically,
)
from recognition.inference.detector import FaceDetector
from recognition.inference.embedder import Embedder
from recognition.inference.subjects import Sighting, choose_subjects, survey
from recognition.inference.yunet import Face

_HEIF_SUFFIXES = (".heic", ".heif")
_OTHER_FACES = 6
_ADVICE = {
    "doubtful": "These were written. If one is wrong, remove its photograph and align again.",
    "no face": "These were left out.",
}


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
        self._shown: dict[str, list[tuple[int, str]]] = {"doubtful": [], "no face": []}

    def add_face(self, index: int, face: Face, doubts: list[str]) -> None:
        points = (f"{value:.2f}" for value in face.landmarks.ravel())
        self._points.write(format_rows([[listed_path(self._photos.image_name(index)), *points]]))
        self.counts["aligned"] += 1
        if doubts:
            self._list(index, "doubtful", ", ".join(doubts))

    def add_failure(self, index: int, error: str | None) -> None:
        self._list(index, "unreadable" if error else "no face", error or "no face")

    def _list(self, index: int, kind: str, reason: str) -> None:
        name = self._photos.image_name(index)
        written = "yes" if kind == "doubtful" else "no"
        self._review.writerow([spreadsheet_text(name), written, spreadsheet_text(reason)])
        self.counts[kind] += 1
        if kind in self._shown and self.counts[kind] <= MOST_ENTRIES:
            self._shown[kind].append((index, reason))

    def page(self) -> str | None:
        """None if there is nothing to show."""
        sections = [
            Section(
                f"{kind.capitalize()}: {self.counts[kind]:,}",
                f"{_ADVICE[kind]} {ALIGN_REVIEW} lists them all.",
                [self._entry(*listed) for listed in shown],
            )
            for kind, shown in self._shown.items()
            if shown
        ]
        return review_page(f"Doubts about {self._photos.source}", sections) if sections else None

    def _entry(self, index: int, reason: str) -> Entry:
        name, tree = self._photos.image_name(index), self._tree
        person, has_folder, _ = name.partition("/")
        near = range(max(0, index - _OTHER_FACES), min(len(self._photos), index + _OTHER_FACES + 1))
        others = [
            other
            for other in near
            if has_folder and other != index and tree.path(other).is_file()
            if self._photos.image_name(other).startswith(f"{person}/")
        ]
        groups = [
            Shown("photograph", _Thumbnails(self._photos), [index]),
            Shown(
                "its face", _Thumbnails(self._photos, tree), [index] * tree.path(index).is_file()
            ),
            Shown(
                f"other faces of {person}", _Thumbnails(self._photos, tree), others[:_OTHER_FACES]
            ),
        ]
        return Entry(f"{name}: {reason}", groups)


class _Thumbnails(ImageSet):
    """The photographs, whole within a square, or with `tree` their faces."""

    def __init__(self, photos: ImageFiles, tree: AlignedTree | None = None) -> None:
        self._photos, self._tree, self.source = photos, tree, photos.source

    def __len__(self) -> int:
        return len(self._photos)

    def image_name(self, index: int) -> str:
        return self._photos.image_name(index)

    def encoded(self, index: int) -> bytes:
        return self._photos.encoded(index)

    def picture(self, index: int) -> Image.Image:
        photo = open_photo(self._tree.path(index)) if self._tree else self._photos.photo(index)
        return ImageOps.pad(photo.thumbnail(ALIGNED_SIZE), (ALIGNED_SIZE,) * 2, color="white")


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
    if page := lists.page():
        write_text_atomically(tree.folder / ALIGN_PAGE, page)
    else:
        (tree.folder / ALIGN_PAGE).unlink(missing_ok=True)
    (tree.folder / ALIGN_SHEET).unlink(missing_ok=True)  # An earlier release's, which holds faces.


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
