"""Pair verification: LFW, CFP-FP, AgeDB-30, CALFW, CPLFW, RFW and sets like them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import numpy as np
import torch
from torch import Tensor

from recognition.data import ImageSet, PairSet, open_pair_set
from recognition.data.views import FacesInPhotos
from recognition.errors import InputError, about
from recognition.evaluation.metrics.outcome import Outcome, People
from recognition.evaluation.metrics.verification import (
    VerificationMetrics,
    check_pair_labels,
    verification_metrics,
)
from recognition.evaluation.protocols.ijb import is_ijb
from recognition.inference.embedder import Embedder
from recognition.inference.finder import FaceFinder
from recognition.storage import local_path

_PAIRS_AT_ONCE = 4096
_LEAST_AGREEMENT = 0.98  # Published lists have a few wrong labels.
_SWAPPED_AUC, _FEWEST_TO_TELL = 0.15, 10  # with that many pairs of each kind


def open_checked_pairs(path: str, images: str | None = None) -> PairSet:
    if is_ijb(local_path(path).absolute()):
        raise InputError(
            f"{path} is an IJB set, which has no pairs of images. Name a .bin, a pair list or "
            "folders of identities here."
        )
    pair_set = open_pair_set(path, images=images)
    with about(path):
        check_pair_labels(np.asarray(pair_set.same, dtype=bool))
    return pair_set


@dataclass(frozen=True)
class PairVerification:
    pair_set: PairSet
    people: People | None = None  # as they were before any face was lost

    def run(self, embedder: Embedder, title: str, enroller: Embedder | None = None) -> Outcome:
        embeddings, quality = embedder.graded_embeddings(self.pair_set.images, title)
        enrolled = enroller.unit_embeddings(self.pair_set.images, title) if enroller else None
        return self._outcome(embedder, embeddings, enrolled, quality)

    def _outcome(
        self,
        embedder: Embedder,
        embeddings: Tensor,
        enrolled: Tensor | None,
        quality: Tensor | None,
    ) -> Outcome:
        scores = pair_cosines(embeddings, self.pair_set, enrolled)
        check_not_swapped(scores, self.pair_set)
        metrics = verification_metrics(scores, self.pair_set.same)
        outcome = pair_outcome(metrics, self.pair_set.groups)
        outcome.people = self.people or people_in(self.pair_set)
        if quality is not None:
            genuine = metrics.same & (self.pair_set.pairs >= 0).all(axis=1)
            outcome.add_rejects(quality.numpy(), self.pair_set.pairs[genuine], scores[genuine])
        if isinstance(self.pair_set.images, FacesInPhotos):
            rejected = int((self.pair_set.pairs < 0).any(axis=1).sum())
            outcome.details["undetected_pairs"] = rejected
            outcome.protocol += f" {rejected:,} pair(s) with an undetected face count as rejected."
        return outcome

    def with_faces(self, finder: FaceFinder) -> "PairVerification":
        faces = finder.faces(self.pair_set.images, "Their pairs count as rejected.")
        places = np.full(len(self.pair_set.images), -1)
        places[faces.kept] = np.arange(len(faces))
        pairs = places[self.pair_set.pairs]
        aligned = replace(self.pair_set, images=faces, pairs=pairs, labels=None)
        return replace(self, pair_set=aligned, people=people_in(self.pair_set))

    def unchecked_images(self) -> list[ImageSet]:
        return [self.pair_set.images]


def check_not_swapped(scores: np.ndarray, pair_set: PairSet) -> None:
    """No model, however poor, ranks nearly all impostors above the genuine pairs."""
    is_found, same = (pair_set.pairs >= 0).all(axis=1), np.asarray(pair_set.same, dtype=bool)
    genuine, impostor = scores[is_found & same], np.sort(scores[is_found & ~same])
    if pair_set.labels is not None or min(len(genuine), len(impostor)) < _FEWEST_TO_TELL:
        return
    auc = impostor.searchsorted(genuine, "right").mean() / len(impostor)
    if auc < _SWAPPED_AUC:
        raise InputError(
            f"The labels of {pair_set.images.source} seem to be swapped: its AUC is {auc:.3f}, so "
            "the pairs that it calls different are the more alike. Write 1 for the same person, "
            "and 0 for different people."
        )


def people_in(pair_set: PairSet) -> People:
    """By the images' labels, or by their folders or names if these agree with the pairs."""
    (first, second), same = pair_set.pairs.T, np.asarray(pair_set.same, dtype=bool)
    if pair_set.labels is not None:
        return People.of_pairs(first, second, same, pair_set.labels)
    for labels in _possible_labels(pair_set.images):
        agree = (labels[first] == labels[second]) == same
        if min(agree[same].mean(), agree[~same].mean()) >= _LEAST_AGREEMENT:
            return People.of_pairs(first, second, same, labels)
    return People.of_pairs(first, second, same)


