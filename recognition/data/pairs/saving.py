"""Saving a verification set as a .bin or as a pair list."""

import os
from pathlib import Path

from recognition.data.dataset import FaceDataset
from recognition.data.formats.demo import is_demo
from recognition.data.formats.folders import ImageFiles
from recognition.data.images import encode_image, reads_alike_everywhere
from recognition.data.pairs.bins import format_bin
from recognition.data.pairs.pair_set import PairSet, drawn_pair_set
from recognition.data.text.fields import format_rows, listed_path
from recognition.data.views import FilteredDataset
from recognition.errors import InputError
from recognition.files import atomic_path, write_text_atomically


def save_drawn_pairs(
    dataset: FaceDataset, destination: Path, *, count: int | None = None, seed: int = 0
) -> PairSet:
    """Draw pairs, and write a .bin if `destination` ends so, else `path1 path2 label` lines."""
    pair_set = drawn_pair_set(dataset, count, seed)
    files = dataset.whole if isinstance(dataset, FilteredDataset) else dataset
    if destination.suffix.lower() == ".bin":
        _save_bin(pair_set, destination)
    elif isinstance(files, ImageFiles) and not is_demo(dataset.source):
        _save_list(pair_set, files.root, destination)
    else:
        raise InputError(
            f"The images of {dataset.source} are not loose files, so a list cannot name them. "
            f"Write {destination.with_suffix('.bin')} instead."
        )
    return pair_set


def _save_bin(pair_set: PairSet, destination: Path) -> None:
    encoded = []
    for index in range(len(pair_set.images)):
        picture, data = pair_set.images.picture(index), pair_set.images.encoded(index)
        encoded.append(
            data if reads_alike_everywhere(data) else encode_image(picture, lossless=True)
        )
    with atomic_path(destination) as partial:
        partial.write_bytes(format_bin(encoded, pair_set.pairs, pair_set.same))


def _save_list(pair_set: PairSet, root: Path, destination: Path) -> None:
    paths = []
    for index in range(len(pair_set.images)):
        # An unreadable image should fail here, not in an evaluation.
        pair_set.images.picture(index)
        path = os.path.relpath(
            root / pair_set.images.image_name(index), destination.parent.resolve()
        )
        paths.append(listed_path(path))
    separator = "," if destination.suffix.lower() == ".csv" else "\t"
    rows = [
        (paths[first], paths[second], str(int(same)))
        for (first, second), same in zip(pair_set.pairs, pair_set.same, strict=True)
    ]
    write_text_atomically(destination, format_rows(rows, separator))
