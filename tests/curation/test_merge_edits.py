"""An edit stays with its image and its person, whatever becomes of the sources or the table."""

import csv
import shutil
from pathlib import Path

import pytest
from PIL import ImageOps

from recognition.data import open_dataset
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import TINY, draw, write_bitmaps, write_model, write_people


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    spec = TINY | {"embedding_dim": 256, "width": 16}
    return write_model(tmp_path_factory.mktemp("model"), spec, images=256)


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(model)
    write_people(Path("faces"), range(10, 22), range(4))


def merge(*arguments):
    return succeed("data", "merge", "model", *arguments, "--out", "out")


def rows():
    with Path("out/decisions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(changed, path="changes.csv"):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, changed[0])
        writer.writeheader()
        writer.writerows(changed)
    return ["--decisions", path]


def edited(changes):
    return save([row | changes.get(row["path"], {}) for row in rows()])


def people():
    packed = open_dataset("out")
    return {packed.origin(i): packed.class_names[label] for i, label in enumerate(packed.labels)}


def test_edits_follow_their_images_when_a_source_is_packed_again():
    succeed("data", "pack", "faces", "packed")
    merge("packed")
    decisions = edited({"1": {"action": "drop"}, "5": {"identity": "p012"}})
    Path("typed.csv").write_text("set,path,action\npacked,9,drop\n")
    merge("packed", *decisions)
    expected = people() | {f"p001/{shot}.png": "p001" for shot in range(4)}
    assert ("p010/0.png" in expected, expected["p011/0.png"]) == (False, "p012")
    succeed("data", "pack", write_people(Path("faces"), [1], range(4)), "packed", "--overwrite")
    for options in (decisions, []):
        merge("packed", *options)
        assert people() == expected
    typed = ["packed", "--decisions", "typed.csv", "--out", "out"]
    assert "may now be another image's" in refusal("data", "merge", "model", *typed)


def test_edits_wait_while_a_folder_is_away_and_a_great_loss_is_refused():
    merge("faces")
    merge("faces", *edited({"p010/0.png": {"action": "drop"}}))
    expected = people()
    Path("away").mkdir()
    Path("faces/p010").rename("away/p010")
    assert "1 of your edits wait" in merge("faces")
    assert not [
        path for path in Path("out").rglob("*") if path.is_file() and b"p010" in path.read_bytes()
    ]
    for name in ("p011", "p012", "p013"):
        Path("faces", name).rename(f"away/{name}")
    assert "remove 12 of the 44" in refusal("data", "merge", "model", "faces", "--out", "out")
    for folder in Path("away").iterdir():
        folder.rename(Path("faces", folder.name))
    merge("faces")
    assert people() == expected


def test_a_newcomer_takes_neither_a_name_nor_an_edit_from_a_namesake():
    merge("faces")
    decisions = edited({"p010/0.png": {"identity": "p011"}, "p010/1.png": {"identity": "zoe"}})
    write_people(Path("more"), {"p011": 40, "zoe": 41}, range(10, 19))
    for _ in range(2):
        merge("faces", "more", *decisions)
        found = people()
        assert found["p010/0.png"] == found["p011/0.png"] == "p011" != found["p011/10.png"]
        assert found["p010/1.png"] != found["zoe/10.png"]


def test_a_new_test_set_overrules_edits_until_the_user_insists():
    merge("faces")
    decisions = edited({"p010/0.png": {"identity": "zoe"}, "p011/0.png": {"identity": "p010"}})
    against = ["--against", write_people(Path("test"), [10, 50, 51], range(5, 8))]
    assert "2 image(s) that you kept" in merge("faces", *decisions, *against)
    assert not {"p010/0.png", "p010/1.png", "p011/0.png"} & people().keys()
    merge("faces", *edited({"p010/1.png": {"action": "keep"}}), *against)
    assert people()["p010/1.png"] == "p010"


def test_copies_of_test_images_are_dropped_even_by_a_model_that_sees_nothing():
    Path("model").unlink()
    write_model(Path("model"), TINY | {"embedding_dim": 2})
    test = write_people(Path("test"), range(50, 53), range(2))
    shutil.copy("faces/p010/0.png", test / "p050" / "same.png")
    ImageOps.mirror(draw(11, 0)).save(test / "p051" / "mirrored.jpg", quality=95)
    merge("faces", "--against", test)
    assert not {"p010/0.png", "p011/0.png"} & people().keys()


def test_an_edit_of_one_of_two_identical_files_spares_the_other():
    shutil.copy("faces/p010/0.png", "faces/p011/copy.png")
    merge("faces")
    merge("faces", *edited({"p011/copy.png": {"action": "drop", "reason": "x"}}))
    Path("typed.csv").write_text("set,path,action\nfaces,p011/copy.png,drop\n")
    merge("faces", "--decisions", "typed.csv")
    Path("faces/p011/copy.png").unlink()
    merge("faces")
    assert people()["p010/0.png"] == "p010"


def test_an_edit_can_be_undone():
    merge("faces")
    before = people()
    merge("faces", *edited({"p010/0.png": {"action": "drop"}}))
    merge("faces", *edited({"p010/0.png": {"action": "undo"}}))
    assert people() == before


@pytest.mark.parametrize(
    ("saved_as", "is_readable"),
    [
        ({"0001": "1", "001": "1", "1": "1"}, True),
        ({"3-4": "04-Mar", "03-04": "04-Mar"}, True),
        ({"李明": "??", "王芳": "??"}, False),
        ({"123456789012": "1.23457E+11", "123456789013": "1.23457E+11"}, False),
    ],
    ids=["zeros", "dates", "letters", "rounding"],
)
def test_a_spreadsheet_joins_nobody(saved_as, is_readable):
    write_people(Path("faces"), {name: 30 + n for n, name in enumerate(saved_as)}, range(4))
    merge("faces")
    expected = people()
    table = [
        row | {key: saved_as.get(row[key], row[key]) for key in ("label", "identity")}
        for row in rows()
    ]
    changed = next(row for row in table if row["path"] == "p010/0.png")
    changed["action"] = "drop"
    if is_readable:
        merge("faces", *save(table))
        del expected["p010/0.png"]
        changed |= {"action": "move", "identity": next(iter(saved_as.values()))}
    assert "a spreadsheet may have" in refusal(
        "data", "merge", "model", "faces", *save(table), "--out", "out"
    )
    assert people() == expected


def test_a_merge_of_ee93380_keeps_its_edits(fixtures):
    stored = fixtures / "outputs_ee93380"
    shutil.rmtree("faces")
    write_bitmaps(Path("faces"))
    shutil.copytree(stored / "merged", "out")
    expected = people()
    assert ("p0/0.bmp" in expected, expected["p1/0.bmp"]) == (False, "Zoe")
    for _ in range(2):
        succeed("data", "merge", stored / "model", "faces", "--out", "out")
        assert people() == expected
