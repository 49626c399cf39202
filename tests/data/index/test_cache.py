import numpy as np
import pytest

from recognition.data import open_dataset
from recognition.data.formats import recordio
from recognition.data.formats.record_index import build_record_index
from recognition.data.index import cache
from tests.data.makers import identities, names, people, write_files, write_rec


@pytest.fixture
def builds(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calls = []

    def counted(*args):
        calls.append(args)
        return build_record_index(*args)

    monkeypatch.setattr(recordio, "build_record_index", counted)
    return calls


def test_an_index_is_built_once_mapped_and_kept_away_from_the_data(tmp_path, builds):
    folder = write_rec(tmp_path / "set", [3, 4])
    before = folder.stat().st_mtime_ns
    open_dataset(folder)
    assert isinstance(open_dataset(folder).labels.base, np.memmap)
    assert len(builds) == 1
    assert folder.stat().st_mtime_ns == before


def test_a_rewrite_of_equal_size_is_noticed_at_once(tmp_path, builds):
    for label in range(5):
        assert identities(open_dataset(write_rec(tmp_path / "set", [label], [b"x"]))) == [
            str(label)
        ]
    assert len([entry for entry in cache.cache_folder().iterdir() if entry.is_dir()]) == 1


def test_a_change_deep_in_a_folder_is_noticed(tmp_path):
    write_files(tmp_path, people({"ann": 1, "bob/video": 1}))
    assert len(open_dataset(tmp_path)) == 2
    (tmp_path / "bob/video/1.jpg").rename(tmp_path / "bob/video/2.jpg")
    assert names(open_dataset(tmp_path)) == ["ann/1.jpg", "bob/video/2.jpg"]


@pytest.mark.parametrize("file", ["index.json", "labels.npy"])
@pytest.mark.parametrize("kept", [0, 20, -2])
def test_a_damaged_entry_is_rebuilt(tmp_path, builds, file, kept):
    folder = write_rec(tmp_path / "set", [3, 4])
    open_dataset(folder)
    (path,) = cache.cache_folder().glob(f"*/{file}")
    path.write_bytes(path.read_bytes()[:kept])
    assert identities(open_dataset(folder)) == ["3", "4"]
    assert len(builds) == 2


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, builds, caplog):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert identities(open_dataset(write_rec(tmp_path / "set", [3, 4]))) == ["3", "4"]
    assert "XDG_CACHE_HOME" in caplog.text


def open_labels(folder):
    return open_dataset(folder).labels.tolist()


def test_ranks_may_open_a_new_set_at_once(tmp_path, ranks):
    assert ranks(2, open_labels, write_rec(tmp_path, [9, 4, 9])) == [[1, 0, 1]] * 2


@pytest.mark.parametrize("hosts", [("one", "two"), ("same", "same")])
def test_hosts_with_their_own_copies_keep_their_own_entries(tmp_path, builds, monkeypatch, hosts):
    copies = [write_rec(tmp_path / name, [3, 4]) for name in "ab"]
    (tmp_path / "set").mkdir()
    for host, copy in [*zip(hosts, copies, strict=True)] * 2:
        monkeypatch.setattr(cache.socket, "gethostname", lambda host=host: host)
        for name in ("train.rec", "train.idx"):
            (tmp_path / "set" / name).unlink(missing_ok=True)
            (tmp_path / "set" / name).symlink_to(copy / name)
        assert identities(open_dataset(tmp_path / "set")) == ["3", "4"]
    assert len(builds) == len(list(cache.cache_folder().glob("*/index.json"))) == 2
