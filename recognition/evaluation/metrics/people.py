"""Whom each trial shows. Trials that share a person are not independent."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class People:
    """A trial compares two items: images or templates. A probe is both items of its trial."""

    of_item: np.ndarray  # numbered from 0
    first: np.ndarray  # each trial's items
    second: np.ndarray
    resampled: str  # "people", "inferred people", or "pairs" if each trial stands alone

    @staticmethod
    def of_probes(labels: np.ndarray) -> "People":
        probes = np.arange(len(labels))
        return People(np.unique(labels, return_inverse=True)[1], probes, probes, "people")

    @staticmethod
    def unknown(trials: int) -> "People":
        each = np.arange(trials)
        return People(each, each, each, "pairs")

    @staticmethod
    def of_pairs(
        first: np.ndarray, second: np.ndarray, same: np.ndarray, labels: np.ndarray | None = None
    ) -> "People":
        """Items are one person if they have one label, or if genuine pairs link them."""
        items = np.arange(max(first.max(), second.max()) + 1) if labels is None else labels
        start = np.unique(items, return_inverse=True)[1]
        of_item = _components(start[first[same]], start[second[same]], start.max() + 1)[start]
        if labels is not None:
            return People(of_item, first, second, "people")
        if len(same) <= len(of_item):
            one, other = of_item[first], of_item[second]
            if np.bincount(np.concatenate([one, other[one != other]])).max() == 1:
                return People.unknown(len(same))
        return People(of_item, first, second, "inferred people")

    def of(self, trials: np.ndarray) -> np.ndarray:
        """(2, N): the people on either side of these trials."""
        return self.of_item[np.stack([self.first[trials], self.second[trials]])]


def _components(one: np.ndarray, other: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` nodes, the number of the group that these links join it to."""
    root = np.arange(count)
    while (root[one] != root[other]).any():
        ends = np.sort([root[one], root[other]], axis=0)
        np.minimum.at(root, ends[1], ends[0])
        while (root[root] != root).any():
            root = root[root]
    return np.unique(root, return_inverse=True)[1]
