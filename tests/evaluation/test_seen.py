"""Figures on people whom a model was trained on are marked, and give no thresholds."""

import json
import shutil

import pytest

from recognition.models import open_model
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import write_model, write_people
from tests.training.runs import metrics, run, settings

MARK = "trained on these people"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seen")
    faces = write_people(folder / "faces", {"Ann_Lee": 0, "7": 1, "bob": 2}, range(6))
    write_people(folder / "new", {"cy": 3, "7": 4, **{f"n{n}": 9 + n for n in range(9)}}, range(4))
    write_people(shutil.copytree(folder / "new", folder / "named"), {"ann lee": 0}, range(10, 14))
    succeed("data", "pairs", faces, folder / "copies.bin")
    sets = f"eval.sets=[{folder}/named,{folder}/copies.bin,{folder}/new]"
    run(settings(faces, folder / "run", sets, "train.max_steps=2"))
    return folder


def test_a_run_marks_them_and_lets_only_new_people_choose_and_calibrate(folder):
    marked = [key for key in metrics(folder / "run")[-1] if key.endswith("these_people")]
    assert [key.split("/")[1] for key in marked] == ["named", "copies"]
    for model in (folder / "run", folder / "run" / "best"):
        assert {own.set for own in open_model(model).facts.thresholds} == {"new"}
    assert "eval/named/trained_on_these_people" in succeed("runs", folder / "run")


@pytest.mark.parametrize(("name", "is_seen"), [("named", 1), ("copies.bin", 1), ("new", 0)])
def test_evaluate_marks_them_in_every_output(folder, tmp_path, name, is_seen):
    outputs = ["--json", tmp_path / "out.json", "--report", tmp_path / "out.html"]
    other = write_model(tmp_path / "other")
    printed = succeed("evaluate", other, folder / name, "--compare", folder / "run/best", *outputs)
    (figures,) = json.loads((tmp_path / "out.json").read_text()).values()
    assert [own["trained_on_these_people"] for own in figures["models"].values()] == [0, is_seen]
    page = (tmp_path / "out.html").read_text()
    assert (f"Gain over best ({MARK})" in printed, f"<th>best ({MARK})" in page) == (is_seen,) * 2
    assert "ann lee" not in page


def test_they_calibrate_neither_the_model_nor_one_that_descends_from_it(folder, tmp_path, capsys):
    child = [f"init_from={folder / 'run'}", f"eval.sets=[{folder}/faces]", "train.max_steps=1"]
    run(settings(folder / "new", tmp_path / "child", *child))
    assert MARK in capsys.readouterr().out
    assert not open_model(tmp_path / "child").facts.thresholds
    for model in (folder / "run", tmp_path / "child"):
        message = refusal("import", model, tmp_path / "out", "--calibrate", folder / "faces")
        assert "2 of the 2 people in faces" in message