def _possible_labels(images: ImageSet) -> Iterator[np.ndarray]:
    paths = [PurePosixPath(images.image_name(index)) for index in range(len(images))]
    yield np.array([str(path.parent) for path in paths])
    yield np.array([path.parent.name for path in paths])
    yield np.array([path.stem.rpartition("_")[0] for path in paths])  # As in Ann_Lee_0001.jpg


def pair_outcome(metrics: VerificationMetrics, groups: Iterable[str] | None = None) -> Outcome:
    genuine, impostors = len(metrics.roc.genuine), len(metrics.roc.impostor)
    outcome = Outcome(
        f"Pair verification, {genuine:,} genuine and {impostors:,} impostor pairs. Accuracy by "
        "InsightFace's 10 folds; the other figures from one exact ROC over all pairs.",
        metrics.scores,
        metrics.same,
        metrics.roc,
        details={
            "accuracy_std": metrics.accuracy_std,
            "threshold": metrics.threshold,
            "pairs": len(metrics.same),
        },
        figures={"accuracy": metrics.accuracy, "auc": metrics.auc, "eer": metrics.eer},
        thresholds={"accuracy": metrics.threshold},
        hits={"accuracy": metrics.correct},
    )
    outcome.add_pair_operating_points()
    if groups is not None:
        labels = np.array([group or "(none)" for group in map(str, groups)])
        outcome.details["groups"] = {
            key: _error_rates_by_group(metrics, labels, threshold)
            for key, threshold in outcome.thresholds.items()
            if threshold is not None
        }
        with suppress(InputError):  # A group may be too small for folds of its own.
            outcome.details["group_accuracies"] = {
                name: verification_metrics(metrics.scores[chosen], metrics.same[chosen]).accuracy
                for name in dict.fromkeys(labels.tolist())
                for chosen in [labels == name]
            }
    return outcome


def score_pairs(embedder: Embedder, pair_set: PairSet, title: str = "Embedding") -> np.ndarray:
    return pair_cosines(embedder.unit_embeddings(pair_set.images, title), pair_set)


def pair_cosines(
    embeddings: Tensor, pair_set: PairSet, enrolled: Tensor | None = None
) -> np.ndarray:
    """It is -1, which no threshold accepts, where a face was not found.

    `enrolled` has another model's embeddings, for the first image of each pair.
    """
    parts = torch.tensor(pair_set.pairs, dtype=torch.int64).split(_PAIRS_AT_ONCE)
    firsts = embeddings if enrolled is None else enrolled
    cosines = [(firsts[part[:, 0]].double() * embeddings[part[:, 1]]).sum(1) for part in parts]
    return np.where((pair_set.pairs < 0).any(axis=1), -1, torch.cat(cosines).clamp(-1, 1).numpy())


def hardest_pairs(
    scores: np.ndarray, same: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the lowest-scoring genuine pairs, and of the highest-scoring impostors."""
    order = np.argsort(scores, kind="stable")
    genuine = same[order]
    return order[genuine][:count], order[~genuine][::-1][:count]


def _error_rates_by_group(
    metrics: VerificationMetrics, labels: np.ndarray, threshold: float
) -> dict[str, dict[str, float | None]]:
    """Each group's pair counts, FAR and FRR at one threshold. A rate over no pairs is None."""
    wrong = (metrics.scores > threshold) != metrics.same
    rates: dict[str, dict[str, float | None]] = {}
    for name in np.unique(labels):
        genuine, impostor = (wrong[(labels == name) & (metrics.same == kind)] for kind in (1, 0))
        rates[str(name)] = {
            "genuine_pairs": len(genuine),
            "impostor_pairs": len(impostor),
            "false_rejects": int(genuine.sum()),
            "false_accepts": int(impostor.sum()),
            "frr": float(genuine.mean()) if len(genuine) else None,
            "far": float(impostor.mean()) if len(impostor) else None,
        }
    return rates
