"""Intervals from resampling people, with the same resampled people for every model.

In a round, person i is drawn w_i times. A trial of one person then counts w_i times, and a pair
of two people w_i·w_j times. That product has variance 3, so whatever is peculiar to a couple of
people counts three times in a figure's variance. Further rounds resample only the couples, which
measures that part, and the interval is narrowed to hold it once:

    variance = variance over people - 2 · variance over couples
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.special import ndtri, stdtrit

from recognition.evaluation.metrics.outcome import Outcome, People
from recognition.evaluation.metrics.roc import equal_error_rate
from recognition.evaluation.metrics.sample import (
    IMPOSTORS_KEPT,
    MOST_KEPT,
    Sample,
    Sampler,
    sample_genuine,
)

ROUNDS = 1000
# Rounds keep the folds' thresholds, and lack the rare hard people that the set lacks. Without this
# factor, simulated intervals held the truth in only 90% to 96% of the sets.
WIDENING = 1.15
_TRIALS_AT_ONCE = 2**21
_TABLE_BITS = 20
_Weighing = Callable[["_Trials"], np.ndarray]


@dataclass(frozen=True)
class Draws:
    """A figure, and how far each round moved it."""

    value: float
    over_people: np.ndarray
    over_couples: np.ndarray
    people: int  # those with a genuine trial
    lowest: float = 0.0
    is_blind: bool = False  # there is no error to resample, or nothing but errors

    def __sub__(self, other: "Draws") -> "Draws":
        moves = self.over_people - other.over_people, self.over_couples - other.over_couples
        is_blind = self.is_blind and other.is_blind
        return Draws(self.value - other.value, *moves, self.people, -1.0, is_blind)

    def interval(self) -> tuple[float, float]:
        """The central 95% of the rounds, stretched about the figure.

        Resampling cannot show an error that the set lacks. A blind figure gets Clopper and
        Pearson's bound: a share of the people that so small a set can miss may all differ.
        """
        variance, stretch = self.over_people.var(), WIDENING * _stretch_for_few(self.people)
        if variance > 0:
            stretch *= math.sqrt(max(1 - 2 * self.over_couples.var() / variance, 1 / 3))
        ends = self.value + stretch * np.quantile(self.over_people, [0.025, 0.975])
        if self.is_blind:
            unseen = 1 - 0.025 ** (1 / max(1, self.people))
            ends = np.array([min(ends[0], self.value - unseen), max(ends[1], self.value + unseen)])
        low, high = ends.clip(self.lowest, 1).tolist()
        return low, high


def bootstrap(
    outcomes: Sequence[Outcome], rounds: int = ROUNDS
) -> tuple[list[dict[str, Draws]], dict[str, str | int]]:
    """For each outcome on one set, the draws of each figure; and what was resampled. Seeded."""
    people = _people_of(outcomes[0])
    resamplers = [_Resampler(outcome, people) for outcome in outcomes]
    count, generator = int(people.of_item.max()) + 1, np.random.default_rng(0)
    table = generator.poisson(size=2 ** (_TABLE_BITS + 1)).astype(np.uint8)

    def draw_people() -> _Weighing:
        drawn = np.bincount(generator.integers(count, size=count), minlength=count)
        return partial(_Trials.by_people, times=np.append(drawn, 1.0))

    def draw_couples() -> _Weighing:
        return partial(_Trials.by_couple, table=table[generator.integers(2**_TABLE_BITS) :])

    over_people = _rounds(resamplers, draw_people, rounds)
    over_couples = _rounds(resamplers, draw_couples, rounds // 2)
    draws: list[dict[str, Draws]] = [{} for _ in outcomes]
    mated = len(np.unique(resamplers[0].genuine.first))
    for index, (outcome, resampler) in enumerate(zip(outcomes, resamplers, strict=True)):
        # A sample's own figure is a little off the whole set's.
        for key, center in (resampler.figures(lambda trials: trials.counts) or {}).items():
            one, other = (
                np.array([found[index][key] for found in kind]) - center
                for kind in (over_people, over_couples)
            )
            value = outcome.figures[key] or 0.0
            is_blind = min(value, 1 - value) < 1e-12
            draws[index][key] = Draws(value, one, other, mated, is_blind=is_blind)
    return draws, {"unit": people.resampled, "count": count}


def _rounds(
    resamplers: Sequence["_Resampler"], draw: Callable[[], _Weighing], rounds: int
) -> list[list[dict[str, float]]]:
    """Figures by round and model. A round that leaves out one kind of trial is drawn again."""
    found: list[list[dict[str, float]]] = []
    while len(found) < rounds:
        weigh = draw()
        figures = [resampler.figures(weigh) for resampler in resamplers]
        if None not in figures:
            found.append([figure or {} for figure in figures])
    return found


def _people_of(outcome: Outcome) -> People:
    """One person's trials say nothing of how people differ, and are then taken one by one."""
    people = outcome.people
    if people and (outcome.samples or np.ptp(people.of(np.flatnonzero(outcome.same))) > 0):
        return people
    return People.unknown(len(outcome.same))


