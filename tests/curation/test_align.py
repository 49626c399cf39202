import csv
import os
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from recognition.curation.align import AlignedTree, _Job
from recognition.curation.journal import open_journal
from recognition.data import open_dataset, open_images
from recognition.outputs.record import RECORD_FILE
from tests.cli.commands import command, refusal, succeed
from tests.data.makers import read_landmarks
from tests.inference.album import heic
from tests.marked_faces import marked_face, photograph, write_album, write_marks_model

pytestmark = pytest.mark.usefixtures("marks")
ALBUM = {
    **{f"ann/{shot}.png": [(0, shot)] for shot in range(4)},
    **{f"=bob/trip/{shot}.png": [(1, shot)] for shot in range(40)},
    "ann/beside.png": [(7, 0), (0, 5)],
    "ann/stranger.png": [(8, 0)],
    "ann/view.png": [],
}


def align(folder, out, *options):
    return succeed("data", "align", folder / "album", folder / out, *options)


def shows(path, person, shot):
    difference = np.asarray(Image.open(path), float) - np.asarray(marked_face(person, shot))
    return np.abs(difference).mean() < 3


def review(folder):
    with (folder / "review.csv").open(encoding="utf-8-sig") as file:
        return {row["photograph"]: (row["written"], row["reason"]) for row in csv.DictReader(file)}


def files(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("[!.]*.*")}


def test_the_tree_is_kept_and_what_is_left_out_is_listed(tmp_path):
    album, out = write_album(tmp_path / "album", ALBUM), tmp_path / "out"
    (album / "ann" / "broken.jpg").write_bytes(b"\xff\xd8")
    for name in ("phone.HIF", "0.heic"):
        (album / "ann" / name).write_bytes(heic(photograph((0, 9)).resize((800, 320)), None))
    assert "48 faces" in align(tmp_path, "out")
    listed = open_images(out)
    names = {*ALBUM, "ann/phone.jpg", "ann/0.heic.jpg"} - {"ann/view.png"}
    assert set(map(listed.image_name, range(len(listed)))) == names
    assert shows(out / "=bob/trip/3.png", 1, 3)
    assert shows(out / "ann/beside.png", 7, 0)
    assert review(out).keys() == {"ann/view.png", "ann/broken.jpg"}
    page = (out / "review.html").read_text()
    assert ("ann/view.png: no face" in page, "other faces of ann" in page) == (True, True)

    assert len(read_landmarks(out / "landmarks.txt")) == 48
    options = ["--landmarks", out / "landmarks.txt", "--lossless", "--max-unreadable-share", 0.1]
    succeed("data", "pack", album, tmp_path / "packed", *options)
    packed = open_dataset(tmp_path / "packed")
    difference = np.asarray(packed.picture(0), int) - Image.open(out / packed.origin(0))
    assert (len(packed), np.abs(difference).max() <= 2) == (48, True)


def test_a_model_chooses_the_folders_person_and_doubts_a_stranger(tmp_path):
    write_album(tmp_path / "album", ALBUM)
    align(tmp_path, "out")
    align(tmp_path, "out", "--model", write_marks_model(tmp_path / "model"))
    assert shows(tmp_path / "out/ann/beside.png", 0, 5)
    assert shows(tmp_path / "out/ann/stranger.png", 8, 0)
    assert review(tmp_path / "out")["ann/stranger.png"] == ("yes", "unlike the others")
    assert read_landmarks(tmp_path / "out/landmarks.txt")["ann/beside.png"].max() < 130


