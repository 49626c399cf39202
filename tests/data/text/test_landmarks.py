import tracemalloc
import unicodedata

import numpy as np
import pytest

from recognition.curation.pack import pack
from recognition.data import ALIGNMENT_TEMPLATE, align_face, open_dataset
from recognition.data.files import ImageFiles
from recognition.data.index.names import LazyNames
from recognition.data.text.landmarks import landmarks_for
from recognition.data.views import FacesInPhotos
from recognition.errors import InputError
from tests.cli.commands import refusal, succeed
from tests.data.makers import identities, people, write_files
from tests.drawn_faces import write_model

FILES = people({"#1": 2, "Zoë": 1, "bob lee": 1}, (130, 130))
POINTS = {name: (ALIGNMENT_TEMPLATE + 3 * place).round(3) for place, name in enumerate(FILES)}
EXPECTED = np.float32(list(POINTS.values()))


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "set", FILES)


def numbers(points):
    return " ".join(map(str, points.ravel()))


def write(folder, points, spell=str):
    text = "".join(f"{spell(name)} {numbers(face)}\n" for name, face in points.items())
    return write_files(folder, {"points.txt": text}) / "points.txt"


@pytest.mark.parametrize(
    "spell",
    [
        str,
        "/data/set/{}".format,
        lambda name: "C:\\set\\" + name.replace("/", "\\"),
        lambda name: name.replace(".jpg", ".png"),
        lambda name: unicodedata.normalize("NFD", name),
    ],
)
def test_a_file_may_name_its_images_otherwise(folder, spell):
    path = write(folder, dict(reversed(POINTS.items())), spell)
    np.testing.assert_array_equal(landmarks_for(open_dataset(folder), path), EXPECTED)


def test_a_name_may_be_shorter_and_have_no_suffix(tmp_path):
    images = ImageFiles(tmp_path, ["a/#1/x.jpg", "a/bob/y.jpg", "a/bob/y.jpg"])
    path = write(tmp_path, {"bob/y": EXPECTED[0], "#1/x": EXPECTED[1]})
    np.testing.assert_array_equal(landmarks_for(images, path), EXPECTED[[1, 0, 0]])


def test_the_keys_of_a_packed_set_are_not_taken_for_file_names(tmp_path):
    files = dict.fromkeys(["x/2.jpg", "y/1.jpg"], FILES["#1/1.jpg"])
    pack(open_dataset(write_files(tmp_path / "a", files)), tmp_path / "b")
    for first, second in (("x/2.jpg", "y/1.jpg"), ("1", "2")):
        path = write(tmp_path, {first: EXPECTED[0], second: EXPECTED[1]})
        np.testing.assert_array_equal(
            landmarks_for(open_dataset(tmp_path / "b"), path), EXPECTED[:2]
        )


@pytest.mark.parametrize("separator", ["\t", " "])
@pytest.mark.parametrize(
    "row", ["{name}|{label}|{xy}", "{name}|p{label}|{xy}", "0|{name}|{label}|9|9|99|99|{xx}"]
)
def test_one_file_gives_labels_and_landmarks(folder, separator, row):
    lines = []
    for label, (name, face) in zip("7789", POINTS.items(), strict=True):
        xy, xx = (numbers(points).replace(" ", "|") for points in (face, face.T))
        lines.append(row.format(name=name, label=label, xy=xy, xx=xx).replace("|", separator))
    path = write_files(folder, {"both.txt": "\n".join(lines)}) / "both.txt"
    succeed("data", "pack", path, folder.parent / "packed", "--landmarks", path, "--lossless")
    packed = open_dataset(folder.parent / "packed")
    assert [label.lstrip("p") for label in identities(packed)] == list("7789")
    for index, (name, face) in enumerate(POINTS.items()):
        assert packed.image(index).equal(align_face(folder / name, face))


@pytest.mark.parametrize("end", ["", " 1"])
def test_a_coordinate_or_a_score_is_never_taken_for_a_label(folder, end):
    text = "".join(f"{name} {numbers(face.round())}{end}\n" for name, face in POINTS.items())
    with pytest.raises(InputError, match="unclear which column"):
        open_dataset(write_files(folder, {"points.txt": text}) / "points.txt")


def test_embed_refuses_five_x_and_then_five_y(folder, tmp_path):
    write_model(tmp_path / "model")
    path = write(folder, {name: face.T for name, face in POINTS.items()})
    arguments = [tmp_path / "model", folder, "--landmarks", path, "--out", tmp_path / "e.npz"]
    assert "all x before all y" in refusal("embed", *arguments)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (ALIGNMENT_TEMPLATE, ""),
        (ALIGNMENT_TEMPLATE + np.array([0, 45]), ""),  # The edge cuts off the mouth.
        (ALIGNMENT_TEMPLATE * [0.1, 1], ""),  # in profile
        (ALIGNMENT_TEMPLATE * 3, "lie outside"),
        (ALIGNMENT_TEMPLATE - 100, "lie outside"),
        (ALIGNMENT_TEMPLATE[:, ::-1], "do not form a face"),
    ],
)
def test_landmarks_that_cannot_be_right_are_named(folder, tmp_path, caplog, points, message):
    images, path = open_dataset(folder), write(folder, POINTS | {"Zoë/1.jpg": points})
    found = landmarks_for(images, path)
    assert pack(images, tmp_path / "packed", landmarks=found).skipped == bool(message)
    assert not message or "Zoë/1.jpg" in (tmp_path / "packed/skipped.txt").read_text()
    if message == "lie outside":
        with pytest.raises(InputError, match=r"Zoë/1\.jpg lie outside"):
            FacesInPhotos(images, found).image(2)
    else:
        assert message in caplog.text
        assert len(FacesInPhotos(images, found)) == len(images) - bool(message)


def test_the_landmarks_of_larger_photographs_are_reported_before_the_work(folder):
    path = write(folder, {name: face * 4 for name, face in POINTS.items()})
    with pytest.raises(InputError, match="which is 130×130"):
        landmarks_for(open_dataset(folder), path)


@pytest.mark.parametrize("above", ["", "/a/long/way/down/"])
def test_once_its_encoding_is_known_a_line_takes_at_most_100_bytes(tmp_path, monkeypatch, above):
    monkeypatch.setattr("recognition.data.text.tables._encoding_of", lambda file, path: "utf_8")

    def peak(count):
        images = ImageFiles(tmp_path, LazyNames(count, lambda i: f"0_0_{i // 20:07}/0_{i}.jpg"))
        names = map(images.image_name, range(count))
        path = write(tmp_path, dict.fromkeys(names, POINTS["#1/1.jpg"]), f"{above}{{}}".format)
        tracemalloc.start()
        found = landmarks_for(images, path)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(found) == count
        return most

    assert peak(4_200) - peak(2_100) <= 100 * 2_100
