"""The people in a verification set, as far as the set tells them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recognition.data import ImageSet, PairSet, open_dataset, open_pair_set
from recognition.data.formats.recordio import find_rec
from recognition.data.text.pair_lists import is_cfp_split
from recognition.data.tools.copies import linked_groups
from recognition.evaluation.protocols.ijb import is_ijb, open_ijb_images


@dataclass(frozen=True)
class People:
    images: ImageSet
    labels: np.ndarray  # per image: its place in `names`
    names: Sequence[str]


def open_people(source: str) -> People:
    path = Path(source).expanduser().absolute()
    if is_ijb(path):
        images, templates = open_ijb_images(path)
        return People(images, templates.of_image, [f"template {i}" for i in templates.ids])
    if is_cfp_split(path) or (path.is_file() and not find_rec(path)):
        return _linked_by_genuine_pairs(open_pair_set(source))
    dataset = open_dataset(source)
    return People(dataset, np.asarray(dataset.labels), dataset.class_names)


def _linked_by_genuine_pairs(pair_set: PairSet) -> People:
    """A person is the images that genuine pairs connect, named after the first of them."""
    labels = linked_groups(len(pair_set.images), *pair_set.pairs[pair_set.same].T)
    images = np.unique(labels, return_index=True)[1]
    names = [f"image {pair_set.images.image_name(int(index))}" for index in images]
    return People(pair_set.images, labels, names)
