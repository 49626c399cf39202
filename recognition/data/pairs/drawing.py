"""Drawing a balanced ten-fold verification set from labelled images."""

import bisect
import itertools
import math
import random

import numpy as np

from recognition.distributed import derive_seed
from recognition.errors import InputError

FOLDS = 10
DEFAULT_PAIRS = 6000
_Person = list[int]  # the indices of one person's images
_Pair = tuple[int, int]


def draw_pairs(
    labels: np.ndarray, source: str, *, count: int | None = None, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """(N, 2) image indices and (N,) same. Each fold is half genuine, and no pair comes twice.

    Folds share no person if the set is large enough for that. By default N is 6,000, or as many
    as the set gives.
    """
    if count is not None and (count < 1 or count % (2 * FOLDS)):
        raise InputError(f"{count} pairs do not make ten balanced folds. Give a multiple of 20.")
    generator = random.Random(derive_seed(seed, "pairs"))
    people = _choose_people(labels, count or DEFAULT_PAIRS, generator)
    possible = _capacity(people) // FOLDS
    per_fold = (count or min(DEFAULT_PAIRS, 2 * FOLDS * possible)) // (2 * FOLDS)
    if not 0 < per_fold <= possible:
        raise InputError(
            f"{source} gives {2 * FOLDS * possible:,} pairs in ten balanced folds, and "
            f"{count or 2 * FOLDS:,} are needed. It takes two or more people, and people with "
            "several images."
        )
    groups = _deal_people(people)
    if all(_capacity(group) >= per_fold for group in groups):
        genuine = [pair for group in groups for pair in _genuine(group, per_fold, generator)]
        impostor = [pair for group in groups for pair in _impostor(group, per_fold, generator)]
    else:
        genuine = _genuine(people, FOLDS * per_fold, generator)
        impostor = _impostor(people, FOLDS * per_fold, generator)
    halves = np.array([genuine, impostor]).reshape(2, FOLDS, per_fold, 2)
    return halves.swapaxes(0, 1).reshape(-1, 2), np.tile(np.repeat([True, False], per_fold), FOLDS)


def _choose_people(labels: np.ndarray, limit: int, generator: random.Random) -> list[_Person]:
    """In random order, up to `limit` people with several images and as many with one."""
    counts = np.bincount(labels)
    order, ends = np.argsort(labels, kind="stable"), np.cumsum(counts)
    chosen: list[int] = []
    for kind in (np.flatnonzero(counts > 1), np.flatnonzero(counts == 1)):
        chosen += kind[generator.sample(range(len(kind)), min(limit, len(kind)))].tolist()
    return [order[ends[label] - counts[label] : ends[label]].tolist() for label in chosen]


def _capacity(people: list[_Person]) -> int:
    """How many genuine pairs, and as many impostor pairs, these people give."""
    genuine = sum(math.comb(len(person), 2) for person in people)
    return min(genuine, math.comb(sum(map(len, people)), 2) - genuine)


def _deal_people(people: list[_Person]) -> list[list[_Person]]:
    ranked = sorted(people, key=len, reverse=True)
    turn = 2 * FOLDS  # there and back, so that no fold always picks first
    return [ranked[fold::turn] + ranked[turn - 1 - fold :: turn] for fold in range(FOLDS)]


def _genuine(people: list[_Person], count: int, generator: random.Random) -> list[_Pair]:
    """Shared as evenly as possible, so that people with many images do not dominate."""
    quotas = [0] * len(people)
    active = [i for i, person in enumerate(people) if len(person) > 1]
    generator.shuffle(active)
    while missing := count - sum(quotas):
        for i in active[:missing]:
            quotas[i] += 1
        active = [i for i in active if quotas[i] < math.comb(len(people[i]), 2)]
    pairs = []
    for person, quota in zip(people, quotas, strict=True):
        for number in generator.sample(range(math.comb(len(person), 2)), quota):
            later = (1 + math.isqrt(1 + 8 * number)) // 2  # pairs are numbered row by row
            pairs.append((person[number - math.comb(later, 2)], person[later]))
    generator.shuffle(pairs)
    return pairs


def _impostor(people: list[_Person], count: int, generator: random.Random) -> list[_Pair]:
    images = [index for person in people for index in person]
    ends = list(itertools.accumulate(map(len, people)))
    pairs: dict[_Pair, None] = {}
    while len(pairs) < count:
        if generator.random() < 0.9:
            # By person, for the same reason.
            first, second = (generator.choice(person) for person in generator.sample(people, 2))
        else:
            # By image, which reaches the last free pairs of a lopsided set.
            position = generator.randrange(len(images))
            owner = bisect.bisect_right(ends, position)
            other = (ends[owner] + generator.randrange(len(images) - len(people[owner]))) % ends[-1]
            first, second = images[position], images[other]
        pairs[min(first, second), max(first, second)] = None
    return generator.sample(list(pairs), count)
