"""Templates, as in IJB-B and IJB-C. Memory grows with their number, and not with the images'."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.data import ImageSet
from recognition.distributed import Group, all_reduce, collective_device, rank, world_size
from recognition.evaluation.metrics.outcome import Outcome, People
from recognition.evaluation.metrics.roc import FARS, Roc, rate_label
from recognition.evaluation.protocols.identification import Search, search_outcome
from recognition.inference.embedder import Embedder
from recognition.inference.finder import FaceFinder
from recognition.terminal import remark

_SCORES_PER_BLOCK = 2**23
_GATHERED_AT_ONCE = 4096
# Gathering a pair's two rows costs about as much as this many scores of a matrix product.
_GATHER_COST = 50

logger = logging.getLogger(__name__)


class Templates:
    """Which template each image belongs to, and its weight there. Arguments are per image."""

    def __init__(
        self, template_ids: np.ndarray, media_ids: np.ndarray, detector_scores: np.ndarray
    ) -> None:
        self.ids, self.of_image = np.unique(template_ids, return_inverse=True)
        media = np.unique(media_ids, return_inverse=True)[1]
        _, medium_of_image, sizes = np.unique(
            self.of_image * len(media) + media, return_inverse=True, return_counts=True
        )
        # The mean within each medium, summed over the media, is one weighted sum.
        self.weights = detector_scores.astype(np.float64) / sizes[medium_of_image]

    def pool(self, features: Iterable[tuple[int, Tensor]], embedding_dim: int) -> Tensor:
        """Unit embeddings (templates, D) from (first image, features) in any number of parts."""
        sums = torch.zeros(len(self.ids), embedding_dim, dtype=torch.float64)
        templates, weights = torch.from_numpy(self.of_image), torch.from_numpy(self.weights)
        for start, part in features:
            rows = slice(start, start + len(part))
            sums.index_add_(0, templates[rows], part * weights[rows, None])
        if len(empty := self.ids[~sums.any(dim=1).numpy()]):
            logger.warning(
                f"All images of {len(empty):,} template(s), such as {empty[0]}, have a detector "
                "score of 0. As in InsightFace, their pairs score 0."
            )
        return functional.normalize(sums).float()


@dataclass(frozen=True)
class TemplatePairs:
    first: np.ndarray  # (N,) positions among the templates
    second: np.ndarray
    same: np.ndarray


def score_template_pairs(
    embeddings: Tensor, pairs: TemplatePairs, group: Group = None, enrolled: Tensor | None = None
) -> np.ndarray:
    """Each pair's dot product, on every rank. The ranks share blocks of first templates.

    IJB pairs nearly every gallery template with every probe template, so a matrix product of the
    two is far cheaper than gathering both rows of each pair.
    """
    firsts, row_of = _used(pairs.first, len(embeddings))
    seconds, column_of = _used(pairs.second, len(embeddings))
    rows, columns = embeddings if enrolled is None else enrolled, embeddings[seconds]
    height = max(1, _SCORES_PER_BLOCK // len(seconds))
    blocks = -(-len(firsts) // height)
    # numpy sorts small integers by radix.
    block_of_pair = (row_of // height).astype(np.min_scalar_type(blocks))[pairs.first]
    order = np.argsort(block_of_pair, kind="stable")
    members = np.split(order, np.bincount(block_of_pair, minlength=blocks).cumsum()[:-1])
    scores = np.zeros(len(pairs.same), dtype=np.float32)
    for block in range(rank(group), blocks, world_size(group)):
        chosen = members[block]
        scores[chosen] = _dot_products(
            rows[firsts[block * height : (block + 1) * height]],
            columns,
            torch.from_numpy(row_of[pairs.first[chosen]] - block * height).to(columns.device),
            torch.from_numpy(column_of[pairs.second[chosen]]).to(columns.device),
        ).cpu()
    shared = torch.from_numpy(scores).to(collective_device(group))
    return all_reduce(shared, group=group).cpu().numpy()


def _used(positions: np.ndarray, count: int) -> tuple[Tensor, np.ndarray]:
    """The templates that occur, and each template's place among them."""
    occurs = np.zeros(count, dtype=bool)
    occurs[positions] = True
    return torch.from_numpy(np.flatnonzero(occurs)), (occurs.cumsum() - 1).clip(min=0)


