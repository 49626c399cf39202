"""Every kind of list, saved in every way, reads like the clean file."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recognition.data import read_exclusions
from recognition.data.formats.record_index import read_idx
from recognition.data.text.pair_lists import read_pair_list
from recognition.data.text.paths import format_rows, unescaped
from recognition.data.text.tables import Table, whole_number
from recognition.errors import InputError
from tests.data.makers import read_image_list, read_landmarks

LISTS = Path(__file__).parents[2] / "fixtures" / "lists"
PATHS = ["ann/1.jpg", "ann/2.jpg", "bob/1.jpg", "Zoë/1.jpg"]
NUMBERED = list(zip(PATHS, ["0", "0", "7", "12"], strict=True))
PAIRS = [(*PATHS[:2], True), (PATHS[0], PATHS[2], False), (*PATHS[2:], False)]
# Each file's content, and a header for it if it has none.
EXPECTED = {
    "path_label.txt": (NUMBERED, "Path Label"),
    "im2rec.lst": (NUMBERED, "index label path"),
    "insightface.lst": (NUMBERED, "aligned path label"),
    "images.csv": (list(zip(PATHS, ["ann", "ann", "bob", "Zoë"], strict=True)), ""),
    "pairs_ann.txt": ([(*pair, None) for pair in PAIRS], "label path1 path2"),
    "pairs_groups.csv": ([(*PAIRS[0], "young"), (*PAIRS[1], "young"), (*PAIRS[2], "old")], ""),
    "pairs_two_lines.txt": (
        [("ann_1.jpg", "ann_2.jpg", True, None), ("ann_1.jpg", "bob_1.jpg", False, None)],
        "",
    ),
    "pairs_lfw.txt": (
        [
            ("ann/ann_0001.jpg", "ann/ann_0002.jpg", True, None),
            ("bob/bob_0001.jpg", "bob/bob_0003.jpg", True, None),
            ("ann/ann_0001.jpg", "bob/bob_0001.jpg", False, None),
            ("bob/bob_0003.jpg", "Zoë/Zoë_0001.jpg", False, None),
        ],
        "name first second",
    ),
    "exclusions.tsv": (({"ann/2.jpg", "17"}, {"Zoë"}), "kind name reason"),
    "landmarks.tsv": (
        {"ann/1.jpg": [104.5, 112.25, 148, 158], "Zoë/1.jpg": [99.75, 109.5, 147, 154]},
        "image x1 y1 x2 y2 x3 y3 x4 y4 x5 y5",
    ),
    "train.idx": ([[0, 1, 2, 3], [0, 1056, 2112, 3168]], "key offset"),
}


def read(path):
    if path.name.startswith("pairs"):
        return [pair[:4] for pair in read_pair_list(path)[0]]
    if path.name.startswith("exclusions"):
        return read_exclusions(path)
    if path.name.startswith("landmarks"):
        return {name: [*points[0], *points[4]] for name, points in read_landmarks(path).items()}
    if path.suffix == ".idx":
        return [column.tolist() for column in read_idx(path)]
    return list(read_image_list(path))


def saved_forms(rows, header):
    for separator in ("\t", ",", ";", " ", "   ", ", ", "|"):
        lines = [separator.join(row) for row in rows]
        text = "\n".join(lines) + "\n"
        yield text.encode()
        yield text.rstrip().encode("utf-8-sig")
        yield text.replace("\n", "\r\n").replace("/", "\\").encode("cp1252")
        yield text.replace("\n", "\r").encode("utf-16")
        yield f"\ufeff{text}".encode("utf-16-be")
        yield ("\n" + text.replace("\n", f"\n\n{separator * 2}\n")).encode()
        yield text.replace("\n", f"{separator}\n").encode()
        yield "\n".join(separator.join(f'"{field}"' for field in row) for row in rows).encode()
        yield f"sep=;\nOur faces\n\n# a remark\n{separator.join(header)}\n{text}# end\n".encode()
        if separator == " ":  # A spreadsheet holds each row in one cell.
            yield text.replace("\n", ",,\n").encode()
        if separator == ";":
            yield re.sub(r"(\d)\.(\d)", r"\1,\2", text).encode()


@pytest.mark.parametrize("name", EXPECTED)
def test_saved_forms_read_like_the_clean_file(tmp_path, name):
    expected, header = EXPECTED[name]
    assert read(LISTS / name) == expected
    rows = [re.split("[\t, ]", line) for line in (LISTS / name).read_text("utf-8").splitlines()]
    if name.startswith("exclusions"):  # Without tabs, a remark could not be told from the name.
        rows, header = [row[:2] for row in rows], "kind name"
    for content in saved_forms(rows, header.split()):
        (tmp_path / name).write_bytes(content)
        assert read(tmp_path / name) == expected, content


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("3", 3), ("3.000000", 3), ("3,0", 3), ("−1", -1), ("1.200000e+01", 12)],
        *[("3.5", None), ("1.2E+07", None), ("", None), ("²", None), ("1_0", None)],
        ("9007199254740993.0", 2**53 + 1),
    ],
)
def test_whole_numbers_are_exact(text, value):
    assert whole_number(text) == value


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"a.jpg 1\n" + b"x" * 70_000, "line 2: a line may have"), (b"PK\3\4\0\0", "binary data")],
)
def test_what_is_not_a_table_is_refused(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(Table(tmp_path / "list"))


FIELD = st.text('ab é"\t,;|#', min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.just("a.jpg"), FIELD, FIELD).map(list), min_size=1))
def test_written_rows_read_back(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "rows.txt"
    path.write_text(format_rows(rows), "utf-8")
    assert [list(map(unescaped, row.fields)) for row in Table(path)] == rows


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "big5", "cp1250"])
def test_another_code_page_keeps_people_apart_and_is_never_misread_silently(
    tmp_path, caplog, encoding
):
    people = ["Wałęsa", "Łuk", "Wałęsa"] if encoding == "cp1250" else ["王芳", "李娜", "王芳"]
    rows = "".join(f"{number}.jpg,{name}\n" for number, name in enumerate(people))
    (tmp_path / "list.csv").write_bytes(f"path,name\n{rows}".encode(encoding))
    first, second, third = (row.fields[1] for row in Table(tmp_path / "list.csv"))
    assert first == third != second
    is_garbled = first != people[0]
    assert is_garbled == (encoding != "utf-8")
    assert (f"Line 2 then reads '0.jpg,{first}'" in caplog.text) == is_garbled
