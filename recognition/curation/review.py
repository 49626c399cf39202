"""Faces to judge by eye: a page whose ticks make a file, and contact sheets."""

import base64
import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from recognition.data import ImageSet
from recognition.data.dataset import FaceDataset
from recognition.data.images import ALIGNED_SIZE
from recognition.data.pairs.pair_set import PairSet
from recognition.errors import InputError
from recognition.evaluation.report.page import render_page
from recognition.files import atomic_path

MOST_ENTRIES = 200  # in a section, which keeps the page to a few megabytes
_SIDE = 96
SHEET_SUFFIXES = (".png", ".jpg", ".jpeg")
_ROWS, _COLUMNS, _CAPTION_HEIGHT = 10, 10, 16
_Cell = tuple[int, str]  # an image and its caption


class Shown(NamedTuple):
    """Some pictures under one caption."""

    caption: str
    images: ImageSet
    indices: Sequence[int]
    moves: Sequence[str] = ()  # for each, the start of a line that a typed name completes


@dataclass(frozen=True)
class Entry:
    title: str
    groups: Sequence[Shown]
    line: str | None = None  # what a tick adds to the page's file
    is_ticked: bool = False


class Section(NamedTuple):
    title: str
    explanation: str
    entries: Sequence[Entry]


class Ticks(NamedTuple):
    """The file that a page saves: `start`, and then the lines of the ticked entries."""

    file: str
    start: str
    advice: str
    names: Sequence[str] = ()  # suggested where one can be typed


def review_page(title: str, sections: Sequence[Section], ticks: Ticks | None = None) -> str:
    values = {"title": title, "sections": sections, "ticks": ticks, "thumbnail": _thumbnail}
    page = render_page("curation/review.html", **values)
    # The page's policy lets only this script run.
    script = page.rpartition("<script>")[2].partition("</script>")[0]
    return page.replace(
        "DIGEST", base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(), 1
    )


def _thumbnail(images: ImageSet, index: int) -> Image.Image:
    try:
        return images.picture(index).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    except InputError:
        return Image.new("RGB", (_SIDE, _SIDE), "grey")


def save_contact_sheet(data: FaceDataset | PairSet, path: Path) -> None:
    """A row for each of ten identities; or rows of genuine and of impostor pairs."""
    images = data.images if isinstance(data, PairSet) else data
    rows = _pair_rows(data) if isinstance(data, PairSet) else _identity_rows(data)
    width, height = ALIGNED_SIZE, ALIGNED_SIZE + _CAPTION_HEIGHT
    sheet = Image.new("RGB", (max(map(len, rows)) * width, len(rows) * height), "white")
    for row, cells in enumerate(rows):
        for column, (index, caption) in enumerate(cells):
            tile = Image.new("RGB", (width, height), "white")
            pen = ImageDraw.Draw(tile)
            try:
                tile.paste(images.photo(index).thumbnail(ALIGNED_SIZE))
            except InputError:
                pen.text((28, 50), "unreadable", "red")
            # The built-in font has few letters beyond ASCII.
            pen.text((2, width + 1), caption[:40].encode("ascii", "replace").decode(), "black")
            sheet.paste(tile, (column * width, row * height))
    with atomic_path(path) as unfinished:
        sheet.save(unfinished)


def _some(values: np.ndarray, count: int) -> list[int]:
    chosen = random.Random(0).sample(range(len(values)), min(count, len(values)))
    return values[sorted(chosen)].tolist()


def _identity_rows(dataset: FaceDataset) -> list[list[_Cell]]:
    return [
        [
            (index, dataset.class_names[label])
            for index in _some(np.flatnonzero(dataset.labels == label), _COLUMNS)
        ]
        for label in _some(np.arange(dataset.num_classes), _ROWS)
    ]


def _pair_rows(pair_set: PairSet) -> list[list[_Cell]]:
    rows = []
    for same, caption in ((True, "same"), (False, "different")):
        chosen = _some(np.flatnonzero(pair_set.same == same), _ROWS * _COLUMNS // 4)
        cells = [(int(i), f"{n}: {caption}") for n in chosen for i in pair_set.pairs[n]]
        rows += [cells[start : start + _COLUMNS] for start in range(0, len(cells), _COLUMNS)]
    return rows
