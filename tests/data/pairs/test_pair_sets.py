import json
import math
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from recognition.curation.check import kind_of
from recognition.data import open_pair_set
from recognition.data.pairs.drawing import draw_pairs
from recognition.data.pairs.pair_set import fold_order
from recognition.errors import InputError
from tests.data.makers import drawn, encoded, write_files

FORMATS = Path(__file__).parents[2] / "fixtures" / "formats"
IMAGE = encoded(drawn(0, (8, 8)))
ERRORS = {
    "bin_truncated": r"pairs\.bin ends at offset 1775",
    "bin_count_mismatch": r"pairs\.bin holds 3 images for 2 pairs",
    "bin_names_callable": r"pairs\.bin, offset \d+: it names '_operator\.add'",
}


def named_pairs(pair_set):
    name = pair_set.images.image_name
    return [
        (name(a), name(b), same) for (a, b), same in zip(pair_set.pairs, pair_set.same, strict=True)
    ]


@pytest.mark.parametrize("case", sorted(path.parent.name for path in FORMATS.glob("*/pairs.bin")))
def test_bins_from_every_python_and_numpy(case):
    expected = json.loads((FORMATS / case / "expected.json").read_text())
    if "error" in expected:
        with pytest.raises(InputError, match=ERRORS[case]):
            open_pair_set(FORMATS / case / "pairs.bin")
        return
    pair_set = open_pair_set(FORMATS / case / "pairs.bin")
    assert pair_set.same.tolist() == expected["same"]
    means = [pair_set.images.image(i).float().mean((1, 2)).tolist() for i in pair_set.pairs.ravel()]
    np.testing.assert_allclose(means, expected["mean_rgb"], atol=1.5)
    assert len(pair_set.images) == len({tuple(mean) for mean in expected["mean_rgb"]})


@pytest.mark.parametrize("protocol", range(6))
def test_every_pickle_protocol(tmp_path, protocol):
    content = [IMAGE, np.frombuffer(IMAGE, np.uint8).copy()] * 2, np.array([1, 0], ">i4")
    (tmp_path / "a.bin").write_bytes(pickle.dumps(content, protocol))
    pair_set = open_pair_set(tmp_path / "a.bin")
    assert (pair_set.images.encoded(0), len(pair_set.images)) == (IMAGE, 1)
    assert pair_set.same.tolist() == [True, False]


