"""No command destroys what it or another reads, or leaves a hidden part of a file."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from recognition.backbones import build_backbone, complete_spec
from recognition.models import save_model
from tests.cli.commands import command, refusal, succeed
from tests.drawn_faces import write_people
from tests.training.runs import run, settings


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    faces = write_people(folder / "faces", range(12), range(4))
    run(settings(faces, folder / "run", "train.max_steps=2"))
    succeed("data", "pack", faces, folder / "packed")
    succeed("data", "pairs", faces, faces / "pairs.txt")
    names = sorted(path.relative_to(folder) for path in faces.glob("*/*.png"))
    (folder / "list.txt").write_text("".join(f"{name} {name.parent.name}\n" for name in names))
    (folder / "labels.csv").write_text("path,label\n")
    (faces / "notes.json").write_text('{"camera": "left"}')
    np.savez(faces / "landmarks.npz", points=np.zeros(3))
    (folder / "link.json").symlink_to("packed/train.rec")
    return folder


@pytest.fixture
def here(stock, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stock, tmp_path / "here", symlinks=True))


@pytest.mark.parametrize(
    "line",
    [
        "data check packed --json packed/train.rec",
        "data check packed/train.rec --json packed/train.idx",
        "data check packed/train.rec --json packed/identities.json",
        "data check packed --json link.json",
        "data check faces --write-exclusions faces/pairs.txt",
        "data check faces --json faces/notes.json",
        "data check faces --contact-sheet faces/p001/1.png",
        "data check list.txt --contact-sheet faces/p001/1.png",
        "data check list.txt --json faces/p001/1.png",
        "data check list.txt --write-exclusions list.txt",
        "data check faces --json labels.csv",
        "evaluate run faces --json run/metrics.jsonl",
        "evaluate run/model faces --json run/config.yaml",
        "evaluate run/model faces --json run/checkpoints/step-00000002/manifest.json",
        "evaluate run/model faces --report run/checkpoints/step-00000002/trainer.safetensors",
        "evaluate run own=faces --report faces/pairs.txt",
        "identify run faces/p001/1.png --aligned --gallery list.txt --json list.txt",
        "embed run faces --out faces/landmarks.npz",
        "export run --format arcface-torch --out packed/train.rec",
    ],
)
def test_a_file_of_a_set_a_model_or_a_run_is_never_replaced(here, line):
    target = Path(line.split()[-1])
    before = target.read_bytes()
    assert "so it is not replaced" in refusal(*line.split())
    assert target.read_bytes() == before


@pytest.mark.parametrize(
    "line",
    [
        "data check packed --json packed/report.json",
        "data check faces --write-exclusions faces/exclude.txt",
        "data check faces --write-exclusions exclude.csv",
        "data check faces --contact-sheet faces/sheet.png",
        "evaluate run faces --json run/scores.json",
        "evaluate run faces --report run/report.html",
        "identify run faces/p001/1.png --aligned --threshold 0 --gallery faces --json faces/a.json",
        "embed run faces --out faces/all.npz",
    ],
)
def test_an_earlier_output_is_replaced_even_among_the_inputs(here, line):
    target = Path(line.split()[-1])
    succeed(*line.split())
    first = target.stat().st_ino
    succeed(*line.split())
    assert target.stat().st_ino != first


def test_one_output_does_not_replace_another_of_the_same_command(here):
    assert "Name two" in refusal("data", "check", "faces", "--json=a", "--write-exclusions=./a")
    assert not Path("a").exists()


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def with_little_room(folder, arguments):
    with chdir(folder), files_of_at_most(2000):
        return tuple(command(*arguments))


@pytest.mark.parametrize(
    "line", ["embed run faces --out all.npz", "data pack faces new", "export net --out net.pt"]
)
def test_a_full_disk_is_named_and_leaves_no_part(here, ranks, line):
    spec = complete_spec({"name": "mobilefacenet"})
    if "net" in line:
        Path("net").mkdir()
        save_model("net", build_backbone(**spec), spec)
    status, _, message = ranks(1, with_little_room, Path.cwd(), line.split())[0]
    assert status == 1
    assert f"{line.split()[-1]} could not be written: File too large. Free some space" in message
    assert not list(Path().glob(".partial-*"))


def test_a_full_scratch_folder_is_named(here):
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("recognition.data.tools.check.check_dataset", side_effect=full):
        assert "(TMPDIR)" in refusal("data", "check", "faces")


def terminated_while_writing(folder, arguments):
    def terminate(path):
        if list(Path().glob(".partial-*")):
            os.kill(os.getpid(), signal.SIGTERM)

    with chdir(folder), mock.patch("recognition.files.flush_to_disk", terminate):
        return command(*arguments).status


@pytest.mark.parametrize("line", ["embed run faces --out all.npz", "data pack faces new"])
def test_sigterm_leaves_no_hidden_part(here, ranks, line):
    before = set(Path().iterdir())
    assert ranks(1, terminated_while_writing, Path.cwd(), line.split()) == [143]
    assert set(Path().iterdir()) == before


def test_errors_and_warnings_spell_out_terminal_escapes(tmp_path):
    folder = write_people(tmp_path / "a\x1b[2Jb", range(2), range(2))
    (folder / "loose.png").write_bytes(next(folder.glob("*/*.png")).read_bytes())
    check = [sys.executable, "-m", "recognition", "data", "pairs", folder, folder / "p000"]
    shown = subprocess.run(check, capture_output=True, text=True).stderr
    assert "\x1b" not in shown
    assert shown.count("a\\x1b[2Jb") >= 2
