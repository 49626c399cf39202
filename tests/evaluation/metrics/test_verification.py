import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import KFold

from recognition.errors import InputError
from recognition.evaluation import verification_metrics


def random_pairs(seed):
    generator = np.random.default_rng(seed)
    count = generator.integers(20, 400)
    same = generator.random(count) < generator.uniform(0.2, 0.8)
    same[:2] = True, False
    scores = (0.3 * same + generator.normal(0, 0.25, count)).clip(-1, 1)
    return scores.round(generator.choice([1, 2, 9])), same  # Rounding makes ties.


@pytest.mark.parametrize("case", ["real", "ties", "uneven_folds"])
def test_reference_results(fixtures, case):
    expected = np.load(fixtures / "reference" / f"verify_{case}.npz")
    metrics = verification_metrics(expected["scores"], expected["same"])
    for name in ("accuracy", "accuracy_std", "auc"):
        assert getattr(metrics, name) == pytest.approx(float(expected[name]), abs=1e-12)
    assert [metrics.tar_at(far) for far in expected["far"]] == pytest.approx(expected["tar"])


@pytest.mark.parametrize("seed", range(30))
def test_roc_figures_agree_with_scikit_learn(seed):
    scores, same = random_pairs(seed)
    metrics = verification_metrics(scores, same)
    assert metrics.auc == pytest.approx(roc_auc_score(same, scores))
    fars, tars, _ = roc_curve(same, scores, drop_intermediate=False)
    corner_fars, corner_tars, _ = roc_curve(same, scores)
    np.testing.assert_allclose(metrics.roc.curve, (corner_fars, corner_tars))
    for far in (0, 0.01, 0.1, 0.29, 0.5, 1):
        assert metrics.tar_at(far) == pytest.approx(tars[fars <= far].max())
        accepted = scores > metrics.threshold_at(far)
        assert accepted[same].mean() == pytest.approx(metrics.tar_at(far))
        assert accepted[~same].mean() <= far
        nearest = np.abs(corner_fars[::-1] - far).argmin()
        assert metrics.roc.tar_nearest(far) == pytest.approx(corner_tars[::-1][nearest])
    # The curve passes through (EER, 1 - EER).
    before, after = (np.interp(metrics.eer + side, fars, tars) for side in (-1e-9, 1e-9))
    assert before - 1e-6 <= 1 - metrics.eer <= after + 1e-6


@pytest.mark.parametrize("seed", range(10))
def test_folds_agree_with_a_loop_over_thresholds(seed):
    scores, same = random_pairs(seed)
    grid = np.arange(0, 4, 0.01)
    right = ((2 - 2 * scores)[:, None] < grid) == same[:, None]
    folds = list(KFold(2 + seed).split(scores))
    best = [right[train].mean(axis=0).argmax() for train, _ in folds]
    accuracies = [right[test, column].mean() for (_, test), column in zip(folds, best, strict=True)]
    metrics = verification_metrics(torch.tensor(scores), np.where(same, 1, -1), folds=2 + seed)
    assert metrics.accuracy == pytest.approx(np.mean(accuracies))
    assert metrics.accuracy_std == pytest.approx(np.std(accuracies))
    assert metrics.threshold == pytest.approx(1 - grid[best].mean() / 2)


@pytest.mark.parametrize(("impostors", "lowest"), [(99, "1e-1"), (100, "1e-2"), (1000, "1e-3")])
def test_the_summary_has_only_measurable_rates(impostors, lowest):
    same = np.arange(impostors + 5) < 5
    summary = verification_metrics(np.linspace(1, -1, len(same)), same).summary()
    assert list(summary)[-1] == f"tar_at_far_{lowest}"


@pytest.mark.parametrize(
    ("scores", "same", "message"),
    [
        ([0.1] * 8, [0, 1] * 4, "8 pairs cannot fill 10 folds"),
        ([], [], "0 pairs cannot fill"),
        ([0.1] * 20, [1] * 20, "All 20 pairs are labelled as genuine"),
        ([0.1] * 20, [0] * 20, "labelled as impostors"),
        ([0.1, np.nan] * 10, [0, 1] * 10, "10 of 20 scores are NaN"),
        ([0.1, 35] * 10, [0, 1] * 10, "must be cosines"),
        ([0.1] * 20, [0, 2] * 10, "must hold booleans"),
        ([0.1] * 21, [0, 1] * 10, "21 scores but 20 labels"),
        ([[0.1]] * 20, [0, 1] * 10, "shape"),
    ],
)
def test_input_that_would_give_a_wrong_figure_is_refused(scores, same, message):
    with pytest.raises(InputError, match=message):
        verification_metrics(scores, same)
