import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score, roc_curve

from recognition.evaluation import verification_metrics
from recognition.evaluation.metrics import counting as all_pairs
from recognition.evaluation.metrics.bootstrap import bootstrap
from recognition.evaluation.metrics.counting import Tally
from recognition.evaluation.metrics.outcome import People
from recognition.evaluation.protocols.all_pairs import all_pairs_outcome
from recognition.evaluation.protocols.pair_verification import pair_outcome


def made_up(seed, levels):
    """Multiples of 1 / `levels`, whose products are exact in fp32 and often tie."""
    generator = np.random.default_rng(seed)
    labels = 3 * generator.integers(generator.integers(3, 60), size=200)
    rows = generator.normal(size=(200, 16)) + generator.normal(size=(200, 16))[labels]
    rows = np.trunc(levels * rows / np.linalg.norm(rows, axis=1, keepdims=True)) / levels
    rows[seed::70] = 0
    return rows.astype(np.float32), labels


def every_pair(rows, labels):
    first, second = np.triu_indices(len(rows), 1)
    found = rows.any(axis=1)
    scores = np.where(found[first] & found[second], (rows[first] * rows[second]).sum(1), -1)
    return first, second, scores, labels[first] == labels[second]


@pytest.mark.parametrize("kept", [50, 30_000])
@pytest.mark.parametrize(("seed", "levels"), [(0, 4), (1, 32), (2, 2048), (3, 2048)])
def test_all_pairs_equal_scikit_learn(monkeypatch, seed, levels, kept):
    sizes = {"_TILE_ROWS": 37, "_TILE_COLUMNS": 53, "_GENUINE_ROWS": 11, "IMPOSTORS_KEPT": kept}
    for name, value in sizes.items():
        monkeypatch.setattr(all_pairs, name, value)
    rows, labels = made_up(seed, levels)
    outcome = all_pairs_outcome(torch.from_numpy(rows), labels)
    *_, scores, same = every_pair(rows, labels)
    fars, tars, _ = roc_curve(same, scores, drop_intermediate=False)
    assert outcome.details["pairs"] == len(same)
    assert outcome.figures["auc"] == pytest.approx(roc_auc_score(same, scores), abs=1e-12)
    assert outcome.figures["eer"] == pytest.approx(np.interp(1, fars + tars, fars), abs=1e-12)
    assert len(outcome.fars) == 4
    listed = verification_metrics(scores, same)
    for key, far in outcome.fars.items():
        assert outcome.figures[key] == tars[fars <= far].max()
        accepted = scores > np.float64(outcome.thresholds[key])
        assert accepted[same].mean() == outcome.figures[key]
        assert accepted[~same].mean() <= far
        slack = 0 if kept > len(same) else 1e-4
        assert outcome.thresholds[key] == pytest.approx(listed.threshold_at(far), abs=slack)


def test_the_tally_is_exact_where_levels_crowd():
    generator = np.random.default_rng(0)
    scores = (generator.normal(size=9000) * 10.0 ** generator.integers(-9, 1, 9000)).astype("f4")
    levels, scores = np.unique(scores[:500]), generator.choice(scores, 300_000)
    tally = Tally(levels)
    tally.add(scores)
    reached = np.bincount(levels.searchsorted(scores, "right"), minlength=len(levels) + 1)
    assert tally.counts[0].tolist() == reached.tolist()
    assert tally.counts[1, :-1].tolist() == [(scores == level).sum() for level in levels]


def test_a_collapsed_model_is_at_chance():
    outcome = all_pairs_outcome(torch.full((300, 4), 0.5), np.arange(300) // 10)
    assert (outcome.figures["auc"], outcome.figures["tar_at_far_1e-1"]) == (0.5, 0)
    assert bootstrap([outcome], 20)[0][0]["auc"].interval() == pytest.approx((0.5, 0.5))


def test_the_intervals_are_those_of_the_listed_pairs():
    rows, labels = made_up(2, 2048)
    first, second, scores, same = every_pair(rows, labels)
    listed = pair_outcome(verification_metrics(scores, same))
    listed.people = People.of_pairs(first, second, same, labels)
    streamed = all_pairs_outcome(torch.from_numpy(rows), labels)
    found, expected = (bootstrap([own], 50)[0][0] for own in (streamed, listed))
    assert found.keys() == expected.keys() - {"accuracy"}
    for key, draws in found.items():
        assert draws.interval() == pytest.approx(expected[key].interval())


def on_a_rank():
    rows, labels = made_up(2, 2048)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(all_pairs, "_TILE_ROWS", 100)
        outcome = all_pairs_outcome(torch.from_numpy(rows), labels)
    return outcome.figures, outcome.thresholds, bootstrap([outcome], 20)[0][0]["auc"].interval()


def test_ranks_share_the_tiles(ranks):
    assert ranks(2, on_a_rank) == [on_a_rank()] * 2
