import csv
import json

import numpy as np
import pytest

from recognition import verification_metrics
from recognition.evaluation.protocols.pair_verification import pair_outcome
from recognition.evaluation.report.paper import as_latex, as_markdown, paper_rows
from recognition.runs.results import SEEN_KEY
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import write_model


def test_the_command_writes_models_by_sets_with_their_mean(faces, unseen, tmp_path):
    one, other = (write_model(tmp_path / name, seed=len(name)) for name in ("one", "other"))
    command = ["evaluate", one, f"a={faces}", f"b={unseen}", "--compare", f"@sum={other}"]
    assert ".md, .tex, .csv" in refusal(*command, "--table", tmp_path / "table.txt")
    table = tmp_path / "table.csv"
    succeed(*command, "--table", table, "--json", tmp_path / "out.json")
    figures = json.loads((tmp_path / "out.json").read_text())
    header, *rows = csv.reader(table.read_text().splitlines())
    assert header == ["Model", "a", "b", "Mean", "Deviation"]
    assert [row[0] for row in rows] == ["one", "'@sum"]
    for model, row in zip(("one", "@sum"), rows, strict=True):
        a, b = (100 * figures[name]["models"][model]["accuracy"] for name in "ab")
        assert list(map(float, row[1:4])) == pytest.approx([a, b, (a + b) / 2], abs=0.0051)


def test_each_group_has_its_own_threshold_and_papers_give_their_sample_deviation():
    # Each group is told apart at another cosine, but for 0, 10, 20 and 30 of its 100 pairs.
    same, groups = np.tile([True, False], 200), np.repeat(list("wxyz"), 100)
    is_wrong = np.arange(400) % 10 < np.repeat(range(4), 100)
    scores = np.repeat([0.1, 0.3, 0.5, 0.7], 100) + np.where(same != is_wrong, 0.05, -0.05)
    outcome = pair_outcome(verification_metrics(scores, same), groups)
    found = {**outcome.figures, **outcome.details, SEEN_KEY: True}
    header, row = paper_rows({"rfw": {"models": {"m": found}}})
    assert header[2:] == [f"rfw {title}" for title in (*"wxyz", "Mean", "Deviation")]
    assert row[2:] == ["100.00", "90.00", "80.00", "70.00", "85.00", "12.91"]
    assert row[0] == "m (trained on these people: rfw)"


def test_names_stay_text():
    rows = [["Model", "a|b\n<i>"], [r"[1]_\input{x}%", "99.00"]]
    assert as_markdown(rows).splitlines() == [
        r"| Model | a\|b\\n\<i\> |",
        "| --- | ---: |",
        r"| \[1\]\_\\input{x}% | 99.00 |",
    ]
    assert as_latex(rows).splitlines() == [
        r"\begin{tabular}{lr}",
        r"Model & a\textbar{}b\textbackslash{}n\textless{}i\textgreater{} \\",
        r"\hline",
        r"{[}1{]}\_\textbackslash{}input\{x\}\% & 99.00 \\",
        r"\end{tabular}",
    ]