@pytest.mark.parametrize("with_model", [False, True])
def test_a_stopped_job_carries_on_and_ends_as_a_whole_one(tmp_path, monkeypatch, marks, with_model):
    album = write_album(tmp_path / "album", ALBUM)
    options = ["--model", write_marks_model(tmp_path / "model")] * with_model
    align(tmp_path, "whole", *options, "--workers", 2)
    write, written = AlignedTree.write, []

    def interrupted(tree, index, encoded):
        if len(written) == 35:
            raise KeyboardInterrupt
        written.append(write(tree, index, encoded))

    with monkeypatch.context() as patch:
        patch.setattr(AlignedTree, "write", interrupted)
        assert command("data", "align", album, tmp_path / "out", *options).status == 130
    assert "has not finished" in refusal("data", "split", tmp_path / "out", tmp_path / "sets")
    assert "35 photographs were done before" in align(tmp_path, "out", *options)
    assert files(tmp_path / "out") == files(tmp_path / "whole")

    looks = marks.looks
    align(tmp_path, "out", *options, "--workers", 0)
    assert marks.looks == looks
    write_album(album, {"ann/0.png": [], "ann/1.png": [(0, 20)]})
    (tmp_path / "out/ann/2.png").write_bytes(b"")
    assert "44 photographs were done before" in align(tmp_path, "out", *options)
    assert not (tmp_path / "out/ann/0.png").exists()
    assert shows(tmp_path / "out/ann/1.png", 0, 20)
    assert shows(tmp_path / "out/ann/2.png", 0, 2)


def test_any_name_is_listed_with_its_landmarks(tmp_path):
    names = ["ann/two\nlines.png", os.fsdecode(b"ann/\xff.png"), "#1/0.png"]
    write_album(tmp_path / "album", {name: [(0, 0)] for name in names})
    align(tmp_path, "out")
    assert all(shows(tmp_path / "out" / name, 0, 0) for name in names)
    assert set(read_landmarks(tmp_path / "out/landmarks.txt")) == set(names)
    assert not review(tmp_path / "out")


def test_nothing_of_the_users_is_written_over(tmp_path):
    album = write_album(tmp_path / "album", {"ann/0.png": [(0, 0)]})
    other = shutil.copytree(album, tmp_path / "other")
    align(tmp_path, "out")
    before = files(tmp_path)
    for source, out, message in (
        (album, album, "holds the other"),
        (album, album / "faces", "holds the other"),
        (album, other, "is not this command's file"),
        (other, tmp_path / "out", f"holds the faces of {album}"),
    ):
        assert message in refusal("data", "align", source, out)
    with closing(sqlite3.connect(tmp_path / "out" / ".align.sqlite")) as database:
        database.execute("BEGIN EXCLUSIVE")
        assert "Wait for it" in refusal("data", "align", album, tmp_path / "out")
    assert files(tmp_path) == before


def test_a_journal_of_version_1_still_opens(fixtures, tmp_path):
    with open_journal(shutil.copy(fixtures / "album_v1" / "align.sqlite", tmp_path)) as journal:
        entry = journal.get("ann/beside.png")
    assert (entry.found.size, entry.written, entry.found.embeddings.shape) == (
        (400, 160),
        1,
        (2, 48),
    )
    assert entry.found.faces[1].landmarks[0] == pytest.approx([48, 76], abs=0.5)


def test_the_faces_follow_photographs_that_are_renamed_moved_or_damaged(tmp_path):
    photos = {f"{name}/{n}.png": [(len(name), n)] for name in ("unnamed", "bob") for n in range(3)}
    album = write_album(tmp_path / "album", photos)
    (album / "bob/phone.heic").write_bytes(heic(photograph((3, 9)), None))
    align(tmp_path, "out")
    (album / "unnamed").rename(album / "ann")
    (album / "bob/0.png").rename(album / "ann/7.png")
    (album / "bob/1.png").write_bytes(b"damaged")
    (album / "bob/phone.heic").unlink()
    align(tmp_path, "out"), align(tmp_path, "fresh")
    assert files(tmp_path / "out") == files(tmp_path / "fresh")
    assert not (tmp_path / "out/unnamed").exists()
    assert not (tmp_path / "out/bob/1.png").exists()


