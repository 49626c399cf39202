"""Grouping faces by person, with average linkage.

Two groups join while the mean cosine between their faces is above a threshold. That mean is the
product of the groups' mean embeddings, so no matrix of all pairs is ever held.
"""

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from recognition.data.copies import linked_groups
from recognition.terminal import progress

_NEIGHBOURS = 16
_CELLS_AT_ONCE = 2**24
_LINKS_AT_ONCE = 16384
# Copies of one picture would otherwise join one at a time.
_SAME_PICTURE = 0.999
_ESTIMATE_RANGE = (0.3, 0.8)


def far_for(faces: int) -> float:
    """The rate for a pair at which one face in ten would have a false match."""
    return min(1e-4, 0.1 / faces)


def estimate_threshold(embeddings: Tensor) -> float | None:
    """From the lower cosines, which are impostors'. None if hardly any can be."""
    sample = embeddings[:: 1 + len(embeddings) // 1024]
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
    labels, is_complete = np.arange(len(embeddings)), False
    means, sizes = embeddings.clone(), torch.ones(len(embeddings))
    while not is_complete:
        links, cosines, is_complete = _nearest_links(means, threshold)
        joined = _join(means, sizes, links, cosines, threshold)
        alive, places = np.unique(joined, return_inverse=True)
        labels, means, sizes = places[labels], means[alive], sizes[alive]
    _, firsts = np.unique(labels, return_index=True)
    return np.lexsort((firsts, -sizes.numpy())).argsort()[labels]


def _nearest_links(means: Tensor, threshold: float) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each row's best links to earlier rows, their cosines, and whether no link was left out."""
    links, cosines, is_complete = [], [], True
    rows_at_once = max(1, _CELLS_AT_ONCE // len(means))
    with progress("Comparing", len(means), " faces") as bar:
        for start in range(0, len(means), rows_at_once):
            rows = means[start : start + rows_at_once]
            products = rows @ means[: start + len(rows)].T
            products[:, start:].masked_fill_(torch.ones(len(rows), len(rows)).triu() > 0, -2)
            best, columns = products.topk(min(_NEIGHBOURS, products.shape[1]))
            row, place = (best > threshold).nonzero(as_tuple=True)
            links.append(torch.stack([start + row, columns[row, place]], dim=1))
            cosines.append(best[row, place])
            is_complete &= not (place == _NEIGHBOURS - 1).any()
            bar.update(len(rows))
    return torch.cat(links).numpy(), torch.cat(cosines).numpy(), is_complete


def _join(
    means: Tensor, sizes: Tensor, links: np.ndarray, cosines: np.ndarray, threshold: float
) -> np.ndarray:
    """Join linked groups in place. Returns the row that each has become a part of.

    Two groups that are each other's best link would join sooner or later, so all such join at once.
    """
    count = len(means)
    owners = np.arange(count)
    while len(links):
        order = np.argsort(-cosines, kind="stable")
        links, cosines, ranks = links[order], cosines[order], np.arange(len(links))
        best = np.full(count, len(links))
        np.minimum.at(best, links.ravel(), ranks.repeat(2))
        is_mutual = (best[links] == ranks[:, None]).all(axis=1)
        chosen = links[is_mutual | (cosines > _SAME_PICTURE)]
        changed, local = np.unique(chosen, return_inverse=True)
        groups = linked_groups(len(changed), *local.reshape(-1, 2).T)
        keepers = changed[np.unique(groups, return_index=True)[1]]
        _pool(means, sizes, changed, torch.from_numpy(groups).long(), keepers)

        moves = np.arange(count)
        moves[changed] = keepers[groups]
        owners, is_stale = moves[owners], np.isin(links, changed).any(axis=1)
        codes = np.unique(np.sort(moves[links[is_stale]], axis=1) @ [count, 1])
        renewed = np.stack(np.divmod(codes, count), axis=1)
        renewed = renewed[renewed[:, 0] != renewed[:, 1]]
        parts = torch.from_numpy(renewed).split(_LINKS_AT_ONCE)
        new = torch.cat([(means[part[:, 0]] * means[part[:, 1]]).sum(1) for part in parts]).numpy()
        links = np.concatenate([links[~is_stale], renewed[new > threshold]])
        cosines = np.concatenate([cosines[~is_stale], new[new > threshold]])
    return owners


def _pool(
    means: Tensor, sizes: Tensor, rows: np.ndarray, groups: Tensor, keepers: np.ndarray
) -> None:
    sums = means.new_zeros(len(keepers), means.shape[1])
    sums.index_add_(0, groups, means[rows].mul_(sizes[rows, None]))
    sizes[keepers] = sizes.new_zeros(len(keepers)).index_add_(0, groups, sizes[rows])
    means[keepers] = sums.div_(sizes[keepers, None])
