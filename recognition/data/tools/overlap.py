"""Whether a verification set would test a model on what it was trained on."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from recognition.data.dataset import FaceDataset
from recognition.data.index.names import composed
from recognition.data.pairs.pair_set import PairSet
from recognition.data.tools.copies import copy_groups, thumbnails
from recognition.data.views import ChosenImages

MOST_COMPARED_IMAGES = 20_000
_ADVICE = "Its figures will be too good. `recognition data split` divides a set by person."


def overlaps(training: FaceDataset, sets: Mapping[str, PairSet]) -> Iterator[str]:
    """A warning for each set that shares named people, and for each that shares images."""
    for name, pair_set in sets.items():
        people = {_plain(person): person for person in pair_set.people if _is_name(person)}
        shared = people.keys() & map(_plain, training.class_names) if people else ()
        if shared:
            yield (
                f"{len(shared):,} of the {len(people):,} people in {name}, such as "
                f"{people[min(shared)]!r}, have the name of a training identity. {_ADVICE}"
            )
    if not sets:
        return
    sample = ChosenImages(
        training, range(0, len(training), -(-len(training) // MOST_COMPARED_IMAGES))
    )
    trained = thumbnails(sample)
    for name, pair_set in sets.items():
        groups = copy_groups(np.concatenate([trained, thumbnails(pair_set.images)]))
        (copies,) = np.nonzero(np.isin(groups[len(sample) :], groups[: len(sample)]))
        if len(copies):
            original = int(np.argmax(groups == groups[len(sample) + copies[0]]))
            yield (
                f"{'At least ' * (len(sample) < len(training))}{len(copies):,} of the "
                f"{len(pair_set.images):,} images in {name} are in the training set too, such as "
                f"{sample.origin(original)!r}. {_ADVICE}"
            )


def _is_name(label: str) -> bool:
    """A number means a person only within its own set."""
    return any(map(str.isalpha, label))


def _plain(name: str) -> str:
    """Without a mix's prefix, and whatever the case and the marks between words."""
    return re.sub(r"^[0-9]+:|[ _-]", "", composed(name).casefold())
