"""Which of a run's identities are also among the teacher's images, under the same label."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from recognition.data import FaceDataset
from recognition.data.text.tables import whole_number
from recognition.training.start.agreement import PROBED_CLASSES, faces_agree


def same_people(
    dataset: FaceDataset,
    other: FaceDataset,
    mean_embeddings: Callable[[FaceDataset, Sequence[int]], Tensor],
) -> np.ndarray:
    """For each class of `dataset`, that person's class in `other`, or -1.

    A name stands for one person. Equal numbers, or equal places in sets with as many identities,
    do so only if the faces bear that out.
    """
    places = {_plain(name): label for label, name in enumerate(other.class_names)}
    labels = list(map(_plain, dataset.class_names))
    by_label = np.array([places.get(label, -1) for label in labels])
    by_name = np.where([isinstance(label, str) for label in labels], by_label, -1)
    guesses = [by_label] if (by_label != by_name).any() else []
    if by_name.max() < 0 and dataset.num_classes == other.num_classes:
        guesses.append(np.arange(dataset.num_classes))
    for guess in guesses:
        (guessed,) = np.nonzero(guess != by_name)
        probed = guessed[:: -(-len(guessed) // PROBED_CLASSES)]
        own = mean_embeddings(dataset, probed.tolist())
        nearest = (own @ mean_embeddings(other, guess[probed].tolist()).T).argmax(1)
        # Far from all need be right, as these are faces that the model finds hard.
        if faces_agree(nearest, share=1 / 4):
            return guess
    return by_name


def _plain(name: str) -> str | int:
    return name if (number := whole_number(name)) is None else number
