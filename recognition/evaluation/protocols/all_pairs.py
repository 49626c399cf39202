"""Pair verification on every pair of a labelled set's images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recognition.data import ImageSet, open_dataset
from recognition.data.views import FacesInPhotos
from recognition.distributed import Group
from recognition.errors import InputError
from recognition.evaluation.metrics.counting import count_pairs, score_all_pairs
from recognition.evaluation.metrics.outcome import Outcome, People
from recognition.evaluation.protocols.ijb import is_ijb
from recognition.inference.embedder import Embedder
from recognition.inference.finder import FaceFinder

# Their scores are held, at about 100 bytes each.
MOST_GENUINE_PAIRS = 10_000_000
_NEEDS = (
    "--all-pairs needs labelled images: folders of identities, RecordIO or a `path label` list."
)


@dataclass(frozen=True)
class AllPairs:
    images: ImageSet
    labels: np.ndarray  # also of the photographs in which no face was found

    def run(self, embedder: Embedder, title: str) -> Outcome:
        embeddings = embedder.unit_embeddings(self.images, title)
        if isinstance(self.images, FacesInPhotos):
            found, embeddings = embeddings, torch.zeros(len(self.labels), embedder.embedding_dim)
            embeddings[torch.tensor(self.images.kept, dtype=torch.int64)] = found
        shown = f"{title}, pairs" if embedder.show_progress else None
        embeddings = embeddings.to(embedder.device)
        outcome = all_pairs_outcome(embeddings, self.labels, embedder.group, shown)
        if isinstance(self.images, FacesInPhotos):
            rejected = outcome.details["pairs"] - len(self.images) * (len(self.images) - 1) // 2
            outcome.details["undetected_pairs"] = rejected
            outcome.protocol += f" {rejected:,} pair(s) with an undetected face count as rejected."
        return outcome

    def with_faces(self, finder: FaceFinder) -> "AllPairs":
        return AllPairs(finder.faces(self.images, "Their pairs count as rejected."), self.labels)

    def unchecked_images(self) -> list[ImageSet]:
        return [self.images]


def open_all_pairs(source: str, **list_options: Any) -> AllPairs:
    """`list_options` are those of `open_dataset`."""
    path = Path(source).expanduser()
    if (path.suffix.lower() == ".bin" and path.is_file()) or is_ijb(path):
        raise InputError(f"{source} holds chosen pairs, and does not say who is who. {_NEEDS}")
    try:
        dataset = open_dataset(source, **list_options)
    except InputError as error:
        raise InputError(f"{error}\n{_NEEDS}") from error
    genuine, impostors = count_pairs(dataset.labels)
    if not genuine or not impostors:
        raise InputError(
            f"{source} gives {genuine:,} genuine and {impostors:,} impostor pairs. It takes two or "
            "more people, and people with several images."
        )
    if genuine > MOST_GENUINE_PAIRS:
        raise InputError(
            f"{source} gives {genuine:,} genuine pairs, and --all-pairs takes at most "
            f"{MOST_GENUINE_PAIRS:,}. Give fewer images of each person, or leave the option out."
        )
    return AllPairs(dataset, np.asarray(dataset.labels))


def all_pairs_outcome(
    embeddings: Tensor, labels: np.ndarray, group: Group = None, title: str | None = None
) -> Outcome:
    people = np.unique(labels, return_inverse=True)[1]
    roc, samples = score_all_pairs(embeddings, people, group, title)
    none = np.empty(0, dtype=np.int64)
    outcome = Outcome(
        f"Pair verification, all {len(roc.genuine):,} genuine and {roc.impostor_count:,} impostor "
        f"pairs of {len(labels):,} images. There are no folds, and so no accuracy.",
        none.astype(np.float32),
        none.astype(bool),
        roc,
        details={
            **dict.fromkeys(["accuracy", "accuracy_std", "threshold"]),
            "pairs": len(roc.genuine) + roc.impostor_count,
        },
        figures={"auc": roc.auc, "eer": roc.eer},
        people=People(people, none, none, "people"),
        samples=samples,
    )
    outcome.add_pair_operating_points()
    return outcome
