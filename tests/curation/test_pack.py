import json
import shutil
import struct
import tarfile
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from recognition.curation.pack import pack
from recognition.data import (
    ALIGNMENT_TEMPLATE,
    SyntheticDataset,
    open_dataset,
    open_images,
)
from recognition.data.text.landmarks import landmarks_for
from recognition.errors import InputError
from tests.data.makers import (
    chw,
    drawn,
    encoded,
    identities,
    names,
    people,
    write_files,
    write_parquet,
    write_rec,
    write_tar,
)

FILES = people({"Zoë": 2, "ann": 3, "bob": 2}, (16, 16))
OWNERS = [name.split("/")[0] for name in FILES]
IMAGE = FILES["ann/1.jpg"]


def source_of(kind, root):
    if kind == "folder":
        return write_files(root, FILES)
    if kind == "list":
        text = "".join(f"{name},{name.split('/')[0]}\n" for name in FILES)
        return write_files(root, FILES | {"list.csv": text}) / "list.csv"
    if kind == "tar of folders":
        return write_tar(root / "all.tar.gz", {f"./set/{name}": FILES[name] for name in FILES})
    if kind == "parquet":
        people = ["bob", "Zoë", "ann"]
        write_parquet(root / "data/train-0.parquet", FILES, list(map(people.index, OWNERS)), people)
        return root
    samples = []
    for key, (content, owner) in enumerate(zip(FILES.values(), OWNERS, strict=True)):
        label = owner if kind == "cls" else json.dumps({"identity": owner})
        samples += [(f"{key}.{kind}", label.encode()), (f"{key}.face.jpg", content)]
    write_tar(root / "0.tar", dict(samples[:8]))
    write_tar(root / "1.tar", dict(samples[8:]))
    return root


@pytest.mark.parametrize("kind", ["folder", "list", "cls", "json", "tar of folders", "parquet"])
def test_every_format_gives_the_same_pixels_and_labels(tmp_path, kind):
    source = open_dataset(source_of(kind, tmp_path / "source"), sequential=True)
    source.image(0)  # Workers must not inherit this reader's position.
    pack(source, tmp_path / "packed", workers=2)
    for dataset in (source, open_dataset(tmp_path / "packed")):
        assert identities(dataset) == OWNERS
        assert dataset.labels.tolist() == [0, 0, 1, 1, 1, 2, 2]
        for index, content in enumerate(FILES.values()):
            np.testing.assert_array_equal(dataset.image(index), chw(content))


def test_the_layout_is_insightfaces(tmp_path):
    payloads = list(FILES.values())[:4]
    pack(open_dataset(write_rec(tmp_path / "a", [9, 4, 9, 4], payloads)), tmp_path / "b")
    rec = (tmp_path / "b/train.rec").read_bytes()
    offsets = dict(np.loadtxt(tmp_path / "b/train.idx", int).tolist())
    ranges = {key: struct.unpack_from("<2f", rec, offsets[key] + 32) for key in (0, 5, 6)}
    assert ranges == {0: (5, 7), 5: (1, 3), 6: (3, 5)}
    assert [struct.unpack_from("<f", rec, offsets[key] + 12)[0] for key in range(1, 5)] == [
        0,
        0,
        1,
        1,
    ]
    assert (tmp_path / "b/property").read_text() == "2,16,16\n"
    packed = open_dataset(tmp_path / "b")
    assert [packed.encoded(index) for index in range(4)] == [payloads[i] for i in (1, 3, 0, 2)]
    assert identities(packed) == ["4", "4", "9", "9"]


def test_workers_do_not_change_the_bytes(tmp_path):
    for workers in (0, 3):
        pack(SyntheticDataset(700, 9, 8), tmp_path / str(workers), workers=workers)
    assert (tmp_path / "0/train.rec").read_bytes() == (tmp_path / "3/train.rec").read_bytes()


