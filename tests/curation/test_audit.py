import csv
import os
import shutil

import numpy as np
import pytest

from recognition.curation import audit, store
from recognition.data import open_dataset, read_exclusions
from recognition.inference import neighbours as search
from tests.browser import in_chromium, needs_chromium
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import TINY, draw, naive_features, unit, write_model, write_people

WRONG = {"p001/wrong.png": 9, "p004/wrong.png": 2, "=1+1/wrong.png": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three wrong labels, a twin of p003, and two people who are in the test set too."""
    folder = tmp_path_factory.mktemp("audit")
    write_model(folder / "model", TINY | {"embedding_dim": 256, "width": 16}, images=256)
    write_people(folder / "train", range(20), range(6))
    write_people(folder / "train", {"=1+1": 20}, range(6))
    write_people(folder / "train", {"twin": 3}, range(10, 14))
    write_people(folder / "train", {"alone": 21}, [0])
    for name, person in WRONG.items():
        draw(person, 50).save(folder / "train" / name)
    write_people(folder / "test", [7, 8, *range(30, 40)], range(20, 24))
    return folder


def audited(folder, out, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(audit, "_ROWS_AT_ONCE", 5)
        patch.setattr(store, "_PART", 50)
        patch.setattr(search, "_COLUMNS_AT_ONCE", 7)
        return succeed("data", "audit", folder / "model", folder / "train", "--out", out, *options)


def read_list(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_planted_faults_are_found_and_training_leaves_them_out(folder, tmp_path):
    printed = audited(folder, tmp_path, "--against", folder / "test")
    assert f"data.exclude={tmp_path / 'exclusions.txt'}" in printed
    assert read_exclusions(tmp_path / "exclusions.txt") == (set(WRONG), {"twin", "p007", "p008"})
    images = read_list(tmp_path / "mislabelled.csv")
    # The apostrophe keeps a spreadsheet from running the name.
    assert {row["image"]: row["nearest_other"] for row in images if row["excluded"] == "yes"} == {
        "p001/wrong.png": "p009",
        "p004/wrong.png": "p002",
        "'=1+1/wrong.png": "p005",
    }
    assert read_list(tmp_path / "duplicates.csv")[0]["same_as"] == "p003"
    assert {row["person"] for row in read_list(tmp_path / "shared.csv")[:2]} == {"p007", "p008"}
    cleaned = open_dataset(folder / "train", exclude=tmp_path / "exclusions.txt")
    assert (len(cleaned), cleaned.num_classes) == (19 * 6 + 1, 20)


def test_cosines_agree_with_their_definition(folder, tmp_path):
    audited(folder, tmp_path, "--same-person", 1, "--margin", 2)
    assert read_exclusions(tmp_path / "exclusions.txt") == (set(), set())
    dataset = open_dataset(folder / "train")
    faces = unit(naive_features(folder / "model", map(dataset.picture, range(len(dataset)))))
    faces -= faces.mean(axis=0)
    sums = np.array([faces[dataset.labels == c].sum(axis=0) for c in range(dataset.num_classes)])
    rows = {row["image"].lstrip("'"): row for row in read_list(tmp_path / "mislabelled.csv")}
    assert len(rows) == len(dataset) - 1  # An only image has nothing to be compared with.
    for index, (face, label) in enumerate(zip(faces, dataset.labels, strict=True)):
        if row := rows.get(dataset.image_name(index)):
            own = unit(sums[label] - face) @ unit(face)
            other = np.delete(unit(sums) @ unit(face), label).max()
            found = [float(row[key]) for key in ("own_cosine", "other_cosine", "suspicion")]
            assert found == pytest.approx([own, other, other - own], abs=2e-3)


def test_two_ranks_find_what_one_does_against_a_pair_list(ranks, folder, tmp_path):
    succeed("data", "pairs", folder / "test", folder / "pairs.txt")
    options = ["--against", folder / "pairs.txt", "--top", 4]
    audited(folder, tmp_path / "one", *options)
    ranks(2, audited, folder, tmp_path / "two", *options)
    assert read_exclusions(tmp_path / "two" / "exclusions.txt")[1] == {"twin", "p007", "p008"}
    for name in ("mislabelled.csv", "duplicates.csv", "shared.csv"):
        assert len(read_list(tmp_path / "two" / name)) == 4
        assert read_list(tmp_path / "two" / name) == read_list(tmp_path / "one" / name)


def test_it_excludes_what_a_merge_would_move_or_drop(folder, tmp_path):
    against = ["--against", folder / "test"]
    audited(folder, tmp_path / "audit", *against)
    succeed(
        "data", "merge", folder / "model", folder / "train", "--out", tmp_path / "clean", *against
    )
    rows = read_list(tmp_path / "clean" / "decisions.csv")
    stays = {
        row["path"].lstrip("'")
        for row in rows
        if row["identity"] == row["label"] or row["reason"] == "copy"
    }
    kept = open_dataset(folder / "train", exclude=tmp_path / "audit" / "exclusions.txt")
    assert set(map(kept.image_name, range(len(kept)))) == {
        name.removeprefix("./") for name in stays
    }


def test_edited_lists_are_never_overwritten(folder, tmp_path):
    (tmp_path / "exclusions.txt").write_text("edited")
    message = refusal(
        "data", "audit", folder / "model", folder / "train", "--out", tmp_path, "--overwrite"
    )
    assert "so it is not replaced" in message
    assert (tmp_path / "exclusions.txt").read_text() == "edited"


def test_one_identity_is_refused(folder, tmp_path):
    people = write_people(tmp_path / "people", [0], range(3))
    message = refusal("data", "audit", folder / "model", people, "--out", tmp_path / "out")
    assert "one identity" in message


TICKS = """
const box = (text) => all("input").find((own) => own.parentNode.innerText.includes(text));
const before = all("#list")[0].value;
box("p004/wrong.png").click();
box("p002/3.png").click();
return {
  before, saved: decodeURIComponent(all("#save")[0].href.split(",")[1]),
  tags: all("*").map((element) => element.localName),
  captions: all("figcaption").map((element) => element.innerText),
  widths: all("img").map((image) => image.naturalWidth),
};"""


@needs_chromium
def test_ticks_in_a_browser_exclude_the_files_of_a_packed_set(folder, tmp_path):
    hostile = "\"><u onclick='x'>&amp;"
    shutil.copytree(folder / "train", tmp_path / "train")
    (tmp_path / "train" / "twin").rename(tmp_path / "train" / hostile)
    packed, out = tmp_path / "packed", tmp_path / "audit"
    succeed("data", "pack", tmp_path / "train", packed)
    assert "p001/wrong.png" in succeed("data", "audit", folder / "model", packed, "--out", out)
    files = [row["file"].lstrip("'") for row in read_list(out / "mislabelled.csv")]
    assert set(files[:3]) == set(WRONG)

    page = in_chromium(out / "review.html", TICKS)
    assert (set(page["widths"]), "u" in page["tags"]) == ({96}, False)
    assert hostile in page["captions"]
    for name in ("before", "saved"):
        (tmp_path / name).write_text(page[name])
    assert read_exclusions(tmp_path / "before") == read_exclusions(out / "exclusions.txt")
    whole, kept = open_dataset(packed), open_dataset(packed, exclude=tmp_path / "saved")
    gone = set(map(whole.origin, range(len(whole)))) - set(map(kept.origin, range(len(kept))))
    twin = {f"{hostile}/{shot}.png" for shot in range(10, 14)}
    assert gone == {"p001/wrong.png", "=1+1/wrong.png", "p002/3.png", *twin}


def test_names_with_a_line_break_or_in_another_encoding_are_listed(folder, tmp_path):
    people = write_people(tmp_path / "people", range(8), range(4))
    wrong = {"p001/two\nlines.png": 5, os.fsdecode(b"p002/\xff.png"): 6}
    for name, person in wrong.items():
        draw(person, 50).save(people / name)
    succeed("data", "audit", folder / "model", people, "--out", tmp_path / "out", "--margin", 0)
    assert read_exclusions(tmp_path / "out" / "exclusions.txt")[0] == set(wrong)
    assert len(open_dataset(people, exclude=tmp_path / "out" / "exclusions.txt")) == 32
