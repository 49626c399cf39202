import pytest
import torch

from recognition.curation.check import kind_of
from recognition.data import open_pair_set
from recognition.data.text.pair_lists import read_pair_list
from recognition.errors import InputError
from tests.cli.commands import refusal, succeed
from tests.data.makers import drawn, encoded, people, write_files
from tests.drawn_faces import settled_backbone


def read(folder, text):
    return [pair[:3] for pair in read_pair_list(write_files(folder, {"p.txt": text}) / "p.txt")[0]]


def test_two_paths_are_genuine_if_their_folders_are_equal(tmp_path):
    write_files(tmp_path, people({"ann": 2, "bob lee": 1}, (8, 8)))
    pairs = [("ann/1.jpg", "ann/2.jpg", True), ("ann/1.jpg", "bob lee/1.jpg", False)]
    assert read(tmp_path, "".join(f"{a}\r\n{b}\r\n" for a, b, _ in pairs)) == pairs
    printed = succeed("data", "check", tmp_path / "p.txt")
    assert "2, of which 1 genuine" in printed
    assert "whether the folders are equal" in printed


@pytest.mark.parametrize("shots", [1, 2, 3])
def test_a_list_of_images_is_not_taken_for_pairs(tmp_path, shots):
    text = "".join(f"p{person}/{shot}.jpg\n" for person in range(40) for shot in range(shots))
    with pytest.raises(InputError, match="recognition data pairs"):
        read(tmp_path, text)
    assert kind_of(tmp_path / "p.txt") == "training"


@pytest.mark.parametrize(
    "parts",
    [
        ("name,imagenum1,imagenum2\na,1,2\n", "\ufeffname,imagenum1,name,imagenum2\na,1,b,1\n"),
        ("1\na\t1\t2\na\t1\tb\t1\n", "1\t1\nc\t1\t2\nc\t1\td\t1\n"),
        ("a.jpg,b.jpg,1\n", "first,second,same\na.jpg,c.jpg,0\n"),
        ("path1 path2 label\na.jpg b.jpg 1\n", "A B Same\na.jpg c.jpg 0\n"),
        ("file label\na.jpg 1\nb.jpg 1\n", "name same_person\na.jpg 0\nc.jpg 0\n"),
    ],
)
def test_joined_lists_read_as_their_parts_do(tmp_path, parts):
    expected = [pair for part in parts for pair in read(tmp_path, part)]
    assert {same for *_, same in expected} == {True, False}
    assert read(tmp_path, "".join(parts)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1\na 1 2\n1\nc 1 2\nc 1 d 1\n", "line 1: this header promises 2 pairs, but 1"),
        ("a,b,same,group\na.jpg,b.jpg,1,0\na,b,group,same\n", "line 3: this header orders"),
    ],
)
def test_faulty_joined_lists(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("row", ["{0}/{0}_0001.jpg {0}/{0}_0001.jpg 1\n", "{} 1 1\n"])
def test_a_pair_that_starts_with_a_hash_is_kept_if_its_image_exists(tmp_path, row):
    write_files(tmp_path / "far" / "away", {f"{who}/{who}_0001.jpg": b"" for who in ("#1", "a")})
    write_files(tmp_path, {"p.txt": "".join(map(row.format, ["#1", "#a", "a"]))})
    assert len(open_pair_set(tmp_path / "p.txt", images=tmp_path / "far" / "away")) == 2


@pytest.mark.parametrize("header", ["path1,path2,same,group\n", ""])
@pytest.mark.parametrize("groups", [("", "old"), ("young", "")])
def test_a_group_may_be_blank(tmp_path, header, groups):
    text = header + "a/1.jpg,a/2.jpg,1,{}\na/1.jpg,b/1.jpg,0,{}\n".format(*groups)
    pairs = read_pair_list(write_files(tmp_path, {"p.csv": text}) / "p.csv")[0]
    assert [(pair.same, pair.group) for pair in pairs] == [(True, groups[0]), (False, groups[1])]


def test_two_line_pairs_may_have_remarks_under_a_header(tmp_path):
    text = "file,same,remarks\na.jpg,1,blurred\nb.jpg,1,\n"
    assert read(tmp_path, text) == [("a.jpg", "b.jpg", True)]


GENUINE = ("ann/ann_0001.jpg", "ann/ann_0002.jpg", True)
IMPOSTOR = ("ann/ann_0003.jpg", "bob/bob_0004.jpg", False)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("imagenum2,name,imagenum1\n2,ann,1\n", [GENUINE]),
        ("name,imagenum1,imagenum2,note\nann,1,2,7\n", [GENUINE]),
        ("imagenum2,name,imagenum1,name\n4,bob,3,ann\n", [IMPOSTOR]),
        (",name,name.1,imagenum1,imagenum2\n0,ann,bob,3,4\n", [IMPOSTOR]),
        (",name,imagenum1,imagenum2\n0,ann,1,2\n", [GENUINE]),
        ("name,imagenum1,imagenum2,\nann,1,2,\nann,3,bob,4\n", [GENUINE, IMPOSTOR]),
        (",imagenum2,imagenum1,name\n,2,1,ann\n4,bob,3,ann\n", [GENUINE, IMPOSTOR]),
        ("name,imagenum1,imagenum2,,note\nann,1,2,,dark\nann,3,bob,4,\n", [GENUINE, IMPOSTOR]),
        ("ann 1 2 very dark\nann 3 bob 4 look alike\n", [GENUINE, IMPOSTOR]),
        (
            "ann/ann_0001.jpg ann/ann_0002.jpg 1 very dark\nann/ann_0003.jpg bob/bob_0004.jpg 0\n",
            [GENUINE, IMPOSTOR],
        ),
    ],
)
def test_columns_may_be_in_another_order_or_have_remarks_beside_them(tmp_path, text, expected):
    assert read(tmp_path, text) == expected


def test_swapped_labels_are_named(tmp_path):
    faces = {f"p{who}/{shot}.jpg": encoded(drawn(who)) for who in range(12) for shot in (1, 2)}
    rows = [f"p{n}/1.jpg p{n}/2.jpg 0\np{n}/1.jpg p{(n + 1) % 12}/2.jpg 1\n" for n in range(12)]
    pairs = write_files(tmp_path, faces | {"pairs.txt": "".join(rows)}) / "pairs.txt"
    model = tmp_path / "model.pt"
    torch.save(
        settled_backbone({"name": "mobilefacenet", "scale": 1, "blocks": [1] * 4}).state_dict(),
        model,
    )
    assert "seem to be swapped: its AUC is 0.000" in refusal("evaluate", model, pairs)
    calibrated = ["--out", tmp_path / "face.onnx", "--calibrate", pairs]
    assert "seem to be swapped" in refusal("export", model, *calibrated)
