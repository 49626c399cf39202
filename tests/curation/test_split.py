import numpy as np
import pytest
from PIL import Image, ImageOps

from recognition.data import open_dataset
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import write_people

SIDES = ("train", "validation", "test")


def split(source, out, *options):
    succeed("data", "split", source, out, *options)
    return [set(open_dataset(out / side).class_names) for side in SIDES if (out / side).exists()]


def test_people_are_divided_reproducibly_and_no_image_is_lost(tmp_path):
    faces = write_people(tmp_path / "faces", range(200), range(2))
    sides = split(faces, tmp_path / "a", "--test", 0.25)
    assert list(map(len, sides)) == pytest.approx([130, 20, 50], abs=12)
    parts = [open_dataset(tmp_path / "a" / side) for side in SIDES]
    files = sorted(own.origin(index) for own in parts for index in range(len(own)))
    assert files == sorted(str(path.relative_to(faces)) for path in faces.glob("*/*"))
    assert split(faces, tmp_path / "b", "--test", 0.25, "--seed", 1) != sides
    again = split(faces, tmp_path / "a", "--test", 0.25, "--validation", 0, "--overwrite")
    assert again == [sides[0] | sides[1], sides[2]]


@pytest.mark.parametrize("seed", range(3))
def test_nobody_changes_sides_as_a_set_grows(tmp_path, seed):
    people, before = np.random.default_rng(seed).permutation(999).tolist(), [set()] * 3
    for count in (60, 65, 66, 110):
        faces = write_people(tmp_path / "faces", people[:count], range(2))
        after = split(faces, tmp_path / "sets", "--seed", seed, "--test", 0.2, "--overwrite")
        assert all(old <= new for old, new in zip(before, after, strict=True))
        before = after


def test_people_who_share_a_picture_stay_on_one_side_and_never_leave_training(tmp_path):
    faces, shares = write_people(tmp_path / "faces", range(60), range(2)), ["--test", 0.4]
    shares += ["--validation", 0.3]
    trained = split(faces, tmp_path / "apart", *shares)[0]
    for person in range(0, 60, 2):
        picture = Image.open(faces / f"p{person:03}" / "0.png")
        copies = picture, picture.resize((48, 48)), picture.convert("L"), ImageOps.mirror(picture)
        copy = copies[person // 2 % 4]
        copy.save(faces / f"p{person + 1:03}" / "copy.jpg", quality=90)
    sides = split(faces, tmp_path / "out", *shares)
    assert all(f"p{int(name[1:]) ^ 1:03}" in side for side in sides for name in side)
    assert trained <= sides[0]


def test_too_few_people_are_refused_with_a_seed_that_does(tmp_path):
    faces = write_people(tmp_path / "faces", range(5), range(2))
    assert "too few" in refusal("data", "split", faces, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [faces]
    message = refusal("data", "split", write_people(faces, range(9), range(2)), tmp_path / "out")
    seed = message.partition("--seed ")[2].split()[0]
    assert min(map(len, split(faces, tmp_path / "out", "--seed", seed))) >= 2


def test_it_advises_no_option_of_pack(tmp_path, caplog):
    faces = write_people(tmp_path / "faces", range(60), range(2))
    Image.linear_gradient("L").save(faces / "p000" / "photograph.png")
    (faces / "p001" / "broken.png").write_bytes(b"")
    split(faces, tmp_path / "out")
    assert "broken.png" in caplog.text
    messages = caplog.text.replace("--validation and --overwrite", "")
    assert "--" not in messages.replace("--validation", "").replace("--test", "")


def test_a_side_that_is_too_small_to_use_is_named(tmp_path, caplog):
    split(write_people(tmp_path / "faces", range(40), range(2)), tmp_path / "out", "--seed", 1)
    assert "a FAR of 0.05 needs 12" in caplog.text
    assert "neither training nor `evaluate` can use it" in caplog.text
