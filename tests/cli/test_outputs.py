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

import pytest

from recognition.backbones import build_backbone, complete_spec
from recognition.models import save_model
from recognition.outputs import OutputFolder
from tests.cli.commands import command, refusal, succeed
from tests.drawn_faces import write_model, write_people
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
        "data check faces --contact-sheet faces/p001/1.png",
        "data check list.txt --contact-sheet faces/p001/1.png",
        "data check list.txt --json faces/p001/1.png",
        "data check list.txt --write-exclusions list.txt",
        "data pairs list.txt faces/p001/1.png",
        "evaluate run faces --json run/metrics.jsonl",
        "evaluate run/model faces --json run/config.yaml",
        "evaluate run/model faces --json run/checkpoints/step-00000002/manifest.json",
        "evaluate run/model faces --report run/checkpoints/step-00000002/trainer.safetensors",
        "identify run faces/p001/1.png --aligned --gallery list.txt --json list.txt",
        "export run --format arcface-torch --out packed/train.rec",
    ],
)
def test_an_input_or_a_file_of_a_set_a_model_or_a_run_is_never_replaced(here, line):
    target = Path(line.split()[-1])
    before = target.read_bytes()
    assert "so it is not replaced" in refusal(*line.split(), "--overwrite")
    assert target.read_bytes() == before


@pytest.mark.parametrize(
    "line", ["data pack faces .", "data pack packed packed", "import run run/model"]
)
def test_nor_is_such_a_folder(here, line):
    assert "so it is not replaced" in refusal(*line.split(), "--overwrite")


@pytest.mark.parametrize(
    "line",
    [
        "data check packed --json packed/report.json",
        "evaluate run faces --report run/report.html",
        "identify run faces/p001/1.png --aligned --threshold 0 --gallery faces --json faces/a.json",
        "runs run --csv table.csv",
        "evaluate run faces --table paper.tex",
    ],
)
def test_a_report_replaces_only_an_unchanged_report(here, line):
    succeed(*line.split())
    succeed(*line.split())
    (target := Path(line.split()[-1])).write_text(edited := f"{target.read_text()} my words")
    assert "--overwrite" in refusal(*line.split())
    assert target.read_text() == edited


@pytest.mark.parametrize(
    "line",
    [
        "data check faces --write-exclusions typed.txt",
        "data check faces --contact-sheet wedding.jpg",
        "data check faces --json notes.txt",
        "data pairs faces pairs.bin",
        "data pack faces out/property",
        "data split faces --test .3 --validation .3 --seed 3 out/train",
        "data audit run faces --out out/exclusions.txt",
        "data cluster run faces --threshold .5 --out people.csv",
        "embed run faces --out faces/all.npz",
        "embed run faces --out out/paths.npy",
        "import run out/model.json",
        "export net --format arcface-torch --out model.pt",
        "runs run --plot holiday.png",
    ],
)
def test_any_other_output_takes_overwrite_and_spares_its_neighbours(here, line):
    *arguments, target = line.split()
    arguments.append("out" if target.startswith("out/") else target)
    if "net" in arguments:
        write_model(Path("net"), {"name": "mobilefacenet", "blocks": [1, 1, 1, 1]}, images=2)
    Path("out").mkdir()
    for path in (target, "out/mine"):
        Path(path).write_text("the user's")
    if target.startswith("out/"):  # In a folder, even --overwrite replaces only our own files.
        assert "so it is not replaced" in refusal(*arguments, "--overwrite")
        assert Path(target).read_text() == "the user's"
        Path(target).unlink()
    assert "--overwrite" in refusal(*arguments)
    for _ in range(2):
        succeed(*arguments, "--overwrite")
    assert Path(target).is_dir() or Path(target).read_bytes() != b"the user's"
    assert Path("out/mine").read_text() == "the user's"


@pytest.mark.parametrize(
    ("line", "mine"),
    [
        ("data split faces out --test .3 --validation .3 --seed 3", "out/test/ann/1.jpg"),
        ("export run --bundle out", "out/checks/cheque.pdf"),
        ("export run --bundle out", "out/README.md"),
    ],
)
def test_the_users_own_folders_and_files_are_in_the_way(here, line, mine):
    Path(mine).parent.mkdir(parents=True)
    Path(mine).write_text("the user's")
    assert "so it is not replaced" in refusal(*line.split(), "--overwrite")
    assert [path for path in Path("out").rglob("*") if path.is_file()] == [Path(mine)]


@pytest.mark.parametrize(
    "line",
    [
        "data pack faces packed",
        "embed model faces --out embedded",
        "import run model",
        "export model --skip-runtime opencv --skip-runtime openvino --bundle bundle",
    ],
)
def test_a_folder_of_an_earlier_release_is_known_by_its_manifest(here, fixtures, line):
    shutil.copytree(fixtures / "outputs_ee93380", ".", dirs_exist_ok=True)
    shutil.rmtree("packed")
    shutil.copytree(fixtures / "packed_v1", "packed")
    (out := Path(line.split()[-1])).joinpath("mine").write_text("the user's")
    if out.name == "bundle":
        card = (out / "README.md").read_text()
        (out / "README.md").write_text(card.replace("## Limits", "## Limits, in my words"))
        assert "README.md" in refusal(*line.split(), "--overwrite")
        (out / "README.md").write_text(card)
    succeed(*line.split(), "--overwrite")
    assert {path.name for path in out.glob("[m.]*")} >= {"mine", ".recognition-record.jsonl"}


def test_one_job_at_a_time_writes_a_folder(here):
    with OutputFolder(Path("new").resolve(), "pack").claimed():
        assert "Another job is writing" in refusal("data", "pack", "faces", "new")
        assert "Another job is writing" in refusal("data", "merge", "run", "faces", "--out", "new")
    assert not Path("new").exists()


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
    with mock.patch("recognition.cli.sets.check_dataset", side_effect=full):
        assert "(TMPDIR)" in refusal("data", "check", "faces")


def terminated_while_writing(folder, arguments):
    def terminate(path):
        if list(Path().rglob(".partial-*")):
            os.kill(os.getpid(), signal.SIGTERM)

    with chdir(folder), mock.patch("os.fsync", terminate):
        return command(*arguments).status


@pytest.mark.parametrize("line", ["embed run faces --out all.npz", "data pack faces new"])
def test_sigterm_leaves_no_hidden_part(here, ranks, line):
    before = set(Path().iterdir())
    assert ranks(1, terminated_while_writing, Path.cwd(), line.split()) == [143]
    assert set(Path().iterdir()) == before


def test_errors_and_warnings_spell_out_terminal_escapes(tmp_path):
    folder = write_people(tmp_path / "a\x1b[2Jb", range(2), range(2))
    (folder / "loose.png").write_bytes(next(folder.glob("*/*.png")).read_bytes())
    check = [sys.executable, "-m", "recognition", "data", "pairs", folder, folder / "pairs.bin"]
    shown = subprocess.run(check, capture_output=True, text=True).stderr
    assert "\x1b" not in shown
    assert shown.count("a\\x1b[2Jb") >= 2