def test_a_bin_runs_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a.bin").write_bytes(pickle.dumps(([MakesFolder()], [])))
    with pytest.raises(InputError, match="mkdir"):
        open_pair_set(tmp_path / "a.bin")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x80\x05\x96" + (2**50).to_bytes(8, "little") + b"ab", "truncated"),
        (b"\x80\x02Nr\xff\xff\xff\xff.", "two things"),
        (pickle.dumps({"images": []}), "opcode"),
        (pickle.dumps(([], [])), "at least one pair"),
        (pickle.dumps(([IMAGE, IMAGE], [2])), "true and false"),
        (pickle.dumps(([IMAGE, "a.jpg"], [True])), "image 1 is not an encoded image"),
        (pickle.dumps(([np.zeros((4, 4, 3), np.uint8)] * 2, [True])), "not a row or a column"),
        (pickle.dumps((np.array([None]), [True])), "other than numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faulty_bins(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        open_pair_set(write_files(tmp_path, {"a.bin": content}) / "a.bin")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *[(f"lists/pairs{name}.txt", 6000) for name in ("", "_label", "_CALFW", "_CPLFW")],
        ("lists/small_lfw.bin", 10),
        ("faces/lfw_test/pairsDevTest.txt", 1000),
        ("faces/lfw_unseen.bin", 4000),
    ],
)
def test_real_lists_give_ten_balanced_folds(shared, name, count):
    assert kind_of(shared / name) == "pairs"
    pair_set = open_pair_set(shared / name, allow_missing=name.startswith("lists"))
    assert len(pair_set) == count
    if count > 10:
        assert pair_set.same.reshape(10, -1).sum(1).tolist() == [count // 20] * 10
    if name.endswith(".txt"):
        for first, second, same in named_pairs(pair_set):
            people = {Path(image).name.rpartition("_")[0] for image in (first, second)}
            assert (len(people) == 1) == same


@settings(derandomize=True, deadline=None)
@given(st.integers(10, 200), st.integers(10, 200), st.booleans())
def test_sorted_pairs_are_dealt_evenly(genuine, impostor, genuine_first):
    same = np.repeat([True, False], [genuine, impostor])[:: 1 if genuine_first else -1]
    order = fold_order(same)
    assert sorted(order) == list(range(len(same)))
    assert np.ptp([fold.sum() for fold in np.array_split(same[order], 10)]) <= 1


def test_official_folds_are_kept():
    assert fold_order(np.tile(np.repeat([True, False], 30), 10)).tolist() == list(range(600))


def test_groups_follow_their_pairs(tmp_path):
    lines = [f"{i}.jpg 0.jpg {int(i < 10)} g{i}\n" for i in range(20)]
    write_files(tmp_path, {f"{i}.jpg": IMAGE for i in range(20)} | {"pairs.txt": "".join(lines)})
    pair_set = open_pair_set(tmp_path / "pairs.txt")
    assert pair_set.same.tolist() == [True, False] * 10
    assert [f"{group[1:]}.jpg" for group in pair_set.groups] == [
        p[0] for p in named_pairs(pair_set)
    ]


@pytest.mark.parametrize("stored", ["a/a_000{}.jpg", "lfw/a/a_000{}.png", "aligned/a_000{}.jpg"])
def test_images_are_found_near_the_list(tmp_path, stored):
    write_files(tmp_path, {stored.format(1): IMAGE, stored.format(2): IMAGE, "p.txt": "a 1 2\n"})
    assert open_pair_set(tmp_path / "p.txt").images.describe(1) == str(tmp_path / stored.format(2))


def test_missing_or_ambiguous_images_are_errors(tmp_path):
    files = {f"{folder}/{name}.jpg": IMAGE for folder in "xy" for name in "ab"}
    write_files(tmp_path, files | {"p.txt": "a.jpg b.jpg 1\n", "x/q.txt": "\na.jpg c.jpg 1\n"})
    with pytest.raises(InputError, match="could be those in"):
        open_pair_set(tmp_path / "p.txt")
    assert open_pair_set(tmp_path / "p.txt", images=tmp_path / "y").images.root == tmp_path / "y"
    with pytest.raises(InputError, match=r"line 2: .*c\.jpg does not exist"):
        open_pair_set(tmp_path / "x/q.txt")


def test_cfp_numbers_profiles_separately(tmp_path):
    files = {f"Data/{kind}{i}.jpg": IMAGE for kind in "FP" for i in (1, 2)}
    for kind in "FP":
        files[f"Protocol/Pair_list_{kind}.txt"] = f"1 ../Data/{kind}1.jpg\n2 ../Data/{kind}2.jpg\n"
        for fold in range(1, 11):
            files[f"Protocol/Split/F{kind}/{fold:02}/same.txt"] = "1,1\n"
            files[f"Protocol/Split/F{kind}/{fold:02}/diff.txt"] = "1,2\n"
    write_files(tmp_path, files)
    for kind in "FP":
        fold = [("../Data/F1.jpg", f"../Data/{kind}{i}.jpg", i == 1) for i in (1, 2)]
        assert named_pairs(open_pair_set(tmp_path / f"Protocol/Split/F{kind}")) == fold * 10
    with pytest.raises(InputError, match="Split/FP"):
        open_pair_set(tmp_path)
    write_files(tmp_path, {"Protocol/Split/FP/04/same.txt": ""})
    with pytest.raises(InputError, match=r"04/same\.txt holds no entries"):
        open_pair_set(tmp_path / "Protocol/Split/FP")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 1 2\nb 1\n", "line 2: expected `name i j`"),
        ("10 300\na 1 2\n", "promises 6,000 pairs, but 1 follow"),
        ("a.jpg 1\nb.jpg 1\nc.jpg 0\n", "line 3: this image has no partner"),
        ("a.jpg 1\nb.jpg 2\n", "line 2: the label differs"),
        ("a.jpg b.jpg 1\na.jpg b.jpg\n", "line 2: expected 3 columns"),
        ("a.jpg b.jpg 2\n", "line 1: the label must be"),
        ("a.jpg b.jpg\n", "line 1: expected two images and a label"),
        ("a.jpg b.jpg 1 0\n", "unclear which column"),
        ("", "holds no pairs"),
    ],
)
def test_faulty_lists(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        open_pair_set(write_files(tmp_path, {"pairs.txt": text}) / "pairs.txt")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=40), st.integers(0, 9))
def test_drawn_pairs_are_right_distinct_and_balanced(counts, seed):
    genuine = sum(math.comb(count, 2) for count in counts)
    possible = min(genuine, math.comb(sum(counts), 2) - genuine)
    assume(possible >= 10)
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    pairs, same = draw_pairs(labels, "set", seed=seed)
    assert len(pairs) == len({frozenset(pair) for pair in pairs.tolist()}) == possible // 10 * 20
    assert (pairs[:, 0] != pairs[:, 1]).all()
    assert ((labels[pairs[:, 0]] == labels[pairs[:, 1]]) == same).all()
    assert (same.reshape(10, -1).mean(1) == 0.5).all()


def test_drawn_folds_share_nobody_and_nobody_dominates():
    labels = np.repeat(np.arange(101), [500] + [4] * 100)
    pairs, same = draw_pairs(labels, "set", count=400)
    folds = [set(fold.tolist()) for fold in labels[pairs].reshape(10, -1)]
    assert sum(map(len, folds)) == len(set().union(*folds))
    assert np.bincount(labels[pairs[same, 0]]).max() <= 3
    assert np.array_equal(pairs, draw_pairs(labels, "set", count=400)[0])
    assert not np.array_equal(pairs, draw_pairs(labels, "set", count=400, seed=1)[0])


@pytest.mark.parametrize(
    ("labels", "count"), [([0] * 30, None), (range(30), None), ([0, 1] * 5, 60), ([0, 1] * 9, 30)]
)
def test_pairs_that_cannot_be_drawn(labels, count):
    with pytest.raises(InputError, match="balanced folds"):
        draw_pairs(np.array(labels), "set", count=count)
