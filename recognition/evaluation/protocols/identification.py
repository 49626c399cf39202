"""Identification: searching a gallery for each probe. The gallery is never held in memory."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.data import ImageSet, open_dataset
from recognition.data.index.names import spelling_doubt
from recognition.data.views import FacesInPhotos
from recognition.distributed import balanced_shard, gather_rows, rank, world_size
from recognition.errors import InputError
from recognition.evaluation.metrics.outcome import Outcome, People
from recognition.evaluation.metrics.roc import Roc
from recognition.inference.embedder import Embedder
from recognition.inference.finder import FaceFinder
from recognition.inference.stored import StoredFaces, open_stored

RANKS = (1, 5, 10, 20)
FPIRS = (1e-1, 1e-2, 1e-3)
_NO_SCORE = -2.0  # Below any cosine.
_PROBES_AT_ONCE = 4096
_SAME_IMAGE = 1 - 1e-5

logger = logging.getLogger(__name__)


class Search:
    """For each probe, its score with its own identity and with the nearest other identities.

    An identity's score is that of its best image. A probe of label -1 is not in the gallery.
    """

    def __init__(self, probes: Tensor, labels: Tensor) -> None:
        self.probes, self.labels = probes, labels
        self.mate = probes.new_full((len(probes),), _NO_SCORE)
        self.others = probes.new_full((len(probes), max(RANKS)), _NO_SCORE)
        self._other_labels = torch.full_like(self.others, -1, dtype=torch.int64)

    def add_gallery(self, embeddings: Tensor, labels: Tensor, places: Tensor | None = None) -> None:
        """Take in some unit embeddings (N, D) with their identities (N,), in any order.

        With their `places` in the gallery, each image is a candidate of its own.
        """
        identities, columns = (labels if places is None else places).unique(return_inverse=True)
        people = torch.empty_like(identities).scatter_(0, columns, labels)
        for start in range(0, len(self.probes), _PROBES_AT_ONCE):
            rows = slice(start, start + _PROBES_AT_ONCE)
            by_image = self.probes[rows] @ embeddings.T
            scores = by_image.new_full((len(by_image), len(identities)), _NO_SCORE)
            scores.scatter_reduce_(1, columns.expand_as(by_image), by_image, "amax")
            is_mate = self.labels[rows, None] == people
            self.mate[rows] = self.mate[rows].maximum(scores.where(is_mate, _NO_SCORE).amax(1))
            scores.masked_fill_(is_mate, _NO_SCORE)
            best, nearest = scores.topk(min(max(RANKS), len(identities)))
            self._merge(rows, best, identities[nearest])

    def _merge(self, rows: slice, scores: Tensor, labels: Tensor) -> None:
        scores, order = torch.cat([self.others[rows], scores], 1).sort(descending=True)
        labels = torch.cat([self._other_labels[rows], labels], 1).gather(1, order)
        # An identity that came before counts once, with its higher score.
        repeated = (labels[:, :, None] == labels[:, None, :]).tril(-1).any(2)
        self.others[rows], order = scores.masked_fill(repeated, _NO_SCORE).topk(max(RANKS))
        self._other_labels[rows] = labels.gather(1, order)


@dataclass(frozen=True)
class Identification:
    """Labels number the gallery's identities; a probe of anyone else has -1.

    After those of `probes`, `probe_labels` has the labels of the probes whose face was not found.
    """

    gallery: ImageSet | StoredFaces
    gallery_labels: np.ndarray
    probes: ImageSet
    probe_labels: np.ndarray
    probe_people: np.ndarray  # like `probe_labels`, but it also tells strangers apart
    by_image: bool = False  # rank images, as TinyFace does, and not identities

    def with_faces(self, finder: FaceFinder) -> "Identification":
        gallery, enrolled = self.gallery, self.gallery_labels
        if not isinstance(gallery, StoredFaces):
            gallery = finder.faces(gallery, "They are not enrolled.")
            enrolled = enrolled[gallery.kept]
        probes = finder.faces(self.probes, "They count as rejected.")
        order = np.concatenate([probes.kept, np.delete(range(len(self.probes)), probes.kept)])
        labels, people = self.probe_labels[order], self.probe_people[order]
        return Identification(gallery, enrolled, probes, labels, people, self.by_image)

    def unchecked_images(self) -> list[ImageSet]:
        return [part for part in (self.gallery, self.probes) if isinstance(part, ImageSet)]

    def run(self, embedder: Embedder, title: str, enroller: Embedder | None = None) -> Outcome:
        group, device = embedder.group, embedder.device
        shard = balanced_shard(len(self.probes), world_size(group), rank(group))
        local = slice(shard.start, shard.stop)
        search = Search(
            embedder.unit_embeddings(self.probes, f"{title}, probes", keep=shard).to(device),
            torch.tensor(self.probe_labels[local], dtype=torch.int64, device=device),
        )
        if isinstance(self.gallery, StoredFaces):
            parts = self.gallery.stream()
        else:
            parts = (enroller or embedder).stream(self.gallery, f"{title}, gallery")
        for start, features in parts:
            labels = torch.tensor(self.gallery_labels[start : start + len(features)])
            embeddings = functional.normalize(features.double()).float()
            places = start + torch.arange(len(labels), device=device) if self.by_image else None
            search.add_gallery(embeddings.to(device), labels.to(device, torch.int64), places)
        mate_scores, other_scores = (
            torch.cat(gather_rows(scores.cpu(), group)).numpy()
            for scores in (search.mate, search.others)
        )
        outcome = self._outcome(mate_scores, other_scores)
        if repeated := int(np.count_nonzero(mate_scores > _SAME_IMAGE)):
            outcome.details["probes_in_the_gallery"] = repeated
            outcome.protocol += (
                f" {repeated:,} probe(s) have the embedding of a gallery image, which inflates "
                "every figure: keep each image in only one of the two sets."
            )
        return outcome

    def _outcome(self, mate: np.ndarray, others: np.ndarray) -> Outcome:
        undetected, identities = len(self.probe_labels) - len(mate), len(set(self.gallery_labels))
        outcome = search_outcome(
            f"Identification, {len(self.gallery):,} gallery images, each ranked on its own."
            if self.by_image
            else f"Identification, {len(self.gallery):,} gallery images of {identities:,} "
            "identities. An identity scores as its best image.",
            np.pad(mate, (0, undetected), constant_values=_NO_SCORE),
            np.pad(others, ((0, undetected), (0, 0)), constant_values=_NO_SCORE),
            self.probe_labels >= 0,
            self.probe_people,
            len(self.gallery) if self.by_image else identities,
        )
        outcome.details["gallery_identities"] = identities
        if isinstance(self.probes, FacesInPhotos):
            outcome.details["undetected_probes"] = undetected
            outcome.protocol += (
                f" {undetected:,} probe(s) with an undetected face count as rejected."
            )
        return outcome


def search_outcome(
    protocol: str,
    mate: np.ndarray,
    others: np.ndarray,
    mated: np.ndarray,
    people: np.ndarray,
    candidates: int,
) -> Outcome:
    """From a `Search`'s scores, whether each probe is in the gallery, and whom it shows."""
    # A tie counts against the probe, or a model that gives one embedding would be perfect.
    ranks = 1 + (others >= mate[:, None]).sum(axis=1)
    scores = np.where(mated, np.where(ranks == 1, mate, _NO_SCORE), others[:, 0])
    mated_count = int(mated.sum())
    outcome = Outcome(
        f"{protocol} {mated_count:,} probes in the gallery and {len(mated) - mated_count:,} not. "
        "TPIR counts probes right at rank 1 and above the threshold.",
        scores,
        mated,
        Roc(scores, mated),
        details={"mated_probes": mated_count, "non_mated_probes": len(mated) - mated_count},
        people=People.of_probes(people),
    )
    for k in RANKS:
        # With no more candidates than k, every probe would be within rank k.
        outcome.figures[f"rank_{k}"] = None
        if k < candidates:
            outcome.hits[f"rank_{k}"] = ranks[mated] <= k
            outcome.figures[f"rank_{k}"] = float(np.mean(ranks[mated] <= k))
    for fpir in FPIRS:
        outcome.add_operating_point("tpir_at_fpir", fpir)
    return outcome


