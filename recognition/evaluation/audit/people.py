"""The people in a verification set, as far as the set tells them apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recognition.data import ImageSet, PairSet, open_dataset, open_pair_set
from recognition.data.formats.recordio import find_rec
from recognition.data.text.pair_lists import is_cfp_split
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
    first = np.arange(len(pair_set.images))
    links = pair_set.pairs[pair_set.same]
    while (first[links[:, 0]] != first[links[:, 1]]).any():
        np.minimum.at(first, links, first[links].min(axis=1, keepdims=True))
        first = first[first]
    images, labels = np.unique(first, return_inverse=True)
    names = [f"image {pair_set.images.image_name(int(index))}" for index in images]
    return People(pair_set.images, labels, names)
