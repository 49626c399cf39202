import json
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recognition.data import RecordIODataset, open_dataset, open_images
from recognition.data.formats import records
from recognition.errors import InputError
from tests.data.makers import identities, names, record, write_files, write_rec

FORMATS = Path(__file__).parents[2] / "fixtures" / "formats"
ERRORS = {
    "empty": r"train\.rec is empty",
    "foreign_idx": r"train\.idx, line 3: offset 668 is not the start",
    "truncated_rec": r"train\.rec ends inside the record at offset 1948",
    "truncated_rec_no_idx": r"train\.rec ends inside the record at offset 4964",
    "wrong_magic": r"train\.rec: wrong magic number at offset 0",
}


@pytest.mark.parametrize("case", sorted(rec.parent.name for rec in FORMATS.glob("*/train.rec")))
def test_files_written_by_mxnet(case):
    expected = json.loads((FORMATS / case / "expected.json").read_text())
    if "error" in expected:
        with pytest.raises(InputError, match=ERRORS[case]):
            open_dataset(FORMATS / case)
        return
    for dataset in (RecordIODataset(FORMATS / case), open_dataset(FORMATS / case / "train.rec")):
        assert (len(dataset), dataset.num_classes) == (expected["images"], expected["classes"])
        assert identities(dataset) == list(map(str, expected["labels"]))
        images, classes = zip(*dataset, strict=True)
        assert list(classes) == np.unique(expected["labels"], return_inverse=True)[1].tolist()
        assert (images[0].dtype, images[0].shape) == (torch.uint8, (3, 112, 112))
        means = torch.stack(images).float().mean((2, 3))
        np.testing.assert_allclose(means, expected["mean_rgb"], atol=1.5)


@pytest.mark.parametrize("case", ["split_records", "im2rec_plain"])
def test_records_are_written_as_mxnet_writes_them(case):
    content = (FORMATS / case / "train.rec").read_bytes()
    offset = compared = 0
    while offset < len(content):
        found = records.read_record(lambda n, at: content[at : at + n], offset, Path("x"))
        length, flag, _, record_id, second_id = struct.unpack_from("<IIfQQ", content, offset + 4)
        if length & records.LENGTH_MASK >= 24 and flag == second_id == 0:
            written = records.format_record(found.label, record_id, found.payload)
            assert written == content[offset : found.end]
            compared += 1
        offset = found.end
    assert compared >= 4


@settings(derandomize=True, deadline=None)
@given(st.lists(st.just(records.MAGIC_BYTES) | st.binary(max_size=5)).map(b"".join))
def test_any_payload_survives_a_round_trip(payload):
    content = records.format_record((7, 9), records.MAGIC, payload)
    found = records.read_record(lambda n, at: content[at : at + n], 0, Path("x"))
    assert found == (7, payload, len(content))


def test_rounded_counts_and_huge_keys_do_not_matter(tmp_path):
    parts = [records.format_record((2**24 + 1, 2**24 + 3), 0), record(5, b"a"), record(3, b"b")]
    keys = (0, 2**24 + 1, 2**63 + 1)
    idx = "".join(f"{key}\t{len(b''.join(parts[:i]))}\n" for i, key in enumerate(keys))
    dataset = open_dataset(write_files(tmp_path, {"train.rec": b"".join(parts), "train.idx": idx}))
    assert names(dataset) == [str(key) for key in keys[1:]]
    assert identities(dataset) == ["5", "3"]
    assert dataset.find_images({str(2**63 + 1), str(2**63), "x", "-1"}) == {str(2**63 + 1): [1]}


@pytest.mark.parametrize("label", [1.5, float("nan"), float("inf")])
def test_a_label_must_be_whole_unless_labels_are_not_needed(tmp_path, label):
    write_rec(tmp_path, [0, label])
    with pytest.raises(InputError, match=r"key 1 at offset \d+: the label .* not a whole number"):
        open_dataset(tmp_path)
    assert open_images(tmp_path).image(1).shape == (3, 16, 16)


def test_labels_that_may_have_been_rounded_are_reported(tmp_path, caplog):
    open_dataset(write_rec(tmp_path, [0, 2**24 + 2]))
    assert "rounds" in caplog.text


def test_a_partial_index_and_repeated_keys_are_reported_at_every_open(tmp_path, caplog):
    write_rec(tmp_path, [0, 1, 2], [b"aaaa"] * 3)
    (tmp_path / "train.idx").write_text("4\t0\n4\t36\n")
    for _ in range(2):
        caplog.clear()
        assert identities(open_dataset(tmp_path)) == ["1"]
        assert "lists only 72 of the 108 bytes" in caplog.text
        assert "repeats keys, such as 4" in caplog.text


@pytest.mark.parametrize(
    ("rec", "idx", "message"),
    [
        (record(0, b"aaaa"), "0\t0\n\n1\t36\n", "line 3: offset 36 is at or past the end"),
        (record(0, b"aaaa"), f"0\t{2**64 - 4}\n", "line 1: offset .* past the end"),
        (record(0, b"aaaa"), "0\t0\n1\n", "line 2: expected a key and an offset"),
        (record(0, b"aaaa"), "n/a\t0\n1\t0\n", "line 1: expected a key and an offset"),
        (record(0, b"aaaa"), "#N/A\t0\n1\t0\n", "line 1: expected a key and an offset"),
        (record(0, b"aaaa"), "0\t-4\n", "line 1: expected a key and an offset"),
        (record(0, b"aaaa"), "", "lists no records"),
        (record(0, b""), None, "holds no images"),
        (struct.pack("<II", records.MAGIC, 2**28), None, "offset 0 is larger than the limit"),
        (struct.pack("<II", records.MAGIC, 0), None, "offset 0 is too short"),
        (struct.pack("<II", records.MAGIC, 3 << 29), None, "out of order"),
        (struct.pack("<IIIfQQ", records.MAGIC, 24, 9, 0, 0, 0), None, "too short for its 9"),
    ],
)
def test_faults_name_their_place(tmp_path, rec, idx, message):
    write_files(tmp_path, {"train.rec": rec} | ({} if idx is None else {"train.idx": idx}))
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path)


def test_a_dataset_works_in_a_stock_data_loader_and_pickles_small():
    dataset = RecordIODataset(FORMATS / "insightface")
    images, labels = next(iter(torch.utils.data.DataLoader(dataset, 8, num_workers=1)))
    assert labels.tolist() == [0, 0, 1, 1, 1, 2, 2, 2]
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[-1][0], images[7])


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    def fingerprint(name, labels, payloads):
        return open_dataset(write_rec(tmp_path / name, labels, payloads)).fingerprint

    original = fingerprint("a", [0, 1], [b"x", b"y"])
    assert open_dataset(shutil.copytree(tmp_path / "a", tmp_path / "b")).fingerprint == original
    assert fingerprint("c", [1, 0], [b"x", b"y"]) != original
    assert fingerprint("d", [0, 1], [b"y", b"x"]) != original
