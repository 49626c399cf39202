"""Dividing a set by person into training, validation and test sets."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recognition.curation.pack import Packed, write_packed
from recognition.data.dataset import FaceDataset
from recognition.data.index.names import composed
from recognition.data.pairs.drawing import draw_pairs
from recognition.data.views import FilteredDataset
from recognition.distributed import derive_seed
from recognition.errors import InputError
from recognition.inference.copies import copy_groups, thumbnails
from recognition.inference.neighbours import linked_groups
from recognition.outputs import replacing_folder

logger = logging.getLogger(__name__)
FEWEST_TO_CALIBRATE = 12
_SIDES = ("train", "validation", "test")


def split(
    dataset: FaceDataset,
    destination: Path,
    validation: float,
    test: float,
    seed: int = 0,
    workers: int | None = None,
) -> dict[str, Packed]:
    """Pack a folder in `destination` for each share of the people above 0, and train."""
    rows = thumbnails(dataset, workers)
    if not rows.any():
        raise InputError(
            f"No image of {dataset.source} is readable. `recognition data check SET` says why."
        )
    if not (is_readable := rows.max(axis=1) > 0).all():
        logger.warning(
            f"{np.count_nonzero(~is_readable):,} unreadable or black image(s) are left out, such "
            f"as {dataset.describe(int(is_readable.argmin()))}."
        )
        dataset, rows = FilteredDataset(dataset, is_readable), rows[is_readable]
    groups = _linked_people(dataset, copy_groups(rows))
    wanted = np.flatnonzero([1, validation, test])

    def is_enough(seed: int) -> bool:
        sides = _deal(dataset.class_names, groups, validation, test, seed)
        return np.bincount(sides, minlength=len(_SIDES))[wanted].min() >= 2

    if not is_enough(seed):
        seeds = range(100 if dataset.num_classes < 1000 else 0)
        other = next((f" With --seed {good} it has." for good in filter(is_enough, seeds)), "")
        raise InputError(
            f"{dataset.source} has {dataset.num_classes:,} identities, too few for these shares: "
            f"not every side has two.{other} Add people, or change --validation or --test."
        )
    sides, packed = _deal(dataset.class_names, groups, validation, test, seed), {}
    for number in wanted[1:]:
        labels = FilteredDataset(dataset, (sides == number)[dataset.labels]).labels
        try:
            draw_pairs(labels, str(destination / _SIDES[number]))
        except InputError as error:
            logger.warning(
                f"{error} So neither training nor `evaluate` can use it. Raise --{_SIDES[number]}."
            )
    with replacing_folder(destination, "split") as folder:
        for number, name in ((side, _SIDES[side]) for side in wanted):
            part = FilteredDataset(dataset, (sides == number)[dataset.labels])
            if number:
                _warn_if_small(part, name, destination)
            packed[name] = write_packed(part, folder / name, destination / name, workers=workers)
    return packed


def _warn_if_small(part: FaceDataset, name: str, destination: Path) -> None:
    if name == "validation" and part.num_classes < FEWEST_TO_CALIBRATE:
        logger.warning(
            f"{destination / name} has only {part.num_classes} people. That will do for watching a "
            f"run, but a threshold with a FAR of 0.05 needs {FEWEST_TO_CALIBRATE}. For more, add "
            "people, or split again with a higher --validation and --overwrite."
        )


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
    names: Sequence[str], groups: np.ndarray, validation: float, test: float, seed: int
) -> np.ndarray:
    """Each identity's side. It goes by a hash of the name alone, so no newcomer can move it.

    Linked people take the earliest of their sides, so that nobody who was trained on is tested.
    """
    draws = np.array([derive_seed(seed, f"split {composed(name)!a}") for name in names]) / 2**63
    alone = np.select([draws < test, draws >= 1 - validation], [2, 1], 0)
    sides = np.full(groups.max() + 1, 2)
    np.minimum.at(sides, groups, alone)
    return sides[groups]
