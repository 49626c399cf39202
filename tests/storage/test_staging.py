import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from recognition import InputError
from recognition.data import open_dataset
from recognition.errors import StoreUnavailable
from recognition.storage import copying_to, local_path, s3, staging
from recognition.storage.s3 import S3Store
from recognition.storage.urls import parse_url
from tests.drawn_faces import write_people


@pytest.fixture(autouse=True)
def _small_ranges(monkeypatch):
    monkeypatch.setattr(staging, "RANGE_BYTES", 1000)


def files_in(folder):
    paths = filter(os.path.isfile, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def downloads(proxy):
    return [path for method, path in proxy.requests if method == "GET" and "?" not in path]


@pytest.fixture
def files(bucket):
    draw = random.Random(0)
    sizes = {"empty": 0, "a/one": 1, "a/exact": 2000, "b c/ü+%20.rec": 9500}
    found = {name: draw.randbytes(size) for name, size in sizes.items()}
    for name, content in found.items():
        bucket.put(f"set/{name}", content)
    bucket.put("set-2/other", b"x")
    bucket.put("set/a/", b"")
    return found


def test_a_copy_follows_its_source_and_is_fetched_once(bucket, proxy, files):
    url = f"{bucket.url}/set/"
    with ThreadPoolExecutor(3) as pool:
        (copy,) = set(pool.map(local_path, [url] * 3))
    assert files_in(copy) == files
    assert len(downloads(proxy)) == 1 + 1 + 2 + 10
    bucket.put("set/a/one", b"2")
    bucket.delete("set/empty")
    (copy / "a/exact").write_bytes(bytes(2000))
    del files["empty"]
    assert files_in(local_path(url)) == files | {"a/one": b"2"}
    assert len(downloads(proxy)) == 14 + 1 + 2


def test_a_copy_goes_on_where_it_broke_off(bucket, proxy, files):
    proxy.fault = lambda method, path: "403" if len(downloads(proxy)) > 7 else None
    with pytest.raises(InputError):
        local_path(f"{bucket.url}/set")
    proxy.requests.clear()
    proxy.fault = lambda *_: None
    assert files_in(local_path(f"{bucket.url}/set")) == files
    assert 7 <= len(downloads(proxy)) < 14


def test_a_file_that_changes_meanwhile_is_never_a_mix(bucket, proxy):
    bucket.put("big", b"a" * 30_000)

    def change(method, path):
        if len(downloads(proxy)) >= 12 and bucket.get("big")[:1] == b"a":
            bucket.put("big", b"b" * 30_000)

    proxy.fault = change
    assert local_path(f"{bucket.url}/big").read_bytes() == b"b" * 30_000


def test_a_bad_connection_changes_no_byte(bucket, proxy, files):
    proxy.fail_at_random(0.4)
    assert files_in(local_path(f"{bucket.url}/set")) == files


def test_an_error_that_breaks_off_is_asked_for_again(bucket, proxy):
    proxy.fault = lambda *_: "cut" if len(proxy.requests) == 1 else None
    assert S3Store(parse_url(bucket.url)).read("absent") is None
    assert len(proxy.requests) == 2


def test_too_little_disk_is_refused_before_the_copy(bucket, proxy, files, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=11_000))
    with pytest.raises(InputError, match=r"needs .* data\.cache=FOLDER"):
        local_path(f"{bucket.url}/set")
    assert not downloads(proxy)


def test_a_key_cannot_leave_the_cache(bucket, tmp_path):
    bucket.put("set/../../../../escaped", b"x")
    bucket.put("set/plain", b"x")
    assert list(files_in(local_path(f"{bucket.url}/set"))) == ["plain"]
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://no-such-bucket/set", "has no bucket no-such-bucket"),
        ("{}/absent", "does not exist"),
        ("{}/a/../b", "no // or .."),
        ("gs://faces/set", "only s3:// URLs"),
        ("s3://name:hidden@faces/set", "holds a password"),
        ("s3://name:hidden/part@faces/set", "holds a password"),
    ],
)
def test_bad_urls(bucket, url, message):
    with pytest.raises(InputError, match=message) as caught:
        open_dataset(url.format(bucket.url))
    assert type(caught.value) is InputError
    assert "hidden" not in str(caught.value)


def test_wrong_keys_are_bad_input_and_an_absent_store_may_pass(bucket, proxy):
    proxy.fault = lambda *_: "403"
    with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID") as caught:
        local_path(f"{bucket.url}/set")
    assert (type(caught.value), len(proxy.requests)) == (InputError, 1)
    proxy.fault = lambda *_: "drop"
    with pytest.raises(StoreUnavailable), copying_to(patience=0.1):
        local_path(f"{bucket.url}/set")


def test_every_form_of_a_set_reads_as_its_local_twin(bucket, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "RANGE_BYTES", 2**20)
    local = tmp_path / "local"
    write_people(local / "listed" / "people", range(3), range(2))
    images = sorted(local.glob("listed/people/*/*"))
    lines = [f"people/{path.parent.name}/{path.name} {path.parent.name}\n" for path in images]
    (local / "listed" / "list.txt").write_text("".join(lines))
    shutil.make_archive(local / "faces", "zip", local / "listed")
    shutil.copytree(packed, local / "packed")
    url = bucket.upload(local, "sets")
    for name in ("packed/train.rec", "listed/list.txt", "faces.zip/people", "listed/people"):
        found, expected = open_dataset(f"{url}/{name}"), open_dataset(local / name)
        assert list(found.class_names) == list(expected.class_names)
        assert (found.fingerprint, found.encoded(3)) == (expected.fingerprint, expected.encoded(3))


def test_a_large_file_goes_in_parts(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * 2**20)
    (tmp_path / "large").write_bytes(content := random.Random(0).randbytes(6 * 2**20))
    version = S3Store(parse_url(bucket.url)).write("large", tmp_path / "large", None)
    assert version.endswith("-2")
    assert bucket.get("large") == content
