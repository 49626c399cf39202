"""Aligning an album: find every photograph's faces, then choose each one's subject.

The faces mirror the photographs. What is gone from the album, or unreadable, leaves nothing behind.
A face that the user has changed is theirs, and is neither replaced nor removed.
"""

import csv
import itertools
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TextIO

import numpy as np
from PIL import Image, ImageOps

from recognition.curation.journal import Journal, Recorded, open_journal
from recognition.curation.review import MOST_ENTRIES, Entry, Section, Shown, review_page
from recognition.data import ImageSet
from recognition.data.files import ImageFiles
from recognition.data.images import ALIGNED_SIZE, HEIF_SUFFIXES, encode_image
from recognition.data.index.cache import uncached
from recognition.data.photo import open_photo
from recognition.data.text.paths import format_rows, listed_path, spreadsheet_text
from recognition.data.trees.folders import (
    ALIGN_JOURNAL,
    ALIGN_LANDMARKS,
    ALIGN_PAGE,
    ALIGN_REVIEW,
    ALIGN_UNFINISHED,
)
from recognition.data.trees.layout import Layout
from recognition.data.trees.sets import open_image_folder
from recognition.errors import InputError
from recognition.files import (
    stamp_of,
)
from recognition.inference.detector import FaceDetector
from recognition.inference.embedder import Embedder
from recognition.inference.subjects import Sighting, choose_subjects, survey
from recognition.inference.yunet import Face
from recognition.outputs import OutputFolder, check_loss

_OTHER_FACES = 6
_HAS_RECORD = "has a record"
_LISTS = (ALIGN_LANDMARKS, ALIGN_REVIEW, ALIGN_PAGE)
_ADVICE = {
    "doubtful": "These were written. Replace a wrong one, or remove its photo and align again.",
    "no face": "These were left out.",
}


@dataclass(frozen=True)
class Aligned:
    counts: Counter[str]  # aligned, of which doubtful; no face; unreadable
    done_before: int
    removed: int  # photographs that have left the album
    errors: list[str]
    spared: list[str]  # the user's files, which this job would have replaced or removed


class AlignedTree:
    """A face has its photograph's name and type. Few programs read HEIC, so that becomes JPEG."""

    def __init__(self, photos: ImageFiles, output: OutputFolder) -> None:
        self._photos, self.output, self.folder = photos, output, output.path
        self.spared: set[str] = set()
        names = partial(map, photos.image_name, range(len(photos)))
        heif = {_stem(name) for name in names() if name.lower().endswith(HEIF_SUFFIXES)}
        self._uses = Counter(stem for stem in map(_stem, names()) if stem in heif)

    def name(self, index: int) -> str:
        name = self._photos.image_name(index)
        if name.lower().endswith(HEIF_SUFFIXES):
            name = (name if self._uses[_stem(name)] > 1 else name.rpartition(".")[0]) + ".jpg"
        return name

    def path(self, index: int) -> Path:
        return self.folder / self.name(index)

    def faces(self) -> set[str]:
        """The names of those that were written."""
        return set(self.output.names) - set(_LISTS)

    def encode(self, index: int, face: Image.Image) -> bytes:
        return encode_image(face, Image.registered_extensions()[self.path(index).suffix.lower()])

    def write(self, index: int, encoded: bytes) -> None:
        if not self.output.write(self.name(index), encoded):
            self.spared.add(self.name(index))

    def remove(self, names: Iterable[str]) -> None:
        self.spared.update(name for name in names if not self.output.remove(name))


def _face_names(photo: str) -> list[str]:
    """Those that a photograph's face may have, whichever others the album holds."""
    if photo.lower().endswith(HEIF_SUFFIXES):
        return [f"{photo}.jpg", f"{photo.rpartition('.')[0]}.jpg"]
    return [photo]


def _written_earlier(folder: Path, journal: Journal) -> Iterator[str]:
    """An earlier release kept no record, but its journal has the size of each face."""
    yield from (name for name in _LISTS if (folder / name).is_file())
    for photo in list(journal.names()):
        entry = journal.get(photo)  # None if its job was killed while it wrote this face.
        for name in _face_names(photo):
            is_inside = (folder / name).resolve().is_relative_to(folder.resolve())
            size = stamp_of(folder / name)[0]
            if is_inside and size >= 0 and (entry is None or size == entry.written_bytes):
                yield name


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
        tree.output.replacing(_LISTS) as made,
        (made / ALIGN_LANDMARKS).open("w", encoding="utf-8") as points,
        # Excel reads UTF-8 only after a byte order mark.
        (made / ALIGN_REVIEW).open("w", encoding="utf-8-sig", errors="replace", newline="") as rows,
    ):
        yield (lists := Lists(photos, tree, points, rows))
        if page := lists.page():
            (made / ALIGN_PAGE).write_text(page, "utf-8")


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
    """With `embedder`, each top folder of `source`, below any wrappers, is one person's.

    Without `detector`, the images are aligned already, and are only resized and judged.
    """
    if not source.is_dir():
        raise InputError(f"{source} is not a folder. Name the folder of the photographs.")
    if destination.is_relative_to(source) or source.is_relative_to(destination):
        raise InputError(f"One of {source} and {destination} holds the other. Write elsewhere.")
    with uncached(source, destination):
        photos = open_image_folder(source)
    with OutputFolder(destination, "align").claimed() as output:
        tree = AlignedTree(photos, output)
        if not (destination / ALIGN_JOURNAL).is_file():
            output.check_free([*map(tree.name, range(len(photos))), *_LISTS])
            if not (output.is_empty or overwrite):
                raise InputError(
                    f"{destination} is not an empty folder. Write elsewhere, or beside its files "
                    "with --overwrite."
                )
        with open_journal(destination / ALIGN_JOURNAL) as journal:
            job = _Job(photos, tree, journal, detector, embedder, overwrite)
            return job.run(f"{detector and detector.digest} {model_digest}", workers)


