from functools import partial

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

from recognition.evaluation import verification_metrics
from recognition.evaluation.metrics import bootstrap as module
from recognition.evaluation.metrics.bootstrap import Draws, bootstrap
from recognition.evaluation.metrics.outcome import People
from recognition.evaluation.metrics.sample import Sampler
from recognition.evaluation.protocols.all_pairs import all_pairs_outcome
from recognition.evaluation.protocols.pair_verification import pair_outcome
from recognition.evaluation.report.comparison import compare
from scripts.studies.measure_intervals import coverage

SAME = np.arange(2000) % 2 == 0


def scores_of(seed, decimals=9):
    noise = np.random.default_rng(seed).normal(0, 0.15, len(SAME))
    return (0.35 * SAME + noise).round(decimals)


def outcome_of(scores):
    return pair_outcome(verification_metrics(scores, SAME))


def pairs_of_people(count=40):
    generator = np.random.default_rng(3)
    first = generator.integers(count, size=len(SAME))
    second = np.where(SAME, first, (first + generator.integers(1, count, len(SAME))) % count)
    return People.of_pairs(first, second, SAME, np.arange(count))


@pytest.mark.parametrize("decimals", [1, 9])
def test_weights_give_the_figures_of_the_repeated_people(decimals):
    scores, generator, people = scores_of(0, decimals), np.random.default_rng(1), pairs_of_people()
    outcome = outcome_of(scores)
    resampler = module._Resampler(outcome, people)
    for _ in range(5):
        times = np.bincount(generator.integers(40, size=40), minlength=40)
        figures = resampler.figures(partial(module._Trials.by_people, times=np.append(times, 1)))
        repeats = times[people.first] * np.where(SAME, 1, times[people.second])
        pairs = np.arange(len(SAME)).repeat(repeats)
        expected = verification_metrics(scores[pairs], SAME[pairs]).summary()
        hits = outcome.hits["accuracy"][pairs]
        expected["accuracy"] = (hits[SAME[pairs]].mean() + hits[~SAME[pairs]].mean()) / 2
        expected["auc"] = roc_auc_score(SAME[pairs], scores[pairs])
        del figures["tar_at_far_1e-3"]  # The repeated pairs may be too few for it.
        assert figures == pytest.approx({key: expected[key] for key in figures})
        assert len(figures) == 5


@pytest.mark.parametrize("people", [None, pairs_of_people(500)])
def test_where_people_do_not_differ_the_interval_of_accuracy_is_the_widened_binomial(people):
    outcome = outcome_of(scores_of(0))
    outcome.people, accuracy = people, outcome.figures["accuracy"]
    half = module.WIDENING * 1.96 * np.sqrt(accuracy * (1 - accuracy) / len(SAME))
    found = bootstrap([outcome])[0][0]["accuracy"].interval()
    assert found == pytest.approx((accuracy - half, accuracy + half), abs=0.2 * half)


def test_where_people_differ_only_resampling_them_holds_the_truth():
    over_people, over_pairs = (
        np.mean(list(coverage(30, 3000, 20, 40, own).values())) for own in (True, False)
    )
    assert over_pairs < 0.7 < 0.85 < over_people


def test_a_sample_of_the_impostors_keeps_the_intervals(monkeypatch):
    generator, labels = np.random.default_rng(0), np.arange(240) // 4
    first, second = np.triu_indices(len(labels), 1)
    same, effects = labels[first] == labels[second], generator.normal(0, 0.04, 60)[labels]
    scores = 0.3 * same + effects[first] + effects[second] + generator.normal(0, 0.1, len(same))
    outcome = pair_outcome(verification_metrics(scores, same))
    outcome.people, outcome.hits = People.of_pairs(first, second, same, labels), {}
    (whole,), _ = bootstrap([outcome], 200)
    monkeypatch.setattr(module, "IMPOSTORS_KEPT", 3000)
    (sampled,), _ = bootstrap([outcome], 200)
    for key, draws in whole.items():
        low, high = draws.interval()
        assert sampled[key].interval() == pytest.approx((low, high), abs=0.15 * (high - low)), key


