import csv
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from recognition.curation import store
from recognition.data import open_dataset
from recognition.inference.embedder import Embedder
from tests.browser import in_chromium, needs_chromium
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import TINY, draw, write_model, write_people

HOSTILE = "=1+<u>é; x"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merge")
    write_model(folder / "model", TINY | {"embedding_dim": 256, "width": 16}, images=256)
    first, second = folder / "first", folder / "second"
    write_people(first, range(24), range(5), noise=0.5)
    write_people(first, {HOSTILE: 24}, range(5))
    write_people(first, {"p005": 25}, range(5, 9))
    write_people(second, {"again": 3, "p001": 26, "leak": 40}, range(10, 14))
    for number in range(10, 16):
        draw(number + 6, 50).save(first / f"p{number:03}" / "wrong.png")
        draw(number + 50, 0).save(first / f"p{number:03}" / "stranger.png")
    draw(7, 50).save(first / HOSTILE / "wrong.png")
    copy = ImageEnhance.Brightness(ImageOps.mirror(draw(2, 0))).enhance(1.05)
    copy.save(first / "p002" / "copy.jpg", quality=85)
    Image.new("RGB", (32, 32), "grey").save(first / "p004" / "blank.png")
    (first / "p004" / "broken.png").write_bytes(b"no image")
    write_people(folder / "test", range(40, 46), range(3))
    return folder


def arguments(folder, out, *options):
    sets = folder / "first", folder / "second", "--against", folder / "test"
    return ["data", "merge", folder / "model", *sets, "--out", out, *options]


def merged(folder, out, *options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_PART", 32)
        return succeed(*arguments(folder, out, *options))


@pytest.fixture(scope="module")
def finished(folder):
    merged(folder, folder / "out")
    return folder / "out"


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def rows_of(out):
    with (out / "decisions.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def identities(out):
    """By each packed image's former path."""
    packed = open_dataset(out)
    return {packed.origin(i): packed.class_names[label] for i, label in enumerate(packed.labels)}


def contents(out):
    return {path.name: path.read_bytes() for path in out.iterdir() if path.is_file()}


def no_embedding(monkeypatch):
    monkeypatch.setattr(Embedder, "_features", lambda *_: pytest.fail("It embeds."))


def test_each_fault_is_mended_and_every_image_has_its_row(finished):
    found = identities(finished)
    assert found["again/10.png"] == found["p003/0.png"] == "p003"
    assert (found["p001/0.png"], found["p001/10.png"]) == ("p001", "p001 (2)")
    assert (found["p005/0.png"], found["p005/5.png"]) == ("p005", "p005 (2)")
    assert [found[f"p{n:03}/wrong.png"] for n in range(10, 16)] == [f"p0{n}" for n in range(16, 22)]
    assert (found[f"{HOSTILE}/0.png"], found[f"{HOSTILE}/wrong.png"]) == (HOSTILE, "p007")
    rows = rows_of(finished)
    assert {row["path"]: row["reason"] for row in rows if row["action"] == "drop"} == {
        **{f"leak/{shot}.png": "test person" for shot in range(10, 14)},
        **{f"p{n:03}/stranger.png": "stranger" for n in range(10, 16)},
        **{"p002/copy.jpg": "copy", "p004/blank.png": "no face", "p004/broken.png": "unreadable"},
    }
    assert (len(rows), len(found)) == (157, 157 - 13)
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


def test_a_stopped_job_and_two_ranks_give_the_same_bytes(ranks, folder, finished, tmp_path):
    embed, parts = store.Store._embed_part, []

    def stopping(self, images, indices, listed):
        parts.append(indices.start)
        if parts == [0, 32, 64]:
            raise SystemExit(137)
        return embed(self, images, indices, listed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store.Store, "_embed_part", stopping)
        with pytest.raises(AssertionError):
            merged(folder, tmp_path / "stopped")
        merged(folder, tmp_path / "stopped")
    assert parts == [0, 32, 64, 64, 96, 128]
    ranks(2, merged, folder, tmp_path / "two")
    assert contents(tmp_path / "stopped") == contents(tmp_path / "two") == contents(finished)


@pytest.mark.parametrize("in_place", [False, True])
def test_edits_in_a_spreadsheet_are_applied_and_guarded(folder, out, monkeypatch, in_place):
    expected, rows = identities(out), {row["path"]: row for row in rows_of(out)}
    rows["p010/stranger.png"]["action"] = "Keep"
    rows["p011/wrong.png"]["action"] = "keep"
    rows["p000/1.png"]["action"] = "drop"
    rows["p000/2.png"]["identity"] = "Zoë"
    expected |= {"p010/stranger.png": "p010", "p011/wrong.png": "p011", "p000/2.png": "Zoë"}
    del expected["p000/1.png"]
    edited = out / "decisions.csv" if in_place else out.parent / "edited.csv"
    with edited.open("w", encoding="cp1252", newline="") as file:
        columns = list(reversed(rows["p000/1.png"]))
        writer = csv.DictWriter(file, columns, delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"score": "0,5"} for row in reversed(rows.values()))
    no_embedding(monkeypatch)
    if in_place:
        assert "--decisions" in refusal(*arguments(folder, out, "--overwrite"))
    merged(folder, out, "--decisions", edited)
    assert identities(out) == expected
    merged(folder, out, "--overwrite")
    assert identities(out) == expected
    monkeypatch.undo()
    merged(folder, out.parent / "other", "--decisions", out / "decisions.csv")
    assert identities(out.parent / "other") == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("SET,p000/9.png,drop", "has no image 'p000/9.png'"),
        ("elsewhere,p000/1.png,drop", "none of this merge's sets"),
        ("SET,p000/1.png,delete", "must be keep, drop"),
        ("SET,p000/1.png,move", "move with an identity"),
        ("SET,p000/1.png,move,1.2E+11", "rounded"),
        ("SET,p000/0.png,keep", "an earlier row"),
    ],
)
def test_a_bad_decision_is_refused_with_its_line(folder, finished, out, row, message):
    text = f"set,path,action,identity\nSET,p000/0.png,drop\n{row}\n"
    (edits := out.parent / "edits.csv").write_text(text.replace("SET", str(folder / "first")))
    said = refusal(*arguments(folder, out, "--decisions", edits))
    assert f"{edits}, line 3" in said
    assert message in said
    assert contents(out) == contents(finished)


