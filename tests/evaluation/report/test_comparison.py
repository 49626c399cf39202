import pytest

from recognition.evaluation.report.comparison import tables


@pytest.mark.parametrize(
    ("auc", "shown"),
    [(0, "0.00"), (1e-6, "<0.01"), (0.5, "50.00"), (1 - 1e-6, ">99.99"), (1, "100.00")],
)
def test_only_a_perfect_score_is_shown_as_one(auc, shown):
    model = {"auc": auc, "intervals": {}, "resampled": {"unit": "people", "count": 9}}
    (table,) = tables({"figures": ["auc"], "thresholds": {}, "models": {"mine": model}})
    assert table.rows == [["AUC", shown]]
