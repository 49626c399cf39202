"""Dividing a set by person into training, validation and test sets."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from recognition.data.dataset import FaceDataset
from recognition.data.pairs.drawing import draw_pairs
from recognition.data.tools.copies import copy_groups, linked_groups, thumbnails
from recognition.data.tools.pack import Packed, pack
from recognition.data.views import FilteredDataset
from recognition.errors import InputError
from recognition.files import atomic_path, check_new_folder
from recognition.seeding import derive_seed

logger = logging.getLogger(__name__)


def split(
    dataset: FaceDataset,
    destination: Path,
    shares: Mapping[str, float],
    seed: int = 0,
    workers: int | None = None,
) -> dict[str, Packed]:
    """Pack `destination`/NAME for each share of the people above 0, and the rest as train."""
    check_new_folder(destination)
    counts = {name: max(2, round(own * dataset.num_classes)) for name, own in shares.items() if own}
    rows = thumbnails(dataset, workers)
    if not rows.any():
        raise InputError(f"No image of {dataset.source} is readable. Run `recognition data check`.")
    if not (is_readable := rows.max(axis=1) > 0).all():
        logger.warning(
            f"{np.count_nonzero(~is_readable):,} unreadable or black image(s) are left out, such "
            f"as {dataset.describe(int(is_readable.argmin()))}."
        )
        dataset, rows = FilteredDataset(dataset, is_readable), rows[is_readable]
    sides = _deal(dataset, _linked_people(dataset, copy_groups(rows)), counts, seed)
    packed = {}
    with atomic_path(destination) as folder:
        for number, name in enumerate(["train", *counts]):
            part = FilteredDataset(dataset, (sides == number)[dataset.labels])
            if number:
                try:
                    draw_pairs(part.labels, str(destination / name))
                except InputError as error:
                    logger.warning(f"{error} Raise --{name}.")
            packed[name] = pack(part, folder / name, workers=workers)
    return packed


def _linked_people(dataset: FaceDataset, copies: np.ndarray) -> np.ndarray:
    """For each identity, a number that it shares with those that have a copy of its pictures."""
    order = np.argsort(copies, kind="stable")
    labels, is_copy = np.asarray(dataset.labels)[order], np.diff(copies[order]) == 0
    groups = linked_groups(dataset.num_classes, labels[:-1][is_copy], labels[1:][is_copy])
    if len(linked := np.flatnonzero(np.bincount(groups)[groups] > 1)):
        first, second = np.flatnonzero(groups == groups[linked[0]])[:2].tolist()
        logger.warning(
            f"{len(linked):,} identities share a picture with another, such as "
            f"{dataset.class_names[first]!r} and {dataset.class_names[second]!r}. Those stay on "
            "one side. They may be one person."
        )
    return groups


def _deal(
    dataset: FaceDataset, groups: np.ndarray, counts: Mapping[str, int], seed: int
) -> np.ndarray:
    """Each identity's side: 0 for training, and then those of `counts`.

    The order goes by a hash of the names, so that few people change sides when the set grows.
    """
    hashes = [derive_seed(seed, f"split {name!a}") for name in dataset.class_names]
    sizes, order = np.bincount(groups), np.argsort(hashes, kind="stable")
    waiting = list(dict.fromkeys(groups[order].tolist()))
    sides = np.zeros(len(sizes), np.int64)
    for number, missing in enumerate(counts.values(), start=1):
        # From opposite ends, so that one's share does not move the other's people.
        for group in waiting if number == 1 else reversed(waiting):
            if not sides[group] and sizes[group] <= missing:
                sides[group], missing = number, missing - sizes[group]
    if np.bincount(sides[groups], minlength=1 + len(counts)).min() < 2:
        raise InputError(
            f"{dataset.source} has {dataset.num_classes:,} identities, in {len(sizes):,} group(s) "
            "that share no picture. That is too few for these shares, as each side needs two. "
            "Add people, or lower --validation or --test."
        )
    return sides[groups]
