"""Another model's gallery, stored embeddings, and the quality of faces."""

import html
import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from recognition import Recognizer
from recognition.evaluation.metrics.roc import Roc
from recognition.inference.stored import open_stored
from tests.cli.commands import command, refusal, succeed
from tests.drawn_faces import (
    TINY,
    draw,
    naive_features,
    unit,
    write_bitmaps,
    write_model,
    write_people,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("galleries")
    for name, seed in (("old", 0), ("other", 1)):
        write_model(folder / name, seed=seed)
    write_model(folder / "new", images=40)  # The old weights, with other statistics.
    write_model(folder / "short", {**TINY, "embedding_dim": 16})
    write_people(folder / "people", range(8), range(3), noise=1.0)
    write_people(folder / "probes", range(8), [3], noise=1.0)
    succeed("embed", folder / "old", folder / "people", "--out", folder / "old.npz")
    return folder


@pytest.fixture(autouse=True)
def _inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def figures(folder, *arguments):
    succeed("evaluate", *arguments, "--json", "out.json")
    return next(iter(json.loads((folder / "out.json").read_text()).values()))


def test_the_gallery_model_embeds_the_first_image_of_each_pair(folder):
    pictures = [draw(person, shot, 1.0) for person in range(8) for shot in range(3)]
    old, new = (unit(naive_features(name, pictures)) for name in ("old", "other"))
    first, second = np.triu_indices(24, 1)
    expected = Roc((old @ new.T)[first, second], first // 3 == second // 3)
    found = figures(folder, "other", "people", "--all-pairs", "--gallery-model", "old")
    assert found["auc"] == pytest.approx(expected.auc)
    rejects = found["rejects_by_share_set_aside"]
    assert rejects["rates"][0] == pytest.approx([0, 1 - expected.tar_at(rejects["far"])])
    assert "cannot share a gallery" in refusal(
        "evaluate", "short", "people", "--gallery-model", "old"
    )


def test_stored_embeddings_are_a_gallery_that_knows_its_model(folder):
    search = ["--probes", "probes", "--gallery-model", "old"]
    stored, fresh = (
        figures(folder, "new", "--gallery", name, *search) for name in ("old.npz", "people")
    )
    assert stored == fresh
    assert "not made by new" in refusal("evaluate", "new", "--gallery", "old.npz", *search[:2])

    ask = ["people/p003/0.png", "--aligned", "--threshold", 0.5, "--gallery"]
    assert ": p003 " in succeed("identify", "old", *ask, "old.npz")
    assert ": p003 " in succeed("identify", "new", *ask, "old.npz", *search[2:])
    assert "do not share a space" in refusal("identify", "other", *ask, "old.npz", *search[2:])
    np.savez("mine.npz", embeddings=3 * np.load("old.npz")["embeddings"], labels=np.arange(24) // 3)
    assert "does not say which model" in refusal("identify", "old", *ask, "mine.npz")
    assert ": 3 " in succeed("identify", "old", *ask, "mine.npz", *search[2:])
    np.savez("bad.npz", embeddings=np.ones((2, 48)), labels=["one"])
    assert "bad.npz is no gallery" in refusal("identify", "old", *ask, "bad.npz")


def test_a_blurred_face_has_a_low_quality_and_is_not_enrolled(tmp_path, caplog):
    levels = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    faces = [*map(Image.fromarray, levels), draw(0, 0).filter(ImageFilter.GaussianBlur(3))]
    for number, face in enumerate(faces):
        (tmp_path / f"p{number}").mkdir()
        face.save(tmp_path / f"p{number}" / "0.png")
    quality = Recognizer("old").quality(faces)
    assert quality[3] < 0.25 <= quality[:3].min()
    succeed("embed", "old", tmp_path, "--out", tmp_path / "all.npz", "--no-flip")
    np.testing.assert_allclose(np.load(tmp_path / "all.npz")["quality"], quality, atol=1e-4)
    for gallery in (tmp_path, tmp_path / "all.npz"):
        ask = ["identify", "old", tmp_path / "p3" / "0.png", "--aligned", "--gallery", gallery]
        assert "like p3" not in command(*ask).out
        assert "like p3" in command(*ask, "--min-quality", 0).out
    assert "have none left, such as 'p3'" in caplog.text


def test_the_report_opens_with_a_verdict_and_shows_who_is_accepted_falsely(folder):
    write_people(folder / "crowd", range(20), range(3), noise=1.0)  # Eight would prove no gain.
    arguments = ["old", "crowd", "--all-pairs", "--compare", "other", "--gallery-model", "old"]
    succeed("evaluate", *arguments, "--report", "report.html", "--faces")
    page = html.unescape((folder / "report.html").read_text())
    assert page.index("'crowd', the model 'old' is better than 'other'") < page.index("<h2>")
    assert ("a gain of +" in page, "Rejects by quality" in page) == (True, True)
    assert "/0.png" in page.partition("Most often with")[2]


@pytest.mark.parametrize("layout", ["{name}/202{shot}/1.png", "all/{half}/{name}/{shot}.png"])
def test_stored_embeddings_name_people_and_not_years_or_departments(tmp_path, layout):
    for person, shot in product(range(8), range(3)):
        path = tmp_path / "album" / layout.format(name=f"p{person}", shot=shot, half=person % 2)
        path.parent.mkdir(parents=True, exist_ok=True)
        draw(person, shot).save(path)
    succeed("embed", "old", tmp_path / "album", "--out", tmp_path / "all.npz")
    assert open_stored(str(tmp_path / "all.npz")).class_names == [f"p{n}" for n in range(8)]


def test_stored_embeddings_keep_the_labels_of_a_list_or_a_packed_set(tmp_path):
    rows = [f"{Path.cwd()}/people/p00{n}/0.png,name {n}\n" for n in range(3)]
    (tmp_path / "list.csv").write_text("path,label\n" + "".join(rows))
    succeed("data", "pack", tmp_path / "list.csv", tmp_path / "packed")
    for source in ("list.csv", "packed"):
        succeed("embed", "old", tmp_path / source, "--out", out := tmp_path / f"{source}.npz")
        assert open_stored(str(out)).class_names == ["name 0", "name 1", "name 2"]


@pytest.mark.parametrize("gallery", ["gallery.npz", "embedded"])
def test_a_gallery_of_ee93380_still_names_its_people(fixtures, tmp_path, gallery):
    stored, faces = fixtures / "outputs_ee93380", write_bitmaps(tmp_path / "faces")
    ask = [faces / "p3" / "0.bmp", "--aligned", "--threshold", 0.9, "--min-quality", 0]
    assert ": p3 " in succeed("identify", stored / "model", *ask, "--gallery", stored / gallery)


def test_evaluate_scores_all_pairs_of_a_labelled_set_beside_the_drawn_ones(folder):
    plain, asked = (
        figures(folder, "old", "people", "--compare", "new", *more)
        for more in ([], ["--all-pairs"])
    )
    assert plain["accuracy"] > 0.5
    assert plain["all_pairs"]["pairs"] == 24 * 23 / 2
    assert plain["all_pairs"]["intervals"] == asked["intervals"]
