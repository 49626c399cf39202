import tracemalloc
import warnings

import numpy as np
import pytest

from recognition.data.formats.record_index import read_idx
from recognition.errors import InputError
from recognition.evaluation.protocols.ijb import read_template_pairs


def read_pairs(path):
    return read_template_pairs(path, np.array([1, 2]))


@pytest.mark.parametrize(("read", "row"), [(read_idx, "0\t0\n"), (read_pairs, "1 2 1\n")])
def test_once_its_encoding_is_known_a_huge_line_is_not_held(tmp_path, monkeypatch, read, row):
    monkeypatch.setattr("recognition.data.text.tables._encoding_of", lambda file, path: "utf_8")
    (tmp_path / "file").write_text(row * 1000 + "1" * 2**23)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="line 1001: a line may have"):
            read(tmp_path / "file")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


def test_a_fraction_is_refused_where_numpy_would_cut_it(tmp_path, monkeypatch):
    def as_numpy_1(path, dtype, load=np.loadtxt, **layout):
        warnings.warn("Parsing an integer via a float is deprecated.", DeprecationWarning, 2)
        return load(path, float, **layout).astype(dtype)

    if np.__version__ >= "2":
        monkeypatch.setattr(np, "loadtxt", as_numpy_1)
    (tmp_path / "pairs").write_text("1 2 1\n1 2 0.7\n")
    with pytest.raises(InputError, match="line 2"):
        read_pairs(tmp_path / "pairs")


@pytest.mark.parametrize("text", ["key,offset,note\n1,8,checked\n", "offset,id\n8,1\n"])
def test_a_header_says_where_keys_and_offsets_are(tmp_path, text):
    (tmp_path / "train.idx").write_text(text)
    assert [column.tolist() for column in read_idx(tmp_path / "train.idx")] == [[1], [8]]
