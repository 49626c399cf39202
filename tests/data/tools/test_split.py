import shutil

import pytest
from PIL import Image

from recognition.data import open_dataset, open_pair_set
from recognition.data.tools.overlap import overlaps
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import write_people
from tests.training.runs import run, settings

SIDES = ("train", "validation", "test")


def split(source, out, *options):
    succeed("data", "split", source, out, *options)
    return [set(open_dataset(out / side).class_names) for side in SIDES if (out / side).exists()]


def test_people_are_divided_reproducibly_and_no_image_is_lost(tmp_path):
    faces = write_people(tmp_path / "faces", range(40), range(3))
    sides = split(faces, tmp_path / "a", "--test", 0.25)
    assert list(map(len, sides)) == [26, 4, 10]
    parts = [open_dataset(tmp_path / "a" / side) for side in SIDES]
    files = sorted(own.origin(index) for own in parts for index in range(len(own)))
    assert files == sorted(str(path.relative_to(faces)) for path in faces.glob("*/*"))
    assert split(faces, tmp_path / "b", "--test", 0.25) == sides
    assert split(faces, tmp_path / "c", "--test", 0.25, "--seed", 1) != sides
    assert split(faces, tmp_path / "d", "--test", 0.25, "--validation", 0)[1] == sides[2]


@pytest.mark.parametrize("seed", range(4))
def test_people_who_share_a_picture_stay_on_one_side(tmp_path, seed):
    faces = write_people(tmp_path / "faces", range(20), range(2))
    for person in range(0, 20, 2):
        picture = Image.open(faces / f"p{person:03}" / "0.png")
        copy = [picture, picture.resize((48, 48)), picture.convert("L")][person % 3]
        copy.save(faces / f"p{person + 1:03}" / "copy.jpg", quality=90)
    sides = split(faces, tmp_path / "out", "--test", 0.3, "--validation", 0.3, "--seed", seed)
    assert list(map(len, sides)) == [8, 6, 6]
    assert all(f"p{int(name[1:]) ^ 1:03}" in side for side in sides for name in side)


def test_too_few_people_and_a_used_folder_are_refused(tmp_path):
    faces = write_people(tmp_path / "faces", range(5), range(2))
    assert "too few" in refusal("data", "split", faces, tmp_path / "out")
    assert "not an empty folder" in refusal("data", "split", faces, tmp_path)
    assert list(tmp_path.iterdir()) == [faces]


def test_training_warns_of_shared_people_and_shared_images(tmp_path, capsys):
    faces = write_people(tmp_path / "faces", {"Ann_Lee": 0, "7": 1, "bob": 2}, range(6))
    other = write_people(tmp_path / "other", {"cy": 3, "7": 4, "di": 5}, range(6))
    assert not list(overlaps(open_dataset(faces), {"other": open_pair_set(other)}))
    write_people(other, {"ann lee": 0}, range(10, 14))
    shutil.copy(faces / "bob" / "2.png", other / "cy" / "stray.png")
    run(settings(faces, tmp_path / "run", f"eval.sets=[{other}]", "train.max_steps=1"))
    printed = "".join(capsys.readouterr())
    assert "1 of the 3 people in other, such as 'ann lee'" in printed
    assert "images in other are in the training set too, such as 'bob/2.png'" in printed