TICKS = """
const box = (text) => all("input").find((input) => input.dataset.line.includes(text));
["p010/stranger.png", "x/wrong.png", "again/10.png"].forEach((name) => box(name).click());
const typed = all(".face input").find((input) => input.dataset.line.includes("p011/stranger.png"));
typed.value = '=Zoë, "Z"';
typed.dispatchEvent(new Event("input", {bubbles: true}));
return {joins: all("strong").filter((title) => title.innerText.includes("(joined)")).length,
  saved: decodeURIComponent(all("#save")[0].href.split(",")[1]), tags: all("u").length};"""


@needs_chromium
def test_ticks_in_a_browser_undo_decisions(folder, out, monkeypatch):
    page = in_chromium(out / "review.html", TICKS)
    (changes := out.parent / "changes.csv").write_text(page["saved"])
    before = identities(out)
    no_embedding(monkeypatch)
    merged(folder, out, "--decisions", changes)
    changed = dict(identities(out).items() - before.items())
    assert len({changed.pop(f"again/{shot}.png") for shot in range(10, 14)}) == 1
    assert changed == {
        "p010/stranger.png": "p010",
        f"{HOSTILE}/wrong.png": HOSTILE,
        "p011/stranger.png": '=Zoë, "Z"',
    }
    assert (page["tags"], page["joins"]) == (0, 1)
    assert "p010: kept (edited). Tick to undo." in (out / "review.html").read_text()


def test_a_rerun_follows_the_sources_and_keeps_no_former_embedding(folder, tmp_path):
    faces, out = write_people(tmp_path / "faces", range(8), range(4)), tmp_path / "out"
    succeed(*(command := ["data", "merge", folder / "model", faces, "--out", out]))
    before = {path for path in out.rglob("*.npy") if len(np.load(path)) == 32}
    shutil.rmtree(faces / "p003")
    succeed(*command)
    assert set(identities(out).values()) == {f"p00{n}" for n in range(8) if n != 3}
    assert [path.exists() for path in before] == [False]


def test_nothing_else_is_replaced(folder, out):
    command = ["data", "merge", folder / "model", folder / "first", "--out"]
    assert "--overwrite" in refusal(*command, out)
    assert "must not change" in refusal(*command, folder / "first" / "merged")
    assert "input" in refusal(*command, folder, "--overwrite")


def test_photographs_are_aligned_or_refused(shared, tmp_path):
    model, photos = shared / "models" / "edgeface_xxs.pt", tmp_path / "photos"
    people = sorted((shared / "faces" / "lfw_photos").iterdir())[:6]
    for person in people:
        shutil.copytree(person, photos / person.name)
    extra = sorted((photos / people[0].name).iterdir())[0]
    extra.rename(photos / people[1].name / "wrong.jpg")
    command = ["data", "merge", model, photos, "--out", tmp_path / "out"]
    assert "--detect" in refusal(*command)
    succeed(*command, "--detector", shared / "models" / "face_detection_yunet_2023mar.onnx")
    assert identities(tmp_path / "out")[f"{people[1].name}/wrong.jpg"] == people[0].name
    assert open_dataset(tmp_path / "out").picture(0).size == (112, 112)
