"""How often do the 95% intervals hold the truth? A seeded simulation of people who differ.

A pair's score is a mean, plus an effect of each person in it, plus noise of its own. All are
normal, so the true figures follow from the normal distribution. Two models see the same people.
"""

import argparse
from collections import defaultdict
from statistics import NormalDist

import numpy as np

from recognition.evaluation import verification_metrics
from recognition.evaluation.metrics.bootstrap import ROUNDS, bootstrap
from recognition.evaluation.metrics.outcome import People
from recognition.evaluation.protocols.pair_verification import pair_outcome
from recognition.terminal import ResultTable, print_table

GENUINE_MEANS = (0.3, 0.33)  # of the two models
GENUINE_EFFECT, IMPOSTOR_EFFECT, NOISE = 0.1, 0.03, 0.1  # standard deviations


def true_figures(mean: float) -> dict[str, float]:
    genuine = NormalDist(mean, (GENUINE_EFFECT**2 + NOISE**2) ** 0.5)
    impostor = NormalDist(0, (2 * IMPOSTOR_EFFECT**2 + NOISE**2) ** 0.5)
    thresholds = np.linspace(0, mean, 301)
    return {
        "accuracy": max((1 - genuine.cdf(own) + impostor.cdf(own)) / 2 for own in thresholds),
        "auc": 1 - (genuine - impostor).cdf(0),
        "eer": NormalDist().cdf(-mean / (genuine.stdev + impostor.stdev)),
        "tar_at_far_1e-1": 1 - genuine.cdf(impostor.inv_cdf(0.9)),
        "tar_at_far_1e-2": 1 - genuine.cdf(impostor.inv_cdf(0.99)),
    }


def coverage(
    people: int, pairs: int, trials: int, rounds: int, over_people: bool = True
) -> dict[str, float]:
    """By figure, and by "gain in" it: the share of the trials whose interval holds the truth."""
    first_truth, second_truth = map(true_figures, GENUINE_MEANS)
    same, held = np.arange(pairs) % 2 == 0, defaultdict(list)
    for trial in range(trials):
        generator = np.random.default_rng([people, trial])
        first = generator.integers(people, size=pairs)
        second = np.where(same, first, (first + generator.integers(1, people, size=pairs)) % people)
        # Half of each variance is common to the two models.
        effects, noises = generator.normal(size=(3, 2, people)), generator.normal(size=(3, pairs))
        outcomes = []
        for model, mean in enumerate(GENUINE_MEANS):
            own, other = (effects[model] + effects[2]) / 2**0.5
            genuine = mean + GENUINE_EFFECT * own[first]
            scores = np.where(same, genuine, IMPOSTOR_EFFECT * (other[first] + other[second]))
            scores += NOISE * (noises[model] + noises[2]) / 2**0.5
            outcomes.append(pair_outcome(verification_metrics(scores.clip(-1, 1), same)))
            if over_people:
                outcomes[-1].people = People.of_pairs(first, second, same, np.arange(people))
        (one, two), _ = bootstrap(outcomes, rounds)
        for key, truth in first_truth.items():
            low, high = one[key].interval()
            held[key].append(low <= truth <= high)
            low, high = (two[key] - one[key]).interval()
            held[f"gain in {key}"].append(low <= second_truth[key] - truth <= high)
    return {key: float(np.mean(values)) for key, values in held.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--pairs", type=int, default=2000)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--over-pairs", action="store_true", help="resample pairs, not people")
    options = parser.parse_args()
    found = [
        coverage(people, options.pairs, options.trials, options.rounds, not options.over_pairs)
        for people in options.people
    ]
    rows = [[key, *(f"{100 * own[key]:.1f}" for own in found)] for key in found[0]]
    header = ["Figure", *(f"{people} people" for people in options.people)]
    print_table(ResultTable("Intervals that hold the truth, in percent", header, rows))


if __name__ == "__main__":
    main()
