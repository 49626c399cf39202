import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from recognition.evaluation import verification_metrics
from recognition.evaluation.metrics import bootstrap as module
from recognition.evaluation.metrics.bootstrap import bootstrap, interval
from recognition.evaluation.protocols.pair_verification import pair_outcome
from recognition.evaluation.report.comparison import compare

SAME = np.arange(2000) % 2 == 0


def scores_of(seed, decimals=9):
    noise = np.random.default_rng(seed).normal(0, 0.15, len(SAME))
    return (0.35 * SAME + noise).round(decimals)


def outcome_of(scores):
    return pair_outcome(verification_metrics(scores, SAME))


@pytest.mark.parametrize("decimals", [1, 9])
def test_weights_give_the_figures_of_the_repeated_pairs(decimals):
    scores, generator = scores_of(0, decimals), np.random.default_rng(1)
    outcome = outcome_of(scores)
    resampler = module._Resampler(outcome, np.arange(1000))
    for _ in range(5):
        picks = [generator.integers(1000, size=1000) for _ in range(2)]
        figures = resampler.figures(*(np.bincount(chosen, minlength=1000) for chosen in picks))
        pairs = np.concatenate([2 * picks[0], 2 * picks[1] + 1])
        expected = verification_metrics(scores[pairs], SAME[pairs]).summary()
        expected["accuracy"] = outcome.hits["accuracy"][pairs].mean()
        expected["auc"] = roc_auc_score(SAME[pairs], scores[pairs])
        assert figures == pytest.approx({key: expected[key] for key in figures})
        assert len(figures) == 6


def test_the_interval_of_accuracy_is_the_binomial_one():
    outcome = outcome_of(scores_of(0))
    accuracy = outcome.figures["accuracy"]
    half = 1.96 * np.sqrt(accuracy * (1 - accuracy) / len(SAME))
    found = interval(bootstrap([outcome])[0]["accuracy"])
    assert found == pytest.approx((accuracy - half, accuracy + half), abs=0.15 * half)


def test_resampling_only_the_highest_impostors_keeps_the_intervals(monkeypatch):
    outcomes = [outcome_of(scores_of(seed)) for seed in (0, 1)]
    whole = bootstrap(outcomes)
    monkeypatch.setattr(module, "_TAIL", 200)
    for exact, shortened in zip(whole, bootstrap(outcomes), strict=True):
        for key in ("accuracy", "tar_at_far_1e-1", "tar_at_far_1e-2"):
            spread = exact[key].std()
            assert shortened[key].std() == pytest.approx(spread, rel=0.12)
            # Two means of 1,000 draws differ by about 0.045 of the spread.
            assert shortened[key].mean() == pytest.approx(exact[key].mean(), abs=0.2 * spread)


def test_differences_are_paired():
    scores = scores_of(0)
    outcomes = {"a": scores, "twin": scores, "better": scores + 0.005 * SAME}
    models = compare({name: outcome_of(values) for name, values in outcomes.items()})["models"]
    assert {tuple(d["interval"]) for d in models["twin"]["differences"].values()} == {(0, 0)}
    # The two models' own intervals overlap, yet one is better on every resample.
    assert models["better"]["intervals"]["auc"][0] < models["a"]["intervals"]["auc"][1]
    gain = models["better"]["differences"]["auc"]
    assert 0 < gain["interval"][0] < gain["value"] < gain["interval"][1]
