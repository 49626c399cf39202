"""`evaluate --all-pairs`, and whom the intervals resample for each kind of set."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from recognition.data import ALIGNMENT_TEMPLATE
from recognition.evaluation.metrics.bootstrap import bootstrap
from recognition.evaluation.protocols import all_pairs
from recognition.evaluation.report import comparison
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import naive_features, unit, write_model, write_people


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("all_pairs")
    write_model(folder / "model")
    write_model(folder / "other", seed=1)
    write_people(folder / "people", range(12), range(4), noise=1.0)
    succeed("data", "pairs", folder / "people", folder / "pairs.bin")
    succeed("data", "pairs", folder / "people", folder / "pairs.txt")
    return folder


@pytest.fixture
def evaluate(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(comparison, "bootstrap", lambda outcomes: bootstrap(outcomes, 50))

    def run(*arguments):
        printed = succeed("evaluate", "model", *arguments, "--json", tmp_path / "out.json")
        (saved,) = json.loads((tmp_path / "out.json").read_text()).values()
        return saved, printed

    return run


def test_all_pairs_have_the_keys_of_drawn_pairs(evaluate, folder, tmp_path):
    drawn, _ = evaluate("people")
    page = tmp_path / "page.html"
    found, printed = evaluate("people", "--all-pairs", "--compare", "other", "--report", page)
    assert found.keys() == drawn.keys() - {"all_pairs"}
    assert found["intervals"].keys() >= drawn["intervals"].keys() - {"accuracy"}
    assert found["models"]["other"]["differences"].keys() == found["intervals"].keys()
    assert (found["pairs"], found["accuracy"], drawn["tar_at_far_1e-3"]) == (1128, None, None)
    paths = sorted(folder.glob("people/*/*"))
    rows = unit(naive_features("model", [Image.open(own).convert("RGB") for own in paths], True))
    first, second = np.triu_indices(48, 1)
    expected = roc_auc_score(first // 4 == second // 4, (rows @ rows.T)[first, second])
    assert found["auc"] == pytest.approx(expected, abs=1e-4)
    assert found["tar_at_far_1e-3"] > 0
    for text in (printed, page.read_text()):
        assert "intervals over 12 people" in text
        assert "Accuracy" not in text


def test_a_face_that_is_not_found_is_rejected_in_all_its_pairs(evaluate, folder, tmp_path):
    paths = sorted(folder.glob("people/*/*"))
    points = np.asarray(ALIGNMENT_TEMPLATE).ravel() * Image.open(paths[0]).width / 112
    rows = [f"{own.parent.name}/{own.name} {' '.join(map(str, points))}\n" for own in paths[1:]]
    (tmp_path / "points.txt").write_text("".join(rows))
    found, _ = evaluate("people", "--all-pairs", "--landmarks", tmp_path / "points.txt")
    assert (found["pairs"], found["undetected_pairs"]) == (1128, 47)
    assert 0.5 < found["tar_at_far_1e-1"] <= 69 / 72


def test_sets_that_give_no_such_pairs_are_refused(evaluate, folder, tmp_path, monkeypatch):
    shutil.copytree(next(folder.glob("people/*")), tmp_path / "one" / "ann")
    for name in ("pairs.bin", "pairs.txt"):
        assert "needs labelled images" in refusal("evaluate", "model", name, "--all-pairs")
    assert "two or more people" in refusal("evaluate", "model", tmp_path / "one", "--all-pairs")
    monkeypatch.setattr(all_pairs, "MOST_GENUINE_PAIRS", 71)
    assert "72 genuine pairs" in refusal("evaluate", "model", "people", "--all-pairs")


@pytest.mark.parametrize(
    ("arguments", "unit"),
    [
        ("people", "people"),
        ("pairs.txt", "people"),
        ("pairs.bin", "inferred people"),
        ("--gallery people --probes people", "people"),
    ],
)
def test_the_table_says_who_was_resampled(evaluate, arguments, unit):
    found, printed = evaluate(*arguments.split())
    assert found["resampled"] == {"unit": unit, "count": 12}
    assert "intervals over 12 people" in printed
    assert ("inferred" in printed) == (unit != "people")
