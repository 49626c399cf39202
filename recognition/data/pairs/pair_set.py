"""Verification sets: pairs of images, in an order whose ten contiguous folds are right."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.files import ImageFiles
from recognition.data.formats.built_in import is_demo
from recognition.data.images import find_file
from recognition.data.pairs.bins import read_bin
from recognition.data.pairs.drawing import FOLDS, draw_pairs
from recognition.data.sources import Source, is_list_file, open_dataset, resolve_source
from recognition.data.text.pair_lists import is_cfp_split, read_pair_list
from recognition.data.text.paths import Places
from recognition.data.views import ChosenImages
from recognition.distributed import balanced_shard
from recognition.errors import InputError

logger = logging.getLogger(__name__)
_OTHER_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPG", ".PNG", ".JPEG", ".bmp", ".webp")


@dataclass
class PairSet:
    images: ImageSet  # each image once
    pairs: np.ndarray  # int64 (N, 2): indices into `images`, or -1 for a face that was not found
    same: np.ndarray  # bool (N,)
    groups: Sequence[str] | None = None  # a name for each pair
    people: Collection[str] = ()  # their names, where the set tells them
    labels: np.ndarray | None = None  # each image's person, if the pairs were drawn from labels
    drawn_from: tuple[FaceDataset, np.ndarray] | None = None  # and the images' positions there

    def __len__(self) -> int:
        return len(self.same)


class _BinImages(ImageSet):
    """Kept encoded. An image is named by its first position in the file."""

    format = ".bin"

    def __init__(self, path: Path, images: list[bytes], pairs: np.ndarray) -> None:
        self.source = str(path)
        self._images = images
        self._positions = np.unique(pairs, return_index=True)[1]

    def __len__(self) -> int:
        return len(self._images)

    def image_name(self, index: int) -> str:
        return str(self._positions[index])

    def encoded(self, index: int) -> bytes:
        return self._images[index]


def open_pair_set(
    source: Source,
    *,
    images: Source | None = None,
    num_pairs: int | None = None,
    seed: int = 0,
    allow_missing: bool = False,
) -> PairSet:
    """A .bin, a pair list, or pairs drawn from folders of identities, RecordIO or "demo:test".

    `images` is the folder of a list's images, if they are not near it; `allow_missing` opens a
    list even so. `num_pairs` and `seed` apply to drawn pairs.
    """
    if not is_demo(source):
        path = resolve_source(source)
        if path.is_file() and path.suffix.lower() == ".bin":
            encoded, pairs, same = read_bin(path)
            order = fold_order(same)
            return PairSet(_BinImages(path, encoded, pairs), pairs[order], same[order])
        if is_cfp_split(path) or is_list_file(path):
            return _open_list(path, resolve_source(images) if images else None, allow_missing)
        for split in (path / "Split" / "FP", path / "Protocol" / "Split" / "FP", path / "FP"):
            if is_cfp_split(split):
                raise InputError(f"{path} holds CFP's protocols. Name one, such as {split}.")
    return drawn_pair_set(open_dataset(source), num_pairs, seed)


def drawn_pair_set(dataset: FaceDataset, count: int | None, seed: int) -> PairSet:
    pairs, same = draw_pairs(dataset.labels, dataset.source, count=count, seed=seed)
    used, renumbered = np.unique(pairs, return_inverse=True)
    images, labels = ChosenImages(dataset, used.tolist()), dataset.labels[used]
    people = {dataset.class_names[label] for label in labels.tolist()}
    return PairSet(
        images,
        renumbered.reshape(-1, 2),
        same,
        people=people,
        labels=labels,
        drawn_from=(dataset, used),
    )


def fold_order(same: np.ndarray) -> np.ndarray:
    """The order in which to take pairs: as they are, unless they are sorted by label.

    With fewer changes of label than folds, some fold would hold one class. Then genuine and
    impostor pairs are dealt evenly, each kind keeping its own order.
    """
    if len(same) < 2 * FOLDS or np.count_nonzero(same[1:] != same[:-1]) >= FOLDS:
        return np.arange(len(same))
    genuine, impostor = np.flatnonzero(same), np.flatnonzero(~same)
    order = []
    for fold in range(FOLDS):
        whole = balanced_shard(len(same), FOLDS, fold)
        genuines = balanced_shard(len(genuine), FOLDS, fold)
        order += [genuine[genuines.start : genuines.stop]]
        order += [impostor[whole.start - genuines.start : whole.stop - genuines.stop]]
    return np.concatenate(order)


def _open_list(path: Path, folder: Path | None, allow_missing: bool) -> PairSet:
    listed, reading = read_pair_list(path, folder)
    lines: dict[str, int] = {}
    for pair in listed:
        lines.setdefault(pair.first, pair.line)
        lines.setdefault(pair.second, pair.line)
    names = list(lines)
    if path.is_dir():  # CFP's paths start at its Protocol folder.
        folder = folder or path.parent.parent
    root = folder or Places(path).root(names, _find_image) or path.parent
    found = [_find_image(root, name) for name in names]
    missing = [name for name, file in zip(names, found, strict=True) if file is None]
    if missing and not allow_missing:
        raise InputError(
            f"{path}, line {lines[missing[0]]}: {root / missing[0]} does not exist. In all, "
            f"{len(missing):,} of the list's {len(names):,} images are missing. Put the list in "
            "or beside the folder of its images, or name that folder."
        )
    logger.info(f"{path}: {len(listed):,} pairs, of the images in {root}.")
    files = ImageFiles(root, [file or name for name, file in zip(names, found, strict=True)], path)
    files.format, files.reading = "pair list", reading
    number = {name: index for index, name in enumerate(names)}
    listed = [listed[i] for i in fold_order(np.array([pair.same for pair in listed]))]
    return PairSet(
        files,
        np.array([(number[pair.first], number[pair.second]) for pair in listed], np.int64),
        np.array([pair.same for pair in listed]),
        None if listed[0].group is None else [pair.group or "" for pair in listed],
        {PurePosixPath(name).parent.name for name in names},
    )


def _find_image(root: Path, name: str) -> str | None:
    return next((spelling for spelling in _spellings(name) if find_file(root / spelling)), None)


def _spellings(name: str) -> Iterator[str]:
    """Aligned copies of a set often change the file type, or add or drop the person's folder."""
    yield name
    path = PurePosixPath(name)
    person = path.stem.rpartition("_")[0]
    places = [path]
    if person and str(path.parent) in (".", person):
        places.append(PurePosixPath(path.name) if path.parent.name else person / path)
    for place in places:
        stem = str(place).removesuffix(place.suffix)
        yield from (stem + suffix for suffix in (place.suffix, *_OTHER_SUFFIXES))
