"""Whether the rates that `compare` and `identify` state hold on people who were not calibrated on.

python scripts/studies/measure_rates.py MODEL CALIBRATION_SET OTHER_SET [--people 6 12 50 500]

Both sets are aligned and labelled. Names such as family_member make relatives of those who share
the first part, if --relatives is given: no stranger is then related to anyone in the gallery.
"""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from recognition.data import FaceDataset, open_dataset
from recognition.inference.embedder import Embedder
from recognition.inference.gallery import Gallery
from recognition.inference.thresholds import Thresholds, evenly_by_person, thresholds_of_all_pairs
from recognition.models import open_model

DRAWS, ENROLLED, PHOTOS = 10, 100, 2


def drawn_thresholds(rows: Tensor, labels: np.ndarray, people: int) -> Iterator[Thresholds]:
    for draw in range(DRAWS):
        chosen = np.random.default_rng(draw).choice(labels.max() + 1, people, replace=False)
        own = np.flatnonzero(np.isin(labels, chosen))
        yield Thresholds(thresholds_of_all_pairs(rows[own], labels[own], "drawn", True), True)


def compared(thresholds: Thresholds, impostors: np.ndarray) -> tuple[float, float]:
    """The stated rate, and the share of the impostor pairs that pass."""
    found = thresholds.at(0.001)
    return found.far, float(np.mean(impostors > found.cosine))


def identified(
    thresholds: Thresholds, rows: Tensor, people: FaceDataset, kin: np.ndarray, draw: int
) -> tuple[float, float, float]:
    """The stated rate, the share of strangers who are named, and of the enrolled who are found."""
    labels, generator = np.asarray(people.labels), np.random.default_rng([1, draw])
    members = generator.choice(np.flatnonzero(np.bincount(labels) > PHOTOS), ENROLLED, False)
    own = generator.permutation(np.flatnonzero(np.isin(labels, members)))
    enrolled = own[evenly_by_person(labels[own], PHOTOS * ENROLLED)]
    gallery = Gallery(rows[enrolled], labels[enrolled], people, 0)
    found = thresholds.at(0.01 / gallery.chances)
    limits = [found.cosine + gallery.surcharge(row, thresholds) for row in range(len(enrolled))]
    cosines, nearest = (part.numpy() for part in (rows @ gallery.embeddings.T).max(dim=1))
    is_named = cosines > np.array(limits)[nearest]
    is_found = is_named & (gallery.labels[nearest] == labels)
    strangers, probes = ~np.isin(kin[labels], kin[members]), np.setdiff1d(own, enrolled)
    return found.far * gallery.chances, is_named[strangers].mean(), is_found[probes].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "calibration", "others"):
        parser.add_argument(name)
    parser.add_argument("--people", type=int, nargs="+", default=[6, 12, 50, 500])
    parser.add_argument("--relatives", action="store_true")
    arguments = parser.parse_args()
    embedder = Embedder(open_model(arguments.model).network, torch.device("cpu"))
    known, others = open_dataset(arguments.calibration), open_dataset(arguments.others)
    known_rows, rows = map(embedder.unit_embeddings, (known, others))
    kin = np.array(
        [own.split("_")[0] if arguments.relatives else own for own in others.class_names]
    )
    impostors = (rows @ rows.T).numpy()[kin[others.labels][:, None] < kin[others.labels]]
    print("compare uses no threshold whose stated rate is over 25%, and identify none over 2%.")
    print("people: percent stated, mean, worst (and found), for compare | identify")
    for people in arguments.people:
        drawn = list(drawn_thresholds(known_rows, np.asarray(known.labels), people))
        pairs = 100 * np.array([compared(own, impostors) for own in drawn])
        names = 100 * np.array(
            [identified(own, rows, others, kin, n) for n, own in enumerate(drawn)]
        )
        print(
            f"{people}: {pairs[:, 0].mean():.3g}, {pairs[:, 1].mean():.3g}, {pairs[:, 1].max():.3g}"
            f" | {names[:, 0].mean():.3g}, {names[:, 1].mean():.3g}, {names[:, 1].max():.3g}, "
            f"{names[:, 2].mean():.3g}"
        )


if __name__ == "__main__":
    main()