@dataclass
class _Job:
    photos: ImageFiles
    tree: AlignedTree
    journal: Journal
    detector: FaceDetector | None
    embedder: Embedder | None
    overwrite: bool
    errors: dict[int, str] = field(default_factory=dict)
    faceless: set[str] = field(default_factory=set)  # The faces of these names are to go.

    def run(self, method: str, workers: int | None) -> Aligned:
        photos, tree, journal = self.photos, self.tree, self.journal
        if not (tree.output.names or journal.setting(_HAS_RECORD)):
            tree.output.adopt(_written_earlier(tree.folder, journal))
        known, everything = set(journal.names()), range(len(photos))
        gone = known.difference(map(photos.image_name, everything))
        new = [index for index in everything if photos.image_name(index) not in known]
        is_other_album = self._is_other_album(is_all_gone=gone == known)
        tree.output.check_free([*map(tree.name, new), *_LISTS])
        earlier_faces = tree.faces()
        outdated = earlier_faces.difference(map(tree.name, everything))
        lost = self._lost(gone, new, outdated)
        self._check_loss(lost, len(earlier_faces))

        (tree.folder / ALIGN_UNFINISHED).touch()
        tree.output.save()
        tree.remove(outdated)
        if is_other_album or journal.setting("method") != method:
            journal.outdate()
        for key, value in (("album", photos.source), ("method", method), (_HAS_RECORD, "yes")):
            journal.set(key, value)
        journal.forget(gone)
        pending = array("q", filter(self.is_pending, everything))
        self.find_faces(pending, workers)
        self._check_loss(lost | (self.faceless & earlier_faces), len(earlier_faces))
        with writing_lists(photos, tree) as lists:
            for _, indices in itertools.groupby(everything, self.person_of):
                self.choose(list(indices), lists)
        (tree.folder / ALIGN_UNFINISHED).unlink()
        done_before, errors = len(photos) - len(pending), list(self.errors.values())
        return Aligned(lists.counts, done_before, len(gone), errors, sorted(tree.spared))

    def _is_other_album(self, is_all_gone: bool) -> bool:
        """An album that has moved is gone from its old place, and still has some of its names."""
        source = self.photos.source
        earlier = self.journal.setting("album") or source
        is_other = earlier != source and (Path(earlier).exists() or is_all_gone)
        if is_other and not self.overwrite:
            raise InputError(
                f"{self.tree.folder} holds the faces of {earlier}. Write elsewhere, or replace "
                "them with --overwrite."
            )
        return is_other

    def _lost(self, gone: set[str], new: list[int], outdated: set[str]) -> set[str]:
        """The outdated faces, but for those whose photograph only has another name now."""
        new_stamps = {tuple(self._stamp(index)) for index in new}
        entries = ((photo, self.journal.get(photo)) for photo in gone)
        moved = (photo for photo, entry in entries if entry and tuple(entry.stamp) in new_stamps)
        return set(filter(self.tree.output.is_free, outdated.difference(*map(_face_names, moved))))

    def _check_loss(self, lost: set[str], total: int) -> None:
        if lost and not self.overwrite:
            check_loss(len(lost), total, self.tree.folder, min(lost))

    def person_of(self, index: int) -> str | int:
        """Without a model or a folder, each photograph stands alone."""
        folders = self._layout.folders_of(self.photos.image_name(index))
        return folders[0] if folders and self.embedder else index

    @cached_property
    def _layout(self) -> Layout:
        return Layout(map(self.photos.image_name, range(len(self.photos))))

    def is_pending(self, index: int) -> bool:
        entry = self.journal.get(self.photos.image_name(index))
        if entry is None or entry.stamp != self._stamp(index):
            return True
        has_file = stamp_of(self.tree.path(index))[0] > 0
        if not entry.found.faces:  # A face that is still there is one that a rerun was to remove.
            return has_file and self.tree.name(index) in self.tree.output.names
        return not has_file

    def find_faces(self, pending: "array[int]", workers: int | None) -> None:
        stamps = np.fromiter(map(self._stamp, pending), (np.int64, 2), len(pending))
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
                self._leave_out(index, lists)
        subjects = choose_subjects([entry.found for entry in entries.values()])
        for (index, entry), (number, doubts) in zip(entries.items(), subjects, strict=True):
            try:
                self._settle(index, entry, number)
            except InputError as error:
                self._fail(index, error)
                self._leave_out(index, lists)
            else:
                lists.add_face(index, entry.found.faces[number], doubts)

    def _leave_out(self, index: int, lists: Lists) -> None:
        if (name := self.tree.name(index)) in self.tree.output.names:
            self.tree.remove([name])
        lists.add_failure(index, self.errors.get(index))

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
            self.faceless.add(self.tree.name(index))
        self.journal.put(self.photos.image_name(index), replace(entry, written_bytes=len(encoded)))

    def _fail(self, index: int, error: InputError) -> None:
        self.errors[index] = str(error)
        self.faceless.add(self.tree.name(index))
        self.journal.expect([self.photos.image_name(index)])

    def _stamp(self, index: int) -> list[int]:
        # Without the time of the last move, which changes no pixel.
        return stamp_of(self.photos.root / self.photos.image_name(index))[:2]
