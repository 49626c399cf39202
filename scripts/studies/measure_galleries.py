"""How `identify` does with no calibration, on ten draws of each size of gallery.

python scripts/studies/measure_galleries.py MODEL SET [--people 5 20 80] [--photos 2]

The set is aligned and labelled. Everybody who is not enrolled is a stranger, relatives included.
"""

import argparse

import numpy as np
import torch
from torch import Tensor

from recognition.data import FaceDataset, open_dataset
from recognition.inference.embedder import Embedder
from recognition.inference.gallery import Gallery
from recognition.inference.thresholds import Thresholds
from recognition.inference.verdicts import limit_for_gallery
from recognition.models import open_model

DRAWS = 10


def named_and_found(
    rows: Tensor, dataset: FaceDataset, people: int, photos: int, draw: int
) -> tuple[float, float]:
    """The shares of the strangers' faces that get a name, and of the others' that get their own."""
    labels, generator = np.asarray(dataset.labels), np.random.default_rng(draw)
    members = generator.choice(np.flatnonzero(np.bincount(labels) > photos), people, replace=False)
    enrolled = np.concatenate(
        [generator.permutation(np.flatnonzero(labels == person))[:photos] for person in members]
    )
    gallery = Gallery(rows[enrolled], labels[enrolled], dataset, 0)
    limit = limit_for_gallery(gallery, Thresholds([], mirror=True), None, mirror=True)
    cosines, nearest = (part.numpy() for part in (rows @ gallery.embeddings.T).max(dim=1))
    is_named, is_member = cosines > limit.cosine, np.isin(labels, members)
    is_found = is_named & (gallery.labels[nearest] == labels)
    probes = np.setdiff1d(np.flatnonzero(is_member), enrolled)
    return is_named[~is_member].mean(), is_found[probes].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("set")
    parser.add_argument("--people", type=int, nargs="+", default=[5, 20, 80])
    parser.add_argument("--photos", type=int, nargs="+", default=[2], help="of each person")
    arguments = parser.parse_args()
    dataset = open_dataset(arguments.set)
    network = open_model(arguments.model).tried_on(dataset).network
    rows = Embedder(network, torch.device("cpu")).unit_embeddings(dataset)
    print(
        "people, photographs: percent of strangers named (mean, worst), and of the enrolled found"
    )
    for photos in arguments.photos:
        for people in arguments.people:
            draws = [named_and_found(rows, dataset, people, photos, draw) for draw in range(DRAWS)]
            named, found = 100 * np.array(draws).T
            print(f"{people}, {photos}: {named.mean():.2f}, {named.max():.2f}, {found.mean():.1f}")


if __name__ == "__main__":
    main()
