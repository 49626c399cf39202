"""Pair verification on every pair of a labelled set's images."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recognition.data import ImageSet, PairSet, open_dataset
from recognition.data.views import FacesInPhotos
from recognition.distributed import Group
from recognition.errors import InputError
from recognition.evaluation.metrics.counting import count_pairs, score_all_pairs
from recognition.evaluation.metrics.outcome import Outcome, People
from recognition.evaluation.metrics.sample import MOST_KEPT
from recognition.evaluation.protocols.ijb import is_ijb
from recognition.evaluation.protocols.pair_verification import PairVerification, pair_cosines
from recognition.inference.embedder import Embedder
from recognition.inference.finder import FaceFinder
from recognition.inference.neighbours import members_of
from recognition.storage import local_path

# Their scores are held, at about 100 bytes each.
MOST_GENUINE_PAIRS = 10_000_000
MOST_IMAGES_UNASKED = 30_000
_NEEDS = (
    "--all-pairs needs labelled images: folders of identities, RecordIO or a `path label` list."
)


@dataclass(frozen=True)
class AllPairs:
    images: ImageSet
    labels: np.ndarray  # also of the photographs in which no face was found

    def run(self, embedder: Embedder, title: str, enroller: Embedder | None = None) -> Outcome:
        embeddings, quality = embedder.graded_embeddings(self.images, title)
        enrolled = enroller.unit_embeddings(self.images, title) if enroller else None
        shown = f"{title}, pairs" if embedder.show_progress else None
        return self.outcome(embedder, embeddings, enrolled, quality, shown)

    def outcome(
        self,
        embedder: Embedder,
        embeddings: Tensor,
        enrolled: Tensor | None,
        quality: Tensor | None = None,
        shown: str | None = None,
    ) -> Outcome:
        kept = self.images.kept if isinstance(self.images, FacesInPhotos) else slice(None)

        def of_all(found: Tensor) -> Tensor:
            """With zeros for the faces that were not found."""
            if len(found) < len(self.labels):
                rows = torch.zeros(len(self.labels), found.shape[1])
                found = rows.index_copy_(0, torch.tensor(kept, dtype=torch.int64), found)
            return found.to(embedder.device)

        firsts = None if enrolled is None else of_all(enrolled)
        outcome = all_pairs_outcome(of_all(embeddings), self.labels, embedder.group, shown, firsts)
        if quality is not None and len(pairs := _some_genuine_pairs(self.labels[kept])):
            genuine = PairSet(self.images, pairs, np.ones(len(pairs), bool))
            outcome.add_rejects(quality.numpy(), pairs, pair_cosines(embeddings, genuine, enrolled))
        if isinstance(self.images, FacesInPhotos):
            rejected = outcome.details["pairs"] - len(self.images) * (len(self.images) - 1) // 2
            outcome.details["undetected_pairs"] = rejected
            outcome.protocol += f" {rejected:,} pair(s) with an undetected face count as rejected."
        return outcome

    def with_faces(self, finder: FaceFinder) -> "AllPairs":
        return AllPairs(finder.faces(self.images, "Their pairs count as rejected."), self.labels)

    def unchecked_images(self) -> list[ImageSet]:
        return [self.images]


@dataclass(frozen=True, kw_only=True)
class _DrawnAndAllPairs(PairVerification):
    labels: np.ndarray

    def _outcome(
        self,
        embedder: Embedder,
        embeddings: Tensor,
        enrolled: Tensor | None,
        quality: Tensor | None,
    ) -> Outcome:
        outcome = super()._outcome(embedder, embeddings, enrolled, quality)
        everything = AllPairs(self.pair_set.images, self.labels)
        outcome.over_all_pairs = everything.outcome(embedder, embeddings, enrolled)
        return outcome


def with_all_pairs(drawn: PairVerification) -> PairVerification:
    """Drawn pairs hold too few look-alikes to tell good models apart. So all are scored too."""
    if drawn.pair_set.drawn_from is None:
        return drawn
    dataset, positions = drawn.pair_set.drawn_from
    labels = np.asarray(dataset.labels)
    if len(labels) > MOST_IMAGES_UNASKED or count_pairs(labels)[0] > MOST_GENUINE_PAIRS:
        return drawn
    pairs = positions[drawn.pair_set.pairs]
    whole = replace(drawn.pair_set, images=dataset, pairs=pairs, labels=labels)
    return _DrawnAndAllPairs(whole, labels=labels)


def _some_genuine_pairs(labels: np.ndarray) -> np.ndarray:
    """(N, 2): all of them, or an even sample if they are many."""
    stride = 1 + count_pairs(labels)[0] // MOST_KEPT
    groups = members_of(np.unique(labels, return_inverse=True)[1])
    pairs = [rows[np.column_stack(np.triu_indices(len(rows), 1))] for rows in groups]
    return np.concatenate(pairs)[::stride]


def open_all_pairs(source: str, **list_options: Any) -> AllPairs:
    """`list_options` are those of `open_dataset`."""
    path = local_path(source)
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
    embeddings: Tensor,
    labels: np.ndarray,
    group: Group = None,
    title: str | None = None,
    enrolled: Tensor | None = None,
) -> Outcome:
    people = np.unique(labels, return_inverse=True)[1]
    roc, samples = score_all_pairs(embeddings, people, group, title, enrolled)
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