def test_unusual_images_keep_their_pixels(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 8
    picture = drawn(0, (20, 30))
    files = {
        "a/1.jpg": encoded(picture, exif=exif),
        "a/2.jpg": encoded(picture.convert("CMYK")),
        "a/3.webp": encoded(picture, "WEBP"),
        "b/1.png": encoded(Image.new("I;16", (9, 9), 30000), "PNG"),
    }
    source = open_dataset(write_files(tmp_path / "source", files))
    pack(source, tmp_path / "packed")
    packed = open_dataset(tmp_path / "packed")
    for index in range(4):
        np.testing.assert_array_equal(chw(packed.encoded(index)), source.image(index))


def test_large_labels_survive_and_too_many_classes_are_refused(tmp_path):
    labels = [2**24, 2**24 + 1, 2**62 + 1]
    path = write_parquet(tmp_path / "a.parquet", dict(list(FILES.items())[:3]), labels)
    pack(open_dataset(path, sequential=True), tmp_path / "packed")
    assert identities(open_dataset(tmp_path / "packed")) == list(map(str, labels))
    with pytest.raises(InputError, match="rounds labels"):
        pack(SyntheticDataset(3, 2**24 + 2), tmp_path / "refused")


def test_unreadable_images_are_listed_or_leave_nothing_behind(tmp_path):
    source = open_dataset(write_files(tmp_path / "source", FILES | {"al/1.jpg": b"broken"}))
    with pytest.raises(InputError, match=r"Nothing was packed.*al/1\.jpg"):
        pack(source, tmp_path / "packed", workers=1)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]
    packed = pack(source, tmp_path / "packed", max_unreadable_share=0.2)
    assert (packed.images, packed.classes, packed.skipped) == (7, 3, 1)
    assert identities(open_dataset(tmp_path / "packed")) == OWNERS
    assert "al/1.jpg" in (tmp_path / "packed/skipped.txt").read_text()
    (tmp_path / "source/al/1.jpg").unlink()
    pack(open_dataset(tmp_path / "source"), tmp_path / "packed")
    assert not (tmp_path / "packed/skipped.txt").exists()


def test_aligning_reproduces_the_reference_faces(shared, tmp_path):
    source = open_dataset(shared / "faces/lfw_unaligned")
    landmarks = landmarks_for(source, shared / "faces/lfw_unaligned/landmarks.txt")
    pack(source, tmp_path / "exact", landmarks=landmarks, lossless=True)
    pack(
        source,
        tmp_path / "off",
        landmarks=landmarks + 0.5,
        lossless=True,
    )
    exact, off = open_dataset(tmp_path / "exact"), open_dataset(tmp_path / "off")
    assert len(exact) == 11
    for index, name in enumerate(names(source)):
        expected = open_images(shared / "faces/lfw_test" / name).image(0).float()
        error = (exact.image(index) - expected).abs().mean()
        assert error < 2.6
        assert error < (off.image(index) - expected).abs().mean()
        # Compressed as the reference was, next to nothing of the difference is left.
        with Image.open(shared / "faces/lfw_test" / name) as reference:
            again = chw(encoded(exact.picture(index), qtables=reference.quantization))
        assert np.abs(again - expected.numpy()).mean() < 0.1


@pytest.mark.parametrize(
    ("landmarks", "message"),
    [
        ({"other.jpg": ALIGNMENT_TEMPLATE}, "have no landmarks"),
        (dict.fromkeys(FILES, ALIGNMENT_TEMPLATE.T.reshape(5, 2)), "all x before all y"),
        (dict.fromkeys(FILES, ALIGNMENT_TEMPLATE[:, ::-1]), "y before x"),
        (dict.fromkeys(FILES, ALIGNMENT_TEMPLATE[[1, 0, 2, 4, 3]]), "right before left"),
        (dict.fromkeys(FILES, np.zeros((5, 2))), r"1\.jpg has no face"),
    ],
)
def test_wrong_landmarks_are_refused(tmp_path, landmarks, message):
    with pytest.raises(InputError, match=message):
        pack_with_landmarks(tmp_path, landmarks)


def pack_with_landmarks(folder, landmarks):
    lines = [" ".join([name, *map(str, face.ravel())]) for name, face in landmarks.items()]
    (folder / "points.txt").write_text("\n".join(lines))
    source = open_dataset(write_files(folder / "a", FILES))
    return pack(source, folder / "b", landmarks=landmarks_for(source, folder / "points.txt"))


def test_an_image_without_landmarks_is_left_out_and_listed(tmp_path):
    missing, *others = FILES
    assert pack_with_landmarks(tmp_path, dict.fromkeys(others, ALIGNMENT_TEMPLATE / 7)).skipped == 1
    assert missing in (tmp_path / "b" / "skipped.txt").read_text()
    packed = open_dataset(tmp_path / "b")
    assert sorted(map(packed.origin, range(len(packed)))) == sorted(others)


