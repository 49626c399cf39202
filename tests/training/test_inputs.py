import json

import pytest

from recognition.jobs.composition import compose_config
from recognition.training.build import build_dataset
from tests.drawn_faces import write_people
from tests.training.runs import refusal, run, settings


def mix(folder, first, second):
    sets = [write_people(folder / "a", first, [0, 1]), write_people(folder / "b", second, [2, 3])]
    return f"[{sets[0]},{sets[1]}]"


def classes(root, *overrides):
    """The images of each class."""
    dataset = build_dataset(compose_config([f"data.root={root}", *overrides]).data, 32)
    return dict(zip(dataset.class_names, map(list(dataset.labels).count, range(99)), strict=False))


def test_a_name_in_two_sets_is_refused_until_the_user_says_what_it_means(tmp_path):
    root = mix(tmp_path, {"ann": 0, "bob": 1, "7": 2}, {"ann": 0, "Bob": 3, "7": 4})
    overrides = settings(root, tmp_path / "run", "train.batch_size=4", "train.max_steps=2")
    assert "1 name(s), such as 'ann', stand in several sets" in refusal(overrides)
    others = dict.fromkeys(["1:7", "1:bob", "2:7", "2:Bob"], 2)
    assert classes(root, "data.same_names=join") == others | {"1:ann": 4}
    assert classes(root, "data.same_names=apart") == others | {"1:ann": 2, "2:ann": 2}
    (tmp_path / "out.txt").write_text("identity\t1:ann\n")
    assert classes(root, "data.same_names=join", f"data.exclude={tmp_path}/out.txt")["2:ann"] == 2

    run([*overrides, "data.same_names=apart", "train.stop_after_steps=1"])
    assert "other settings or data" in refusal([*overrides, "data.same_names=join"])
    run(overrides)  # As does a run from before the setting.
    run([*overrides, "data.same_names=join", f"output_dir={tmp_path}/joined"])
    assert len((tmp_path / "joined/classes.jsonl").read_text().split()) == 5


def test_numbers_are_joined_only_on_request(tmp_path):
    root = mix(tmp_path, {"1": 0, "2": 1}, {"2": 1, "3": 2})
    run(settings(root, tmp_path / "run", "train.batch_size=4", "train.max_steps=1"))
    names = map(json.loads, (tmp_path / "run/classes.jsonl").read_text().split())
    assert list(names) == ["1:1", "1:2", "2:2", "2:3"]
    assert classes(root, "data.same_names=join") == {"1:1": 2, "1:2": 4, "2:3": 2}


@pytest.mark.parametrize(
    "bin_folder", ["#recycle", "@Recycle", "@Recently-Snapshot", "$Recycle.Bin"]
)
def test_a_storage_boxs_bin_is_no_person(tmp_path, bin_folder):
    write_people(tmp_path, {"ann": 0, "bob": 1, f"{bin_folder}/cy": 2, f"ann/{bin_folder}": 3}, [0])
    assert classes(tmp_path) == {"ann": 1, "bob": 1}


def test_an_ijb_folder_is_no_set_of_pairs(faces, tmp_path):
    ijb = write_people(tmp_path / "ijb", {"loose_crop": 0, "more": 1}, range(9))
    (ijb / "meta").mkdir()
    (ijb / "meta" / "ijbc_face_tid_mid.txt").touch()
    assert "is an IJB set" in refusal(settings(faces, tmp_path / "run", f"eval.sets=[{ijb}]"))
