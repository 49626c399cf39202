"""Bootstrap draws of every figure, with the same resampled trials for every model.

Genuine and impostor trials are resampled apart, so their numbers stay as they are.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from recognition.evaluation.metrics.outcome import Outcome
from recognition.evaluation.metrics.roc import allowed_false_accepts, equal_error_rate

ROUNDS = 1000
# Only this many of a model's highest impostor scores are resampled for its ROC. A count of false
# accepts beyond it has a relative error below 0.5%, which moves no TAR noticeably.
_TAIL = 50_000


def bootstrap(outcomes: Sequence[Outcome], rounds: int = ROUNDS) -> list[dict[str, np.ndarray]]:
    """For each outcome on one set, `rounds` values of each figure. It is seeded."""
    same = outcomes[0].same
    genuine_count = int(same.sum())
    impostor_count = len(same) - genuine_count
    # The impostor trials whose weight can change a figure of any model.
    drawn = np.flatnonzero(np.logical_or.reduce([_matters(outcome) for outcome in outcomes]))
    resamplers = [_Resampler(outcome, drawn) for outcome in outcomes]
    generator = np.random.default_rng(0)
    draws: list[dict[str, list[float]]] = [defaultdict(list) for _ in outcomes]
    for _ in range(rounds):
        genuine_weights = _weights(generator, genuine_count, genuine_count)
        among_drawn = generator.binomial(impostor_count, len(drawn) / max(1, impostor_count))
        impostor_weights = _weights(generator, len(drawn), among_drawn)
        for resampler, values in zip(resamplers, draws, strict=True):
            for key, value in resampler.figures(genuine_weights, impostor_weights).items():
                values[key].append(value)
    return [{key: np.array(values) for key, values in figures.items()} for figures in draws]


def interval(draws: np.ndarray) -> tuple[float, float]:
    """The central 95% of the draws."""
    low, high = np.quantile(draws, [0.025, 0.975])
    return float(low), float(high)


def _weights(generator: np.random.Generator, items: int, picks: int) -> np.ndarray:
    return np.bincount(generator.integers(max(1, items), size=picks), minlength=items)


def _matters(outcome: Outcome) -> np.ndarray:
    impostors = outcome.scores[~outcome.same]
    matters = np.zeros(len(impostors), dtype=bool)
    matters[_tail(impostors)] = True
    for hits in outcome.hits.values():
        if len(hits) == len(outcome.same):
            matters |= ~hits[~outcome.same]
    return matters


def _tail(scores: np.ndarray) -> np.ndarray:
    """The indices of the highest scores, the highest first."""
    top = np.arange(len(scores)) if len(scores) <= _TAIL else scores.argpartition(-_TAIL)[-_TAIL:]
    return top[np.argsort(-scores[top], kind="stable")]


class _Resampler:
    """Computes one outcome's figures from the weights of its trials, with no sorting."""

    def __init__(self, outcome: Outcome, drawn: np.ndarray) -> None:
        self.outcome = outcome
        same, impostors = outcome.same, outcome.roc.impostor
        self.tail = np.searchsorted(drawn, _tail(outcome.scores[~same]))
        # For each distinct genuine score, highest first: impostors above it, and at or above it.
        negated, self.level_of = np.unique(-outcome.scores[same], return_inverse=True)
        self.ahead = len(impostors) - np.stack(
            [impostors.searchsorted(-negated, "right"), impostors.searchsorted(-negated, "left")], 1
        )
        self.misses = {
            key: (~hits[same], ~hits[~same][drawn]) if len(hits) == len(same) else (~hits, None)
            for key, hits in outcome.hits.items()
        }

    def figures(
        self, genuine_weights: np.ndarray, impostor_weights: np.ndarray
    ) -> dict[str, float]:
        outcome, figures = self.outcome, {}
        for key, (genuine, impostor) in self.misses.items():
            missed = genuine_weights[genuine].sum()
            missed += 0 if impostor is None else impostor_weights[impostor].sum()
            figures[key] = 1 - missed / len(outcome.hits[key])

        impostors = len(outcome.roc.impostor)
        in_tail = np.minimum(self.ahead, len(self.tail))
        tail_weights = np.concatenate([[0], impostor_weights[self.tail].cumsum()])
        false_accepts = np.minimum(tail_weights[in_tail] + self.ahead - in_tail, impostors)
        shares = np.bincount(self.level_of, genuine_weights) / len(genuine_weights)
        for key, far in outcome.fars.items():
            figures[key] = shares[
                false_accepts[:, 1] <= allowed_false_accepts(far, impostors)
            ].sum()
        if "auc" in outcome.figures:
            fars, tars = false_accepts / impostors, shares.cumsum()
            figures["auc"] = 1 - (shares * fars.mean(axis=1)).sum()
            figures["eer"] = equal_error_rate(
                np.concatenate([[0], fars.ravel(), [1]]),
                np.concatenate([[0], np.stack([tars - shares, tars], 1).ravel(), [1]]),
            )
        return figures