def test_a_packed_image_remembers_its_file_and_is_excluded_by_it(tmp_path, caplog):
    write_files(tmp_path / "a", FILES)
    (tmp_path / "a" / "list.txt").write_text(
        "".join(f"{name} {number % 3}\n" for number, name in enumerate(FILES))
    )
    pack(open_dataset(tmp_path / "a" / "list.txt"), tmp_path / "b")
    pack(open_dataset(tmp_path / "b"), tmp_path / "c")
    packed = open_dataset(tmp_path / "c")
    assert all(packed.encoded(i) == FILES[packed.origin(i)] for i in range(len(FILES)))
    (tmp_path / "drop.txt").write_text(packed.origin(0))
    assert open_dataset(tmp_path / "c", exclude=tmp_path / "drop.txt").origin(0) == packed.origin(1)

    (tmp_path / "c" / "sources.jsonl").write_text("{")
    assert open_dataset(tmp_path / "c").origin(0) == "1"
    assert "sources.jsonl cannot be used" in caplog.text


def test_sources_of_version_1_still_open(fixtures):
    packed = open_dataset(fixtures / "album_v1" / "packed")
    assert [packed.origin(index) for index in (0, 3)] == ["ann/0.png", "bob/1.png"]


def test_resizing_does_not_hide_that_images_may_be_unaligned(tmp_path, caplog):
    source = open_dataset(write_files(tmp_path / "a", people({"ann": 2, "bob": 1}, (250, 250))))
    pack(source, tmp_path / "b", size=112, if_larger="Align them.")
    assert "3 image(s) may be whole photographs, and not faces. Align them." in caplog.text


@pytest.mark.parametrize("kept", [0, 700, 1536, 1600, 2560])
def test_a_truncated_tar_is_an_error(tmp_path, kept):
    path = write_tar(
        tmp_path / "a.tar", {"0.jpg": IMAGE, "0.cls": b"1", "1.jpg": IMAGE, "1.cls": b"2"}
    )
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"a\.tar is truncated or damaged at or after offset \d+"):
        open_dataset(path, sequential=True)


def test_a_tar_cut_inside_a_sparse_header_is_an_error(tmp_path):
    member = tarfile.TarInfo("0.jpg")
    member.type = tarfile.GNUTYPE_SPARSE
    header = bytearray(member.tobuf(tarfile.GNU_FORMAT))
    header[482] = 1  # The header goes on in a further block.
    header[148:156] = b"%06o\0 " % tarfile.calc_chksums(header)[0]
    (tmp_path / "a.tar").write_bytes(header)
    with pytest.raises(InputError, match=r"a\.tar is truncated or damaged"):
        open_dataset(tmp_path / "a.tar", sequential=True)


def test_faulty_shards(tmp_path):
    two = {"a.jpg": IMAGE, "b.jpg": IMAGE}
    write_parquet(tmp_path / "splits/train-0.parquet", two, [0, 1])
    cases = {
        write_tar(tmp_path / "a.tar", two | {"a.cls": b"1"}): "b.jpg has no label",
        write_tar(tmp_path / "b.tar", {"a.jpg": IMAGE, "a.json": b"{"}): "a.json cannot be read",
        write_parquet(tmp_path / "a.parquet", two, [0, None]): "b.jpg: the label is missing",
        write_parquet(tmp_path / "b.parquet", two, [0, -1], ["ann"]): "the label is missing",
        write_parquet(tmp_path / "c.parquet", two, [0, 1.5]): "not a whole number",
        write_files(tmp_path, {"d.parquet": b"PAR1"}) / "d.parquet": "truncated or not Parquet",
        write_parquet(tmp_path / "splits/test-0.parquet", two, [0, 1]).parent: "test and train",
    }
    for path, message in cases.items():
        with pytest.raises(InputError, match=message):
            open_dataset(path, sequential=True)


def test_the_stored_format_still_reads_and_is_still_written(fixtures, tmp_path):
    stored = open_dataset(fixtures / "packed_v1")
    assert identities(stored) == ["Zoë", "ann", "ann"]
    pack(stored, tmp_path / "again")
    for file in (fixtures / "packed_v1").iterdir():
        assert (tmp_path / "again" / file.name).read_bytes() == file.read_bytes()


@pytest.mark.parametrize("change", [{"version": 2}, {"rec_bytes": 1}, {"names": ["Zoë"]}])
def test_names_from_another_version_or_set_are_refused(fixtures, tmp_path, change):
    file = shutil.copytree(fixtures / "packed_v1", tmp_path / "set") / "identities.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=r"identities\.json cannot be used"):
        list(open_dataset(file.parent).class_names)


def test_large_images_do_not_pile_up_in_memory(tmp_path):
    large = IMAGE + bytes(2**20)  # A JPEG may have anything after its end.
    source = open_dataset(write_files(tmp_path / "a", {f"ann/{n}.jpg": large for n in range(24)}))
    tracemalloc.start()
    pack(source, tmp_path / "b", workers=1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * len(large)
    assert open_dataset(tmp_path / "b").encoded(23) == large
    assert len(list((tmp_path / "b").glob("[!.]*"))) == 5
