import json
import os
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from recognition.cli.arguments import make_parser
from recognition.cli.main import _run
from recognition.data import ALIGNMENT_TEMPLATE, open_dataset, open_pair_set
from recognition.errors import InputError
from tests.data.makers import chw, drawn, encoded, names, people, write_files

FILES = people({"=ann": 4, "#bob": 4, "cy lee": 4})


def run(*arguments):
    return _run(make_parser().parse_args(["data", *map(str, arguments)])) or 0


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "set", FILES)


def test_check_finds_what_is_wrong_and_its_exclusions_mend_it(folder, tmp_path, capsys):
    as_png = encoded(Image.open(folder / "=ann/2.jpg"), "PNG")
    faults = {"dee/1.jpg": FILES["=ann/1.jpg"], "=ann/5.png": as_png, "dee/2.jpg": b"broken"}
    write_files(folder, faults | {"dee/3.jpg": encoded(drawn(99, (50, 60)))})
    outputs = ["--json", tmp_path / "r.json", "--contact-sheet", tmp_path / "s.png"]
    assert run("check", folder, *outputs, "--write-exclusions", tmp_path / "drop.txt") == 1
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["images"], report["classes"]) == (16, 4)
    assert report["images_per_class"] == {"min": 3, "median": 4, "mean": 4, "max": 5}
    assert report["sizes"] == {"112x112": 14, "50x60": 1}
    assert [entry["image"] for entry in report["unreadable"]] == ["dee/2.jpg"]
    groups = [group["images"] for group in report["duplicates"]]
    assert groups == [["=ann/1.jpg", "dee/1.jpg"], ["=ann/2.jpg", "=ann/5.png"]]
    assert "2 group(s), of which 1 across identities" in capsys.readouterr().out
    sheet = np.asarray(Image.open(tmp_path / "s.png")).transpose(2, 0, 1)
    np.testing.assert_array_equal(sheet[:, :112, :112], chw(FILES["#bob/1.jpg"]))
    kept = names(open_dataset(folder, exclude=tmp_path / "drop.txt"))
    assert set(kept) == set(FILES) - {"=ann/1.jpg"} | {"dee/3.jpg"}
    assert (
        run("pack", folder, tmp_path / "b", "--exclude", tmp_path / "drop.txt", "--size", 64) == 0
    )
    assert run("check", tmp_path / "b") == 0
    assert "64x64 (12)" in capsys.readouterr().out


def test_check_tells_a_training_list_from_a_pair_list(tmp_path):
    write_files(tmp_path, people({"a": 2, "b": 2}))
    lists = {
        "a/1.jpg 0\na/2.jpg 0\nb/1.jpg 1\nb/2.jpg 1\n": {"classes": 2},
        "a/1.jpg a/1.jpg 1\na/1.jpg b/1.jpg 0\nb/1.jpg a/1.jpg 1\n": {
            "pairs": 3,
            "pairs_of_one_image": 1,
            "repeated_pairs": 1,
            "contradictory_pairs": 1,
        },
    }
    for text, expected in lists.items():
        (tmp_path / "list.txt").write_text(text)
        assert run("check", tmp_path / "list.txt", "--json", tmp_path / "r.json") == 0
        assert expected.items() <= json.loads((tmp_path / "r.json").read_text()).items()


def test_pairs_are_the_same_as_a_list_and_as_a_bin(folder, tmp_path):
    outputs = [folder / "pairs.csv", tmp_path / "lists/pairs.txt", tmp_path / "pairs.bin"]
    contents = []
    for output in outputs:
        assert run("pairs", folder, output, "--seed", 3) == 0
        pair_set = open_pair_set(output)
        assert pair_set.same.tolist() == [True, False] * 10
        contents.append([pair_set.images.encoded(index) for index in pair_set.pairs.ravel()])
        assert run("check", output, "--contact-sheet", tmp_path / "sheet.jpg", "--overwrite") == 0
    assert contents[0] == contents[1] == contents[2]
    assert all(line.startswith(("./", "cy")) for line in outputs[0].read_text().splitlines())


@pytest.mark.parametrize("name", ["pairs.txt", "pairs.bin"])
def test_pairs_can_leave_out_a_broken_image(folder, tmp_path, name):
    write_files(folder, {"dee/1.jpg": b"broken", "dee/2.jpg": b"broken"})
    with pytest.raises(InputError, match="leave it out"):
        run("pairs", folder, tmp_path / name)
    run("check", folder, "--write-exclusions", tmp_path / "drop.txt")
    assert run("pairs", folder, tmp_path / name, "--exclude", tmp_path / "drop.txt") == 0
    assert run("check", tmp_path / name) == 0


def test_accents_survive_an_ascii_locale(tmp_path):
    text = "Zoë/1.jpg,Zoë\nZoë/1.jpg,李\n"
    write_files(tmp_path, people({"Zoë": 1, "ann": 1}) | {"list.csv": text})
    open_dataset(tmp_path)  # cached in this process's locale
    program = """
from recognition.cli.main import main
assert main(["data", "check", "."]) == main(["data", "check", "list.csv"]) == 0
"""
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | locale
    )
    assert rb"(identities Zo\xeb, \u674e)" in output


def test_pack_aligns(folder, tmp_path):
    points = " ".join(map(str, (ALIGNMENT_TEMPLATE + np.array([8, 0])).ravel()))
    (tmp_path / "points.txt").write_text("".join(f"./{name} {points}\n" for name in FILES))
    run("pack", folder, tmp_path / "packed", "--landmarks", tmp_path / "points.txt", "--lossless")
    aligned = open_dataset(tmp_path / "packed").image(0)
    np.testing.assert_allclose(
        aligned[:, :, :104].int(), chw(FILES["#bob/1.jpg"])[:, :, 8:], atol=1
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check set --contact-sheet sheet.pdf", "must end in"),
        ("check set --json set", "is a folder"),
        ("check set --workers -1", "0 or more"),
        ("pack set out --size 0", "The size is 0"),
        ("pack set set", "holds an input"),
        ("pack set out --landmarks absent.txt", "absent.txt does not exist"),
        ("pairs set out.bin --pairs 2000", "gives 20 pairs"),
        ("pairs set set", "exists"),
        ("pairs demo:test out.txt", "out.bin instead"),
    ],
)
def test_bad_requests(folder, monkeypatch, arguments, message):
    monkeypatch.chdir(folder.parent)
    with pytest.raises(InputError, match=message):
        run(*arguments.split())
    assert [path.name for path in folder.parent.iterdir()] == ["set"]


def test_check_counts_the_people_with_one_image(tmp_path, capsys):
    folder = write_files(tmp_path / "set", people({"ann": 1, "bob": 1, "cy": 2, "dee": 5}))
    assert run("check", folder, "--json", tmp_path / "r.json") == 0
    report, printed = json.loads((tmp_path / "r.json").read_text()), capsys.readouterr().out
    assert (report["classes_with_one_image"], report["images_per_class"]["median"]) == (2, 1.5)
    assert "4, of which 2 with one image" in printed
    assert "1 to 5, median 1.5" in printed