def _stretch_for_few(people: int) -> float:
    """Student's t over the normal quantile, and a variance's n / (n - 1)."""
    free = max(1, people - 1)
    return float(stdtrit(free, 0.975) / ndtri(0.975)) * math.sqrt(1 + 1 / free)


def _samples(outcome: Outcome, people: People) -> tuple[Sample, Sample]:
    """Of the genuine trials, and of the impostors."""

    def scored(trials: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        return outcome.scores[trials], lambda places: people.of(trials[places])

    # Accuracy divides by the weight of all impostors, which takes a larger sample.
    impostors = Sampler(outcome.roc.impostor_count, MOST_KEPT if outcome.hits else IMPOSTORS_KEPT)
    for start in range(0, len(outcome.same), _TRIALS_AT_ONCE):
        trials = start + np.flatnonzero(~outcome.same[start : start + _TRIALS_AT_ONCE])
        impostors.add(*scored(trials), part=start)
    return sample_genuine(*scored(np.flatnonzero(outcome.same))), impostors.sample()


def _misses(hits: np.ndarray, same: np.ndarray, people: People) -> list[tuple[float, "_Trials"]]:
    """For the genuine trials, and the impostors if `hits` has them: their share, and the misses."""
    trials = np.arange(len(same)) if len(hits) == len(same) else np.flatnonzero(same)
    kinds = (kind for kind in (same[trials], ~same[trials]) if kind.any())
    return [(float(kind.mean()), _Trials(people.of(trials[kind & ~hits]))) for kind in kinds]


class _Trials:
    """Trials, and their weights in a round."""

    def __init__(self, people: np.ndarray, counts: np.ndarray | None = None) -> None:
        self.first, second = np.sort(people, axis=0)
        self.counts = np.ones(len(second)) if counts is None else counts.astype(np.float64)
        self._is_couple = self.first != second
        self._second = np.where(self._is_couple, second, -1)
        # A couple has one place in the table for all its trials, whatever the model.
        mixed = (self.first << 32 | second).astype(np.uint64)
        for _ in range(2):
            mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
        self._place = (mixed >> np.uint64(64 - _TABLE_BITS)).astype(np.int64)

    def by_people(self, times: np.ndarray) -> np.ndarray:
        """`times` ends with a 1, for the trials that have no second person."""
        return self.counts * times[self.first] * times[self._second]

    def by_couple(self, table: np.ndarray) -> np.ndarray:
        return self.counts * np.where(self._is_couple, table[self._place], 1)


class _Resampler:
    """Computes one outcome's figures from the weights of its trials, with no sorting."""

    def __init__(self, outcome: Outcome, people: People) -> None:
        self.outcome = outcome
        genuine, impostors = outcome.samples or _samples(outcome, people)
        order = np.argsort(-impostors.scores, kind="stable")
        self.genuine = _Trials(genuine.people, genuine.counts)
        self.impostors = _Trials(impostors.people[:, order], impostors.counts[order])
        # For each distinct genuine score, highest first: impostors above it, and at or above it.
        negated, self.level_of = np.unique(-genuine.scores, return_inverse=True)
        others = -impostors.scores[order]
        self.ahead = np.stack(
            [others.searchsorted(negated, "left"), others.searchsorted(negated, "right")], 1
        )
        self.misses = {
            key: _misses(hits, outcome.same, people) for key, hits in outcome.hits.items()
        }

    def figures(self, weigh: _Weighing) -> dict[str, float] | None:
        """None if the weights leave out all trials of one kind."""
        outcome, figures = self.outcome, dict[str, float]()
        by_level = np.bincount(self.level_of, weigh(self.genuine))
        above = np.concatenate([[0], weigh(self.impostors).cumsum()])
        totals = by_level.sum(), above[-1]
        if not totals[0] or (len(above) > 1 and not totals[1]):
            return None
        for key, kinds in self.misses.items():
            # Genuine and impostor trials keep their shares of the set.
            figures[key] = 1 - sum(
                share * weigh(missed).sum() / total
                for (share, missed), total in zip(kinds, totals, strict=False)
            )
        shares, fars = by_level / totals[0], above[self.ahead] / max(1, totals[1])
        for key, far in outcome.fars.items():
            figures[key] = shares[: fars[:, 1].searchsorted(far * (1 + 1e-12), "right")].sum()
        if "auc" in outcome.figures:
            tars = shares.cumsum()
            figures["auc"] = 1 - (shares * (fars[:, 0] + fars[:, 1])).sum() / 2
            figures["eer"] = equal_error_rate(
                np.concatenate([[0], fars.ravel(), [1]]),
                np.concatenate([[0], np.stack([tars - shares, tars], 1).ravel(), [1]]),
            )
        return figures
