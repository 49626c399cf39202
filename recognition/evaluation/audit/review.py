"""A page on which to judge faces by eye. Ticking its entries makes an exclusion list."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from recognition.data import ImageSet
from recognition.data.text.exclusions import EXCLUSIONS_TITLE
from recognition.errors import InputError
from recognition.evaluation.pages import render_page

MOST_ENTRIES = 200  # in a section, which keeps the page to a few megabytes
_SIDE = 96


class Shown(NamedTuple):
    """Some pictures under one caption."""

    caption: str
    images: ImageSet
    indices: Sequence[int]


@dataclass(frozen=True)
class Entry:
    title: str
    groups: Sequence[Shown]
    line: str | None = None  # what a tick adds to the exclusion list
    is_ticked: bool = False


class Section(NamedTuple):
    title: str
    explanation: str
    entries: Sequence[Entry]


class Members:
    """The positions of each label."""

    def __init__(self, labels: np.ndarray) -> None:
        self._order = np.argsort(labels, kind="stable")
        self._starts = np.concatenate([[0], np.bincount(labels).cumsum()])

    def __getitem__(self, label: int) -> np.ndarray:
        return self._order[self._starts[label] : self._starts[label + 1]]


def review_page(title: str, sections: Sequence[Section], fixed_lines: str | None = None) -> str:
    """With `fixed_lines`, it gives an exclusion list of those and the ticked entries' lines."""
    return render_page(
        "audit/review.html",
        title=title,
        sections=sections,
        start=None if fixed_lines is None else EXCLUSIONS_TITLE + fixed_lines,
        thumbnail=_thumbnail,
        nonce=secrets.token_hex(16),
    )


def _thumbnail(images: ImageSet, index: int) -> Image.Image:
    try:
        return images.picture(index).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR)
    except InputError:
        return Image.new("RGB", (_SIDE, _SIDE), "grey")