def test_strata_count_the_trials_above_any_score():
    scores, sampler = np.random.default_rng(0).normal(size=400_000), Sampler(400_000, 3000)
    for part, own in enumerate(np.split(scores, 8)):
        sampler.add(own, lambda places: np.stack([places] * 2), part)
    sample = sampler.sample()
    assert len(sample.scores) < 12_000
    for level in (-9, 0, 1, 2, 3):
        found = sample.counts[sample.scores > level].sum()
        assert found == pytest.approx((scores > level).sum(), rel=0.06 if level < 3 else 0)


def test_people_are_inferred_from_chains_of_genuine_pairs():
    first, second = np.array([[5, 3], [0, 2], [3, 1], [1, 6], [0, 5], [4, 2]]).T
    people = People.of_pairs(first, second, np.array([1, 1, 1, 1, 0, 0], dtype=bool))
    assert (people.of_item.tolist(), people.resampled) == ([0, 1, 0, 1, 2, 1, 1], "inferred people")
    apart = People.of_pairs(np.arange(6), 6 + np.arange(6), np.arange(6) < 3)
    assert apart.resampled == "pairs"


def test_one_person_is_not_resampled():
    outcome, others = outcome_of(scores_of(0)), np.where(SAME, 0, np.arange(2000))
    outcome.people = People.of_pairs(np.zeros(2000, int), others, SAME)
    assert bootstrap([outcome], 20)[1] == {"unit": "pairs", "count": 2000}


def test_differences_are_paired():
    scores = scores_of(0)
    outcomes = {"a": scores, "twin": scores, "better": scores + 0.005 * SAME}
    models = compare({name: outcome_of(values) for name, values in outcomes.items()})["models"]
    assert {tuple(d["interval"]) for d in models["twin"]["differences"].values()} == {(0, 0)}
    # The two models' own intervals overlap, yet one is better on every resample.
    assert models["better"]["intervals"]["auc"][0] < models["a"]["intervals"]["auc"][1]
    gain = models["better"]["differences"]["auc"]
    assert 0 < gain["interval"][0] < gain["value"] < gain["interval"][1]


def test_only_different_models_can_differ_where_both_are_perfect():
    labels, generator = np.arange(6).repeat(3), torch.Generator().manual_seed(0)
    rows = [torch.eye(6)[labels] + 0.01 * torch.rand(18, 6, generator=generator) for _ in range(2)]
    named = {"a": rows[0], "twin": rows[0], "other": rows[1]}
    models = compare({name: all_pairs_outcome(own, labels) for name, own in named.items()})[
        "models"
    ]
    assert models["twin"]["differences"]["auc"]["interval"] == (0, 0)
    assert models["other"]["differences"]["auc"]["interval"][1] > 0.4


@pytest.mark.parametrize("people", [2, 3, 30])
def test_few_people_widen_an_interval_as_students_t_does(people):
    moves = np.random.default_rng(0).normal(0, 0.001, 10**5)
    low, high = Draws(0.5, moves, np.zeros(2), people).interval()
    deviation = module.WIDENING * 0.001 * (people / (people - 1)) ** 0.5
    assert (low, high) == pytest.approx(
        stats.t.interval(0.95, people - 1, 0.5, deviation), abs=3e-4
    )


@pytest.mark.parametrize("people", [4, 100])
def test_a_figure_without_errors_gets_the_exact_binomial_bound(people):
    labels = np.arange(people).repeat(3)
    outcome = all_pairs_outcome(torch.eye(people)[labels], labels)
    draws, exact = bootstrap([outcome], 20)[0][0], stats.binomtest(people, people).proportion_ci()
    assert draws["auc"].interval() == pytest.approx(exact)
    assert draws["eer"].interval() == pytest.approx((0, 1 - exact.low))