@pytest.mark.parametrize("vanishes", [False, True])
def test_a_photograph_that_changes_meanwhile_leaves_no_bystander(tmp_path, monkeypatch, vanishes):
    album = write_album(tmp_path / "album", {k: v for k, v in ALBUM.items() if "ann" in k})
    find_faces, photo = _Job.find_faces, album / "ann/beside.png"

    def and_then_changed(*arguments):
        find_faces(*arguments)
        photo.unlink() if vanishes else Image.new("RGB", (40, 40)).save(photo)

    monkeypatch.setattr(_Job, "find_faces", and_then_changed)
    align(tmp_path, "out", "--model", write_marks_model(tmp_path / "model"))
    assert not (tmp_path / "out/ann/beside.png").exists()
    assert review(tmp_path / "out")["ann/beside.png"][0] == "no"


def test_another_album_does_not_sweep_away_the_faces_of_one_that_is_gone(tmp_path):
    write_album(tmp_path / "album", {"ann/0.png": [(0, 0)]})
    align(tmp_path, "out")
    moved = (tmp_path / "album").rename(tmp_path / "moved")
    assert "1 photographs were done" in succeed("data", "align", moved, tmp_path / "out")
    shutil.rmtree(moved)
    write_album(tmp_path / "album", {"bob/0.png": [(1, 0)]})
    assert "holds the faces of" in refusal("data", "align", tmp_path / "album", tmp_path / "out")
    align(tmp_path, "out", "--overwrite")
    assert open_dataset(tmp_path / "out").class_names[:] == ["bob"]


def test_swapped_arguments_leave_the_originals_as_they_are(tmp_path):
    album = write_album(tmp_path / "album", {"ann/0.png": [(0, 0)]})
    align(tmp_path, "out")
    before = {path: path.read_bytes() for path in album.rglob("*") if path.is_file()}
    for options in ([], ["--overwrite"]):
        assert "--overwrite" not in refusal("data", "align", tmp_path / "out", album, *options)
    assert {path: path.read_bytes() for path in album.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("fault", ["another drive", "unreadable", "faceless"])
def test_a_rerun_that_would_lose_many_faces_stops_first(tmp_path, fault):
    photos = {f"p{person}/{n}.png": [(person, n)] for person in range(6) for n in range(3)}
    album = write_album(tmp_path / "album", photos)
    align(tmp_path, "out")
    shutil.rmtree(album / "p5")
    align(tmp_path, "out")  # One person of six is no great loss.
    before = files(tmp_path / "out")
    for path in [*album.glob("p[0-3]/*")]:
        if fault == "another drive":
            path.unlink()
        else:
            path.write_bytes(b"damaged") if fault == "unreadable" else photograph().save(path)
    for _ in range(2):
        assert "remove 12 of the 15" in refusal("data", "align", album, tmp_path / "out")
    assert files(tmp_path / "out") == before
    align(tmp_path, "out", "--overwrite")
    assert open_dataset(tmp_path / "out").class_names[:] == ["p4"]


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_a_face_that_the_user_has_corrected_stays(tmp_path, is_earlier_release):
    album = write_album(tmp_path / "album", {f"ann/{n}.png": [(0, n)] for n in range(4)})
    align(tmp_path, "out")
    if is_earlier_release:
        (tmp_path / "out" / RECORD_FILE).unlink()
        with closing(sqlite3.connect(tmp_path / "out" / ".align.sqlite")) as database, database:
            database.execute("DELETE FROM settings WHERE key = 'has a record'")
    for number in (0, 1):
        marked_face(9, 9).save(tmp_path / f"out/ann/{number}.png")
    write_album(album, {"ann/0.png": [(0, 20)], "ann/2.png": [(0, 22)]})
    (album / "ann/1.png").unlink()
    assert "face(s) that you changed" in align(tmp_path, "out", "--overwrite")
    assert all(shows(tmp_path / f"out/ann/{number}.png", 9, 9) for number in (0, 1))
    assert shows(tmp_path / "out/ann/2.png", 0, 22)
