import os
import pickle
import subprocess
import sys
import zipfile

import pytest

from recognition.data import open_dataset, open_images, open_pair_set
from recognition.errors import InputError
from tests.cli.commands import refusal, succeed
from tests.data.makers import identities, names, people, write_files, write_tar, write_zip
from tests.training.runs import assert_identical, checkpoint, run, saved_tensors, settings

FILES = people({"Zoë": 2, "ann": 3, "bob": 3}, (32, 32))


def contents(images):
    return [images.encoded(index) for index in range(len(images))]


def wrapped(folder, files=FILES):
    return {f"{folder}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_is_read_in_place_also_by_another_process(tmp_path, method):
    archive = write_zip(tmp_path / "a.zip", wrapped("w" * 300), method)
    for dataset in (open_dataset(archive), pickle.loads(pickle.dumps(open_dataset(archive)))):
        assert (names(dataset), contents(dataset)) == (list(FILES), list(FILES.values()))
    assert contents(open_images(archive)) == list(FILES.values())


def test_the_same_tree_trains_to_the_same_bytes_and_resumes_from_another_container(tmp_path):
    members = list(FILES.items())[::-1]
    for number in range(2):
        write_tar(tmp_path / "tars" / f"{number}.tar", dict(members[number::2]))
    folder, zipped = (
        write_files(tmp_path / "set", FILES),
        write_zip(tmp_path / "a.zip", wrapped("w")),
    )
    short = ["train.max_steps=4", "train.batch_size=4"]
    run(settings(folder, tmp_path / "expected", *short))
    run(settings(zipped, tmp_path / "zip", *short, "data.workers=1"))
    run(settings(zipped, tmp_path / "tar", *short, "train.stop_after_steps=1"))
    run(settings(tmp_path / "tars", tmp_path / "tar", *short))
    expected = saved_tensors(checkpoint(tmp_path / "expected", 4))
    for name in ("zip", "tar"):
        assert_identical(saved_tensors(checkpoint(tmp_path / name, 4)), expected)


@pytest.mark.parametrize("is_in_folder", [False, True])
def test_a_compressed_tar_gives_the_command_that_packs_it(tmp_path, is_in_folder):
    archive = write_tar(tmp_path / "my set" / "a.tar.gz", dict(reversed(FILES.items())))
    source = archive.parent if is_in_folder else archive
    with pytest.raises(InputError, match=f"recognition data pack '{source}' DEST"):
        open_dataset(source)
    assert "8 images of 3 identities" in succeed("data", "pack", source, tmp_path / "packed")
    packed = open_dataset(tmp_path / "packed")
    found = dict(zip(contents(packed), identities(packed), strict=True))
    assert found == {content: name[:3] for name, content in FILES.items()}


def test_a_split_is_named_by_its_path_in_the_archive(tmp_path):
    archive = write_zip(
        tmp_path / "a.zip", wrapped("x/train") | wrapped("x/val", people({"cy": 2}))
    )
    with pytest.raises(InputError, match=f"Name one, such as {archive}/x/train"):
        open_dataset(archive)
    assert names(open_dataset(archive / "x" / "train")) == list(FILES)
    assert identities(open_dataset(archive / "x" / "val")) == ["cy", "cy"]
    assert "not replaced" in refusal(
        "data", "check", archive / "x/val", "--json", archive, "--overwrite"
    )


def test_archives_whose_paths_collide_are_folders_of_their_own(tmp_path):
    for who in ("ann", "bob"):
        write_zip(tmp_path / "people" / f"{who}.zip", {"1.jpg": who})
        write_tar(tmp_path / "shards" / f"{who}.tar", {"0.jpg": who, "0.cls": who})
    for folder in ("people", "shards"):
        dataset = open_dataset(tmp_path / folder)
        assert (identities(dataset), contents(dataset)) == (["ann", "bob"], [b"ann", b"bob"])
        assert len(set(names(dataset))) == 2


def test_what_lies_beside_archives_is_named(tmp_path, caplog):
    write_zip(tmp_path / "data" / "a.zip", FILES)
    write_files(tmp_path, {"assets/teaser.png": b"x"})
    assert len(open_dataset(tmp_path)) == len(FILES)
    assert "such as assets/teaser.png, are not used" in caplog.text
    write_files(tmp_path, people({"cy": 1, "dee": 1}) | {"assets/teaser.png": b"x"})
    assert len(open_dataset(tmp_path)) == 3
    assert "such as a.zip, are not read" in caplog.text


def test_an_added_or_changed_archive_is_indexed(tmp_path):
    write_zip(tmp_path / "0.zip", FILES)
    assert len(open_dataset(tmp_path)) == 8
    for count in (1, 2):
        write_zip(tmp_path / "1.zip", people({"cy": count}))
        assert len(open_dataset(tmp_path)) == 8 + count


def test_more_archives_than_a_process_may_keep_open(tmp_path):
    for number in range(300):
        write_tar(tmp_path / f"{number}.tar", {f"p{number:03}/1.jpg": str(number)})
    dataset, before = open_dataset(tmp_path), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    assert contents(dataset) == [str(number).encode() for number in range(300)]
    assert len(os.listdir("/proc/self/fd")) - before < 260  # noqa: PTH208


def test_damage_is_named_and_never_read_as_an_image(tmp_path):
    whole = write_zip(tmp_path / "a.zip", FILES, zipfile.ZIP_STORED).read_bytes()
    write_files(tmp_path, {"cut.zip": whole[:-50], "flipped.zip": whole[:300] + b"?" + whole[301:]})
    with pytest.raises(InputError, match=r"cut.zip is truncated or damaged"):
        open_dataset(tmp_path / "cut.zip")
    with pytest.raises(InputError, match=r"image Zoë/1.jpg cannot be read: its checksum is wrong"):
        open_dataset(tmp_path / "flipped.zip").encoded(0)


def test_archives_that_must_be_unpacked_say_so(tmp_path):
    with pytest.raises(InputError, match=r"holds emore/train.rec, .* Unpack it"):
        open_dataset(write_zip(tmp_path / "a.zip", {"emore/train.rec": "x"}))
    with pytest.raises(InputError, match=r"another method than deflate. Unpack it"):
        open_dataset(write_zip(tmp_path / "b.zip", FILES, zipfile.ZIP_BZIP2))


def test_pairs_are_drawn_from_an_archive(tmp_path):
    files = people({f"p{number}": 4 for number in range(12)}, (8, 8))
    zipped = open_pair_set(write_zip(tmp_path / "a.zip", files))
    unpacked = open_pair_set(write_files(tmp_path / "set", files))
    assert (zipped.pairs == unpacked.pairs).all()
    assert contents(zipped.images) == contents(unpacked.images)


def test_a_command_prints_where_its_labels_came_from(tmp_path):
    archive = write_zip(tmp_path / "a.zip", wrapped("lfw"))
    command = [sys.executable, "-m", "recognition", "data", "check", archive, "--workers", "1"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert f"{archive}: 3 people, such as 'Zoë', 'ann', 'bob'. The labels come from" in printed
