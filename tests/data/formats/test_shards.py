import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recognition.data import open_dataset
from recognition.errors import InputError
from tests.data.makers import identities, people, write_parquet, write_tar

FILES = people({"ann": 2, "bob": 2}, (8, 8))
OWNERS = ["7", "7", "9", "9"]


def parquet(path, **columns):
    pq.write_table(pa.table({"image": list(FILES.values()), **columns}), path)
    return path


@pytest.mark.parametrize("others", [{}, {"id": [0, 1, 2, 3]}])
def test_a_row_number_is_not_the_identity(tmp_path, others):
    path = parquet(tmp_path / "a.parquet", **others, celeb_id=[7, 7, 9, 9])
    assert identities(open_dataset(path, sequential=True)) == OWNERS


@pytest.mark.parametrize("other", ["id", "age"])
def test_unclear_columns_are_asked_for_and_can_be_named(tmp_path, other):
    crops = list(FILES.values())[::-1]
    path = parquet(tmp_path / "a.parquet", **{other: [0, 1, 2, 3]}, who=OWNERS, crop=crops)
    with pytest.raises(InputError, match="--label-column"):
        open_dataset(path, sequential=True)
    dataset = open_dataset(path, sequential=True, label_column="who", path_column="crop")
    assert (identities(dataset), dataset.encoded(0)) == (OWNERS, crops[0])


def test_the_key_of_the_label_in_a_tars_json(tmp_path):
    members = {f"{n}.jpg": image for n, image in enumerate(FILES.values())}
    for n, owner in enumerate(OWNERS):
        members[f"{n}.json"] = json.dumps({"id": n, "celeb_id": owner, "age": 30}).encode()
    path = write_tar(tmp_path / "a.tar", members)
    assert identities(open_dataset(path, sequential=True)) == OWNERS
    assert identities(open_dataset(path, sequential=True, label_column="age")) == ["30"] * 4


@pytest.mark.parametrize(
    ("first", "second", "is_mixed"),
    [
        ("train-0", "valid-0", True),
        ("faces_Train_0", "faces_val_0", True),
        ("gallery-00000-of-00001", "probe-00000-of-00001-ab12", True),
        ("train-00000-of-00002", "train-00001-of-00002", False),
        ("festival-0", "contest-0", False),
    ],
)
def test_splits_are_never_merged(tmp_path, first, second, is_mixed):
    for name in (first, second):
        write_parquet(tmp_path / "data" / f"{name}.parquet", FILES, OWNERS)
    if is_mixed:
        with pytest.raises(InputError, match="should not be mixed"):
            open_dataset(tmp_path, sequential=True)
    else:
        assert len(open_dataset(tmp_path, sequential=True)) == 8


@pytest.mark.parametrize("labels", [OWNERS, ["7"] * 4])
def test_an_exclusion_drops_one_image_though_all_have_its_file_name(tmp_path, labels):
    images = [{"bytes": content, "path": name[4:]} for name, content in FILES.items()]
    pq.write_table(pa.table({"image": images, "label": labels}), path := tmp_path / "a.parquet")
    (tmp_path / "drop.txt").write_text(
        f"image\t{open_dataset(path, sequential=True).image_name(1)}"
    )
    kept = open_dataset(path, sequential=True, exclude=tmp_path / "drop.txt")
    assert list(map(kept.encoded, range(len(kept)))) == [images[n]["bytes"] for n in (0, 2, 3)]
