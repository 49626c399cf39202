"""The files that aligning an album writes: the faces, their landmarks, and what to review."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TextIO

from PIL import Image

from recognition.data.formats.folders import ALIGN_LANDMARKS, ALIGN_REVIEW, ALIGN_SHEET, ImageFiles
from recognition.data.photo import open_photo
from recognition.data.text.fields import format_rows, listed_path, spreadsheet_text
from recognition.data.tools.contact_sheet import Tile, save_tiles
from recognition.files import atomic_path
from recognition.inference.detection.face import Face

_HEIF_SUFFIXES = (".heic", ".heif")
_SHEET_COLUMNS, _SHEET_TILES = 12, 360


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
        file, kind = io.BytesIO(), Image.registered_extensions()[self.path(index).suffix.lower()]
        face.info.clear()
        face.save(file, kind, **({"quality": 95} if kind in ("JPEG", "WEBP") else {}))
        return file.getvalue()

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
            for face in {self.folder / own for own in spellings} - current:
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