def _dot_products(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    if _GATHER_COST * len(rows) >= len(left) * len(right):
        return (left @ right.T).take(rows * len(right) + columns)
    parts = zip(rows.split(_GATHERED_AT_ONCE), columns.split(_GATHERED_AT_ONCE), strict=True)
    return torch.cat([(left[some] * right[others]).sum(1) for some, others in parts])


@dataclass(frozen=True)
class TemplateSearch:
    """Each holds rows of (position among the templates, person)."""

    probes: np.ndarray
    galleries: Sequence[np.ndarray]

    def outcome(self, pooled: Tensor, of_gallery: Tensor) -> Outcome:
        (probes, people), trials = self.probes.T, []
        for entries, enrolled in (gallery.T for gallery in self.galleries):
            search = Search(pooled[probes], torch.tensor(people))
            search.add_gallery(of_gallery[entries], torch.tensor(enrolled))
            mated = np.isin(people, enrolled)
            trials.append((search.mate.numpy(), search.others.numpy(), mated, people))
        mate, others, mated, people = map(np.concatenate, zip(*trials, strict=True))
        sizes = [len(gallery) for gallery in self.galleries]
        protocol = (
            f"Template identification (IJB 1:N). The galleries of {sizes[0]:,} and {sizes[1]:,} "
            "are searched apart, so each probe counts twice. TPIR is the mean of the two."
        )
        outcome = search_outcome(protocol, mate, others, mated, people, min(sizes))
        apart = [search_outcome("", *trial, min(sizes)).figures for trial in trials]
        for key in list(outcome.fars):
            one, other = (figures[key] for figures in apart)
            outcome.figures[key] = None if one is None or other is None else (one + other) / 2
            if outcome.figures[key] is None:
                del outcome.fars[key]
        return outcome


@dataclass(frozen=True)
class TemplateSet:
    images: ImageSet
    templates: Templates
    trials: TemplatePairs | TemplateSearch

    def run(self, embedder: Embedder, title: str, enroller: Embedder | None = None) -> Outcome:
        def pool(by: Embedder) -> Tensor:
            return self.templates.pool(by.stream(self.images, title), by.embedding_dim)

        pooled = pool(embedder)
        enrolled = pool(enroller) if enroller else pooled
        if isinstance(self.trials, TemplateSearch):
            return self.trials.outcome(pooled, enrolled)
        firsts = enrolled.to(embedder.device) if enroller else None
        scores = score_template_pairs(
            pooled.to(embedder.device), self.trials, embedder.group, firsts
        )
        return template_outcome(scores, self.trials, len(pooled))

    def with_faces(self, finder: FaceFinder) -> "TemplateSet":
        remark(f"{self.images.source} is aligned by its own landmarks, as its protocol asks.")
        return self

    def unchecked_images(self) -> list[ImageSet]:
        return []


def template_outcome(scores: np.ndarray, pairs: TemplatePairs, templates: int) -> Outcome:
    same = pairs.same
    roc = Roc(scores, same)
    outcome = Outcome(
        f"Template verification (IJB 1:1), {templates:,} templates, {len(roc.genuine):,} genuine "
        f"and {len(roc.impostor):,} impostor pairs. Features are weighted by norm and detector "
        'score. "Nearest FAR" is the ROC point of InsightFace\'s tables, which may exceed the FAR.',
        scores,
        same,
        roc,
        details={"templates": templates, "pairs": len(same)},
        people=People.of_pairs(pairs.first, pairs.second, same),
    )
    for far in FARS:
        outcome.add_operating_point("tar_at_far", far)
    for far in FARS:
        nearest = roc.tar_nearest(far) if roc.can_measure(far) else None
        outcome.figures[f"tar_at_nearest_far_{rate_label(far)}"] = nearest
    outcome.figures |= {"auc": roc.auc, "eer": roc.eer}
    return outcome
