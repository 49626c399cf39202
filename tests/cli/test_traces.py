"""What is deleted leaves nothing behind, and nothing private is opened up."""

import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from recognition.curation.journal import open_journal
from recognition.data import open_dataset
from recognition.files import atomic_path
from recognition.outputs.record import RECORD_FILE
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import write_model, write_people
from tests.marked_faces import write_album, write_marks_model


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch, marks):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def traces(*secrets):
    return [
        path
        for path in Path().rglob("*")
        for secret in secrets
        if secret in os.fsencode(path) or (path.is_file() and secret in path.read_bytes())
    ]


@pytest.mark.parametrize("changes_model", [False, True])
def test_align_leaves_nothing_of_someone_who_was_deleted(changes_model):
    photos = {
        f"{name}/{n}.png": [(len(name), n)] for name in ("ann", "withdrawn") for n in range(9)
    }
    write_album(Path("photos"), photos)
    align = ["data", "align", "photos", "faces", "--model", write_marks_model(Path("model"))]
    succeed(*align)
    open_dataset("faces"), open_dataset("photos")
    with open_journal(Path("faces/.align.sqlite")) as journal:
        embedding = journal.get("withdrawn/3.png").found.embeddings.tobytes()
    assert len(traces(embedding)) == 1
    Path("faces/notes.txt").write_text("the user's own")
    shutil.rmtree("photos/withdrawn")
    assert "9 photograph(s) have left" in succeed(
        *align[: 4 if changes_model else None], "--overwrite"
    )
    assert not traces(b"withdrawn", embedding)
    assert (len(open_dataset("faces")), Path("faces/notes.txt").exists()) == (9, True)


@pytest.mark.parametrize("deleted", ["people", "people/withdrawn", "people/withdrawn/0.png"])
def test_a_gallerys_embeddings_and_names_go_with_it(deleted):
    write_album(Path(), {"people/ann/0.png": [(0, 0)], "people/withdrawn/0.png": [(1, 0)]})
    (old := Path("cache/recognition/galleries-v1")).mkdir(parents=True)
    (old / "0.npz").write_text("withdrawn")
    identify = [
        "identify",
        write_marks_model(Path("model")),
        "people/ann/0.png",
        "--gallery=people",
        "--threshold=0.5",
    ]
    succeed(*identify)
    assert not [path for path in Path("cache").rglob("*") if path.is_file()]
    if deleted.endswith(".png"):
        Path(deleted).unlink()
        succeed(*identify)
        Path(deleted).parent.rmdir()
    else:
        shutil.rmtree(deleted)
    assert not traces(b"withdrawn")


def test_the_index_of_a_deleted_set_goes_when_any_other_is_opened():
    open_dataset(write_people(Path("gone"), {"withdrawn": 0, "ann": 1}, range(1)))
    shutil.rmtree("gone")
    assert traces(b"withdrawn")
    open_dataset(write_people(Path("other"), range(2), range(1)))
    assert not traces(b"withdrawn")


def test_a_rerun_removes_a_killed_jobs_files_and_not_a_living_ones():
    job = """import os, pathlib, recognition.files as files
with files.atomic_path(pathlib.Path("killed")) as path:
    path.write_text("a face")
    os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", job], env=os.environ | {"PYTHONPATH": sys.path[0]})
    Path(".partial-0123abcd-packed").write_text("a face")  # as earlier releases left them
    assert len(traces(b"a face")) == 2
    faces = write_people(Path("faces"), range(2), range(2))
    with atomic_path(Path("living")) as path:
        path.write_text("whole")
        succeed("data", "pack", faces, "packed")
    assert (traces(b"a face"), Path("living").read_text()) == ([], "whole")


@pytest.mark.parametrize("line", ["data split faces", "data pack faces", "import model"])
def test_a_private_destination_stays_private(line):
    write_people(Path("faces"), range(60), range(2)), write_model(Path("model"))
    Path("out").mkdir(mode=0o700)
    for options in ([], ["--overwrite"]):
        succeed(*line.split(), "out", *options)
        assert stat.S_IMODE(Path("out").stat().st_mode) == 0o700
        assert [own.name for own in Path("out").glob(".*")] == [RECORD_FILE]


def test_a_replaced_report_keeps_its_permissions_and_shows_faces_only_if_asked():
    faces = write_people(Path("faces"), {f"secret{n}": n for n in range(6)}, range(4))
    evaluate = ["evaluate", write_model(Path("model")), faces, "--report", "report.html"]
    Path("report.html").touch(0o600)
    for options in (["--overwrite"], ["--no-faces"], ["--faces"]):
        succeed(*evaluate, *options)
        page = Path("report.html").read_text()
        assert ("secret" in page, "image/jpeg" in page) == (options == ["--faces"],) * 2
    assert stat.S_IMODE(Path("report.html").stat().st_mode) == 0o600


def test_a_read_only_destination_is_called_that(monkeypatch):
    write_album(Path("photos"), {"ann/0.png": [(0, 0)]})
    Path("out").mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != "out")  # also for root
    for line in ("align photos out", "pack photos out", "pairs photos out/new/pairs.bin"):
        assert "out is read-only" in refusal("data", *line.split())


def test_telemetry_is_off_before_any_library_reads_its_setting():
    names = ("HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING")
    code = f"""import os, recognition, huggingface_hub.constants as hub
print(hub.HF_HUB_DISABLE_TELEMETRY, *map(os.getenv, {names}))"""
    clean = {key: own for key, own in os.environ.items() if key not in names}
    done = subprocess.run([sys.executable, "-c", code], env=clean, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "1", "1", "false"]
