"""Grouping faces by person: groups join, the likest first, while they are alike enough.

A group is its mean embedding, so no matrix of all pairs is ever held. The product of two such means
is the mean cosine between their faces, which makes `cluster` average linkage.
"""

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from recognition.errors import InputError
from recognition.inference.neighbours import linked_groups, neighbours
from recognition.inference.thresholds import Thresholds

_NEIGHBOURS = 16
_LINKS_AT_ONCE = 512
# Copies of one picture would otherwise join one at a time.
_SAME_PICTURE = 0.999
_ESTIMATE_RANGE = (0.3, 0.8)


def far_for(faces: int) -> float:
    """The rate for a pair at which one face in ten would have a false match."""
    return min(1e-4, 0.1 / faces)


def estimate_threshold(embeddings: Tensor) -> float | None:
    """From the lower cosines, which are impostors'. None if hardly any can be."""
    sample = embeddings[:: 1 + len(embeddings) // 1024].float()
    cosines = (sample @ sample.T).numpy()
    upper = np.triu_indices(len(sample), 1)
    if len(sample) < 2:
        return _ESTIMATE_RANGE[0]
    # A face counts less the more likenesses it has, so that one person cannot fill the sample.
    weights = 1 / np.sum(cosines >= min(cosines.min() / 2 + 0.5, _SAME_PICTURE), axis=1)
    order = np.argsort(cosines[upper])
    shares = np.outer(weights, weights)[upper][order].cumsum()
    low, high = np.interp([0.02, 0.3], shares / shares[-1], cosines[upper][order])
    deviation = (high - low) / (ndtri(0.3) - ndtri(0.02))
    cosine = float(high - deviation * (ndtri(0.3) + ndtri(far_for(len(embeddings)))))
    return float(np.clip(cosine, *_ESTIMATE_RANGE)) if high < _ESTIMATE_RANGE[0] else None


def cluster(embeddings: Tensor, threshold: float) -> np.ndarray:
    """A label for each unit row. Larger groups have lower labels."""
    groups = Groups(embeddings.to(torch.float32, copy=True), torch.ones(len(embeddings), 1))
    labels = groups.join(threshold)
    _, firsts, sizes = np.unique(labels, return_index=True, return_counts=True)
    return np.lexsort((firsts, -sizes)).argsort()[labels]


class Groups:
    """Each has a mean, and `tallies` that add up as groups join. The first tally is its size."""

    def __init__(self, means: Tensor, tallies: Tensor) -> None:
        self.means, self.tallies, self.lengths = means, tallies, means.norm(dim=1)

    def likeness(self, links: Tensor, products: Tensor) -> Tensor:
        """For (N, 2) groups, from the products of their means."""
        return products

    def join(self, threshold: float) -> np.ndarray:
        """Returns each former group's place among those that remain.

        For each of these, `nearest_refused` then has the likest other group, and its likeness.
        """
        labels = np.arange(len(self.means))
        while True:
            cosines, others = neighbours(self.means, self.means, _NEIGHBOURS + 1)
            rows = torch.arange(len(others)).repeat_interleave(_NEIGHBOURS + 1)
            links = torch.stack([rows, others.flatten()], dim=1)
            scores = self.likeness(links, cosines.flatten() * self.lengths[links].prod(dim=1))
            scores[(rows == links[:, 1]) | cosines.flatten().isinf()] = -torch.inf
            if not (is_linked := scores > threshold).any():
                best, columns = scores.view(others.shape).max(dim=1)
                self.nearest_refused = others[range(len(others)), columns], best
                return labels
            owners = self._follow(links[is_linked].numpy(), scores[is_linked].numpy(), threshold)
            alive, places = np.unique(owners, return_inverse=True)
            labels, self.means = places[labels], self.means[alive]
            self.tallies, self.lengths = self.tallies[alive], self.lengths[alive]

    def _follow(self, links: np.ndarray, scores: np.ndarray, threshold: float) -> np.ndarray:
        """Join linked groups in place. Returns the row that each has become a part of.

        Two groups that are each other's best link would join sooner or later, so all such join at
        once.
        """
        count = len(self.means)
        owners = np.arange(count)
        links, firsts = _distinct(links, count)
        scores = scores[firsts]
        while len(links):
            order = np.argsort(-scores, kind="stable")
            links, scores, ranks = links[order], scores[order], np.arange(len(links))
            best = np.full(count, len(links))
            np.minimum.at(best, links.ravel(), ranks.repeat(2))
            is_mutual = (best[links] == ranks[:, None]).all(axis=1)
            changed, local = np.unique(
                links[is_mutual | (scores > _SAME_PICTURE)], return_inverse=True
            )
            groups = linked_groups(len(changed), *local.reshape(-1, 2).T)
            keepers = changed[np.unique(groups, return_index=True)[1]]
            moves = np.arange(count)
            moves[changed] = keepers[groups]
            self._pool(changed[moves[changed] != changed], moves)

            owners, is_stale = moves[owners], np.isin(links, changed, kind="table").any(axis=1)
            renewed = torch.from_numpy(_distinct(moves[links[is_stale]], count)[0])
            products = [self.means[part].prod(1).sum(1) for part in renewed.split(_LINKS_AT_ONCE)]
            new = self.likeness(renewed, torch.cat(products)).numpy()
            links = np.concatenate([links[~is_stale], renewed.numpy()[new > threshold]])
            scores = np.concatenate([scores[~is_stale], new[new > threshold]])
        return owners

    def _pool(self, leavers: np.ndarray, moves: np.ndarray) -> None:
        for rows in torch.from_numpy(leavers).split(_LINKS_AT_ONCE):
            keepers, places = torch.from_numpy(moves[rows.numpy()]).unique(return_inverse=True)
            sums = self.means[keepers] * self.tallies[keepers, :1]
            sums.index_add_(0, places, self.means[rows] * self.tallies[rows, :1])
            self.tallies.index_add_(0, keepers[places], self.tallies[rows])
            self.means[keepers] = sums.div_(self.tallies[keepers, :1])
            self.lengths[keepers] = sums.norm(dim=1)


def _distinct(links: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each link between two groups once, and where it first stood."""
    codes = np.sort(links, axis=1) @ [count, 1]
    firsts = np.unique(codes, return_index=True)[1]
    firsts = firsts[links[firsts, 0] != links[firsts, 1]]
    return links[firsts], firsts


def threshold_for(embeddings: Tensor, stored: Thresholds, source: str) -> tuple[float, str]:
    """The cosine above which these faces' groups should join, and what that rests on."""
    far = far_for(len(embeddings))
    found = stored.at(far) if stored else None
    if found and found.far <= far and found.people:
        return found.cosine, f"for a FAR of {far:.1e}, measured on {found.set}"
    if (estimate := estimate_threshold(embeddings)) is not None:
        return estimate, "estimated from these faces, as the model stores none for them"
    if found:
        return found.cosine, f"the highest that was measured on {found.set}"
    raise InputError(
        f"The faces in {source} are too alike to show how alike two people are. They may all be "
        "one person's. To group them all the same, give --threshold COSINE."
    )