def open_identification(gallery_path: str, probes_path: str, **lists: Any) -> Identification:
    """Each is a list of labelled images, a folder of identities or RecordIO. Names must match.

    The gallery may also be stored embeddings.
    `lists` has the `images`, `path_column` and `label_column` of `open_dataset`, for both.
    """
    gallery = open_stored(gallery_path) or open_dataset(gallery_path, **lists)
    probes = open_dataset(probes_path, **lists)
    known = {str(name): label for label, name in enumerate(gallery.class_names)}
    if len(known) < 2:
        raise InputError(f"{gallery_path} holds one identity. A gallery needs two or more.")
    in_gallery = np.array([known.get(str(name), -1) for name in probes.class_names])
    if (in_gallery < 0).all():
        raise InputError(
            f"No identity of {probes_path} (such as {probes.class_names[0]!r}) is in "
            f"{gallery_path} (such as {gallery.class_names[0]!r}). Use the same labels in both."
        )
    if doubt := spelling_doubt(list(dict.fromkeys([*known, *map(str, probes.class_names)]))):
        logger.warning(f"Check the labels in {gallery_path} and {probes_path}: {doubt}.")
    people = np.asarray(probes.labels)
    return Identification(gallery, np.asarray(gallery.labels), probes, in_gallery[people], people)
