import json
from contextlib import closing
from itertools import islice

import numpy as np
import pytest
import torch

from recognition.jobs.composition import compose_config
from recognition.training.batches import build_batches, build_dataset
from tests.drawn_faces import write_people
from tests.training.runs import metrics, refusal, run, settings


def mix(folder, first, second):
    sets = [write_people(folder / "a", first, [0, 1]), write_people(folder / "b", second, [2, 3])]
    return f"[{sets[0]},{sets[1]}]"


def classes(root, *overrides):
    """The images of each class."""
    dataset = build_dataset(compose_config([f"data.root={root}", *overrides]).data, 32)
    return dict(zip(dataset.class_names, map(list(dataset.labels).count, range(99)), strict=False))


def test_a_name_in_two_sets_is_refused_until_the_user_says_what_it_means(tmp_path):
    root = mix(tmp_path, {"ann": 0, "bob": 1, "7": 2}, {"ann": 0, "cy": 3, "7": 4})
    overrides = settings(root, tmp_path / "run", "train.batch_size=4", "train.max_steps=2")
    assert "1 name(s), such as 'ann', stand in several sets" in refusal(overrides)
    others = dict.fromkeys(["1:7", "1:bob", "2:7", "2:cy"], 2)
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


def test_a_broken_ijb_folder_is_no_set_of_pairs(faces, tmp_path):
    ijb = write_people(tmp_path / "ijb", {"loose_crop": 0, "more": 1}, range(9))
    (ijb / "meta").mkdir()
    (ijb / "meta" / "ijbc_face_tid_mid.txt").touch()
    assert "names no images" in refusal(settings(faces, tmp_path / "run", f"eval.sets=[{ijb}]"))


@pytest.mark.parametrize(("weights", "balance"), [([1, 3], 0), ([1, 1], 1), ([2, 0.5], 0.5)])
def test_an_epoch_draws_each_image_as_often_as_its_weight_says(tmp_path, weights, balance):
    root = mix(tmp_path, {"ann": 0, "bob": 1}, {"cy": 2, "dee": 3})
    write_people(tmp_path / "a", {"ann": 0}, range(2, 11))
    (tmp_path / "out.txt").write_text("image\t1:ann/0.png\n")
    keys = [f"data.weights={weights}", f"data.balance={balance}", "train.batch_size=16"]
    config = compose_config([f"data.root={root}", f"data.exclude={tmp_path}/out.txt", *keys])
    batches = build_batches(config, build_dataset(config.data, 32), torch.device("cpu"))
    with closing(batches.starting_at(0)) as stream, closing(batches.starting_at(7)) as later:
        epochs = [batch.indices for batch in islice(stream, 40)]
        assert torch.equal(next(later).indices, epochs[7])
    shares = np.repeat(weights, [12, 4]) / np.repeat([10, 2], [10, 6]) ** balance
    counts = np.stack([epoch.bincount(minlength=16) for epoch in epochs])
    assert np.abs(counts - 16 * shares / shares.sum()).max() < 1
    np.testing.assert_allclose(counts.mean(axis=0), 16 * shares / shares.sum(), atol=0.25)


def test_a_run_does_not_resume_with_another_balance(tmp_path):
    root = mix(tmp_path, {"ann": 0, "bob": 1}, {"cy": 2, "dee": 3})
    overrides = settings(root, tmp_path / "run", "train.batch_size=4", "train.stop_after_steps=1")
    assert "one for each of 2 set(s)" in refusal([*overrides, "data.weights=[1]"])
    run(overrides)
    assert "in the checkpoint, 1.0 now" in refusal([*overrides, "data.balance=1"])


def write_pairs(folder, genuine, impostor):
    """Each genuine pair is one image twice, so that even an untrained model tells them apart."""
    images = sorted(folder.glob("*/*"))[::4]
    rows = [f"{image} {image} {genuine}\n" for image in images]
    rows += [f"{image} {images[at - 1]} {impostor}\n" for at, image in enumerate(images)]
    (folder.parent / "pairs.txt").write_text("".join(rows))
    return folder.parent / "pairs.txt"


def test_swapped_labels_stop_a_run_before_they_choose_its_best(ranks, faces, tmp_path):
    people, folder = write_people(tmp_path / "others", range(50, 62), range(4)), tmp_path / "run"
    overrides = settings(faces, folder, "eval.every_steps=5")
    judged = [*overrides, f"eval.sets=[{write_pairs(people, genuine=0, impostor=1)}]"]
    assert "seem to be swapped" in refusal(judged)

    run([*overrides, "train.stop_after_steps=3"])
    for message in ranks(2, refusal, judged):
        assert "seem to be swapped" in message
        assert "Step 5 is saved" in message
    assert not (folder / "best").exists()

    write_pairs(people, genuine=1, impostor=0)
    run(judged)
    assert [line["step"] for line in metrics(folder) if "eval/pairs/auc" in line] == [5, 10, 12]
