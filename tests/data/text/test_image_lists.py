"""No row of a training list vanishes, no two people merge, and nothing is guessed in silence."""

import json
import os
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recognition.data import (
    open_dataset,
    open_images,
    open_pair_set,
    read_exclusions,
    write_exclusions,
)
from recognition.data.index.cache import Index, cached_index
from recognition.data.index.names import LabelCollector, NamePacker
from recognition.data.text.pair_lists import read_pair_list
from recognition.data.text.paths import format_rows, listed_path
from recognition.errors import InputError
from tests.cli.commands import refusal, succeed
from tests.data.makers import identities, names, people, read_image_list, write_files, write_rec

FILES = people({"ann": 2, "bob": 2}, (8, 8))
IMAGE, OWNERS = FILES["ann/1.jpg"], ["ann", "ann", "bob", "bob"]
ROWS = "".join(f"{name},{name[:3]}\n" for name in FILES)


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "data" / "set", FILES)


def listed(folder, content, **options):
    return open_dataset(write_files(folder, {"list.txt": content}) / "list.txt", **options)


def table(header, *columns):
    rows = zip(*columns, strict=True)
    return "".join(",".join(map(str, row)) + "\n" for row in [header.split(), *rows])


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "big5", "euc_jp", "utf-8"])
@pytest.mark.parametrize("end", ["", "\n"])
def test_names_in_another_encoding_are_refused_or_stay_apart(folder, encoding, end):
    text = "ann/1.jpg,西田\nann/2.jpg,松田\nbob/1.jpg,佐藤" + end
    if encoding == "shift_jis":
        with pytest.raises(InputError, match="Save it as text in UTF-8"):
            listed(folder, text.encode(encoding))
    elif encoding == "utf-8":
        assert listed(folder, text.encode(encoding)).class_names[:] == ["佐藤", "松田", "西田"]
    else:
        assert listed(folder, text.encode(encoding)).num_classes == 3


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("rows_before", [0, 6_000])
def test_one_accent_is_enough_to_tell_the_encoding(tmp_path, encoding, rows_before):
    for name in ["Åsa", "€", "Œuvre", "é", "O’Neil", "Gößé"][: 1 if rows_before else None]:
        text = "a.jpg;someone\n" * rows_before + f"0.jpg;{name}\n"
        write_files(tmp_path, {"list": text.encode(encoding)})
        assert list(read_image_list(tmp_path / "list"))[-1] == ("0.jpg", name)


def test_remarks_that_a_spreadsheet_added_do_not_become_labels(folder):
    with pytest.raises(InputError, match="line 2: use one separator"):
        listed(folder, "ann/1.jpg 0,\nann/2.jpg 0,blurred\nbob/1.jpg 1,\n")


@pytest.mark.parametrize("end", [",", ";;", "\t", "|"])
def test_paths_alone_may_be_followed_by_empty_cells(folder, end):
    dataset = listed(folder, "".join(f"{name}{end}\r\n" for name in FILES))
    assert (names(dataset), identities(dataset)) == (list(FILES), OWNERS)
    assert read_exclusions(folder / "list.txt") == (set(FILES), set())
    pairs, _ = read_pair_list(folder / "list.txt")
    assert [pair[:3] for pair in pairs] == [
        (f"{who}/1.jpg", f"{who}/2.jpg", True) for who in ("ann", "bob")
    ]


def test_full_width_digits_name_the_same_person(folder):
    assert identities(listed(folder, "ann/1.jpg,12\nann/2.jpg,\uff11\uff12\n")) == ["12", "12"]


def test_a_code_that_we_never_write_is_part_of_the_name(folder):
    write_files(folder, {"ann/%{41}.jpg": IMAGE, "ann/A.jpg": IMAGE})
    dataset = listed(folder, "ann/%{41}.jpg,%{41}\nann/A.jpg,A\n")
    assert names(dataset) == ["ann/%{41}.jpg", "ann/A.jpg"]
    assert identities(dataset) == ["%{41}", "A"]


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("odd", ["#1/a.jpg", "# 1/a.jpg", "cy/a.gif", "cy/a.MPO", "cy/a"])
@pytest.mark.parametrize("place", [0, 2])
def test_a_row_that_names_an_image_is_data(folder, caplog, separator, odd, place):
    paths = [*list(FILES)[:place], odd, *list(FILES)[place:]]
    text = "# our faces\n" + "".join(f"{path}{separator}who\n" for path in paths)
    assert names(listed(write_files(folder, {odd: IMAGE}), text)) == paths
    assert "left out" not in caplog.text


def test_every_row_or_a_label_may_start_with_a_hash(folder):
    write_files(folder, {"#1/a.jpg": IMAGE, "#2/a.jpg": IMAGE})
    assert identities(listed(folder, "path,label\n#1/a.jpg,x\n#2/a.jpg,y\n")) == ["x", "y"]
    assert identities(listed(folder, "#1 fan,ann/1.jpg\nbob,bob/1.jpg\n")) == ["#1 fan", "bob"]


@pytest.mark.parametrize(
    ("text", "is_counted"),
    [
        ("# ann/1.jpg 0\nbob/1.jpg 1\n", False),
        ("# 0,ann/1.jpg\n1,bob/1.jpg\n", False),
        ("path label\nbob/1.jpg 1\n", False),
        ("#ann/1.jpg 0\nbob/1.jpg 1\n", True),
        ("#0\t0\tann/1.jpg\n1\t1\tbob/1.jpg\n", True),
        ("Our faces\npath,label\nbob/1.jpg,1\n", True),
        ("ann/1.xyz,ann\nbob/1.jpg,bob\n", True),
    ],
)
def test_comments_stay_comments_and_other_lost_rows_are_counted(folder, caplog, text, is_counted):
    assert names(listed(folder, text)) == ["bob/1.jpg"]
    caplog.clear()
    open_dataset(folder / "list.txt")  # from the cache
    assert ("1 row(s) of" in caplog.text) == is_counted


def test_a_comment_becomes_a_row_once_its_image_is_there(folder):
    assert len(listed(folder, ROWS + "#cy/1.jpg,cy\n")) == 4
    assert len(open_dataset(write_files(folder, {"#cy/1.jpg": IMAGE}) / "list.txt")) == 5


@pytest.mark.parametrize(
    ("header", "first", "last"),
    [
        ("id image_path person_name", range(4), OWNERS),
        ("celeb_id path id", OWNERS, range(4)),
        ("name path person_name", "wxyz", OWNERS),
        ("id path age", OWNERS, range(4)),
        ("identity path label", OWNERS, [0, 1, 0, 1]),
        ("person_id path person_name", OWNERS, ["Li"] * 4),
    ],
)
def test_the_identity_is_found_among_other_columns(folder, header, first, last):
    assert identities(listed(folder, table(header, first, FILES, last))) == OWNERS


@pytest.mark.parametrize(
    ("header", "first"),
    [
        ("id path who", range(4)),
        ("id path person_name", [1, 2, 1, 2]),
        ("label path person", [0, 1, 0, 1]),
        ("age path who", [30] * 4),
    ],
)
def test_an_unclear_identity_is_asked_for_and_can_be_named(folder, header, first):
    text = table(header, first, FILES, OWNERS)
    with pytest.raises(InputError, match=r"unclear which column.*--label-column"):
        listed(folder, text)
    for column in (header.split()[2].upper(), 3, "3"):
        assert identities(open_dataset(folder / "list.txt", label_column=column)) == OWNERS
    by_first = open_dataset(folder / "list.txt", label_column=1)
    assert identities(by_first) == list(map(str, first))
    with pytest.raises(InputError, match="no column '4'"):
        open_dataset(folder / "list.txt", label_column=4)


def test_row_numbers_beside_the_paths_alone_are_reported(folder, caplog):
    listed(folder, table("id path", range(4), FILES))
    assert "may be row numbers" in caplog.text


def test_one_of_two_images_can_be_named(folder):
    text = table("photo crop label", ["x.jpg"] * 4, FILES, OWNERS)
    with pytest.raises(InputError, match="--path-column"):
        listed(folder, text)
    for opener in (open_dataset, open_images):
        assert names(opener(folder / "list.txt", path_column="crop")) == list(FILES)


@pytest.mark.parametrize("other", ["cy", "Jane Doe", "Doe, Jane"])
@pytest.mark.parametrize("above", ["", "set/"])
def test_without_labels_the_folder_is_the_identity(folder, other, above):
    paths = [above + name for name in [f"{other}/1.jpg", *FILES]]
    write_files(folder, {f"{other}/1.jpg": IMAGE})
    dataset = listed(folder.parent, "\n".join(paths))
    assert (names(dataset), identities(dataset)) == (paths, [other, *OWNERS])


@pytest.mark.parametrize("text", ["ann/a/1.jpg\nbob/a/1.jpg\n", "1.jpg\n2.jpg\n"])
def test_paths_that_do_not_tell_the_person_are_refused(folder, text):
    with pytest.raises(InputError, match=r"line [12]: .*label"):
        listed(folder, text)


def test_a_first_row_that_lacks_its_label_does_not_make_folders_the_labels(folder):
    with pytest.raises(InputError, match="line 3: expected 1 columns"):
        listed(folder, "path,who\nann/1.jpg,\nann/2.jpg,cy\n")


def test_images_may_lie_anywhere(folder, tmp_path):
    path = write_files(tmp_path, {"far/away/list.csv": ROWS}) / "far/away/list.csv"
    with pytest.raises(InputError, match="--images"):
        open_dataset(path)
    records = write_rec(tmp_path / "records", [0])
    for images in (folder, [folder, None]):
        assert open_dataset([path, records], images=images).encoded(0) == IMAGE
    assert open_dataset(path, images=folder, labelled=False).encoded(0) == IMAGE
    for command, end in (("check", []), ("pack", [tmp_path / "packed"])):
        assert "2" in succeed("data", command, path, *end, "--images", folder)
    assert identities(open_dataset(tmp_path / "packed")) == OWNERS
    assert "not a list file" in refusal("data", "check", records, "--images", folder)
    assert "not a list file" in refusal("data", "check", folder, "--label-column", 2)
    with pytest.raises(InputError, match="folder of images for 2"):
        open_dataset([path, records], images=[folder])


def test_check_says_how_it_read_a_list(folder, tmp_path):
    rows = table("id Path Person", range(4), FILES, ["Zoë"] * 4).replace(",", ";")
    write_files(folder, {"list.csv": f"Faces\n\n# checked\n{rows}".encode("cp1252")})
    for _ in ("built", "cached"):
        printed = succeed("data", "check", folder / "list.csv", "--json", tmp_path / "r.json")
        assert json.loads((tmp_path / "r.json").read_text())["text"] == {
            "encoding": "Windows-1252",
            "separator": "semicolon",
            "columns": {"path": "column 2 (path)", "label": "column 3 (person)"},
            "skipped_rows": {"title": 1, "blank": 1, "comment": 1, "header": 1},
        }
        for fact in ("Windows-1252", "semicolon", "label: column 3 (person)", "comment (1)"):
            assert fact in printed


def test_an_index_that_an_earlier_reader_made_is_not_used(folder):
    path = write_files(folder, {"list.csv": ROWS}) / "list.csv"

    def misread(watch):
        watch.add(path)
        (labels := LabelCollector()).append("bob")
        return Index(NamePacker(["bob/1.jpg"]).arrays("images") | labels.arrays())

    cached_index("list", path, misread)
    assert identities(open_dataset(path)) == OWNERS


AWKWARD = ["#", " ", "\\", "\n", "\r", "\t", ",", ";", "|", '"', "'", "=", "%{0a}", ".jpg", "1"]
AWKWARD += ["\xa0", "\x1a", "\ufeff", "\u2028", "é", "西", os.fsdecode(b"\xff"), "```", "image"]
NAME = (
    st.lists(
        st.sampled_from(AWKWARD) | st.characters(exclude_characters="/"), min_size=1, max_size=5
    )
    .map("".join)
    .map(lambda name: unicodedata.normalize("NFC", name))
)
PATH = st.builds("{}/{}.png".format, NAME.filter(lambda name: name != "."), NAME)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.tuples(PATH, NAME), min_size=1, max_size=4), st.sampled_from("\t,"))
def test_lists_with_any_names_read_back(tmp_path_factory, entries, separator):
    file = tmp_path_factory.getbasetemp() / "any" / "list.txt"
    paths, labels = map(list, zip(*entries, strict=True))
    write_exclusions(file, paths, labels)
    assert read_exclusions(file) == (set(paths), set(labels))

    # A label that is a number, or a word for no value, has a meaning of its own.
    entries = [(path, f"{label}_") for path, label in entries]
    rows = [("path", "label"), *((listed_path(path), label) for path, label in entries)]
    file.write_text(format_rows(rows, separator), "utf-8")
    assert list(read_image_list(file)) == entries

    rows = [(listed_path(path), listed_path(paths[0]), "1") for path in paths]
    file.write_text(format_rows(rows, separator), "utf-8")
    assert [pair[:2] for pair in read_pair_list(file)[0]] == [(path, paths[0]) for path in paths]


ODD = ["a\\b", "two\nlines", os.fsdecode(b"\xff"), " ann", "#1"]


def test_what_commands_write_of_odd_names_finds_their_images(tmp_path):
    files = people(dict.fromkeys([*ODD, "ann"], 4), (8, 8))
    broken = {f"{name}/{name}.jpg": b"broken" for name in ODD}
    folder, drop = write_files(tmp_path / "set", files | broken), tmp_path / "drop.txt"
    refusal("data", "check", folder, "--write-exclusions", drop)
    assert sorted(names(open_dataset(folder, exclude=drop))) == sorted(files)
    succeed("data", "pairs", folder, tmp_path / "pairs.csv", "--exclude", drop)
    succeed("data", "check", tmp_path / "pairs.csv")
    write_exclusions(drop, [], ODD)
    assert list(open_dataset(folder, exclude=drop).class_names) == ["ann"]


@pytest.mark.parametrize("line", ["#1/a.jpg", "/data/#1/a.jpg", "#1/a.png"])
def test_an_exclusion_finds_its_image_as_landmarks_do(folder, line):
    write_files(folder, {"#1/a.jpg": IMAGE, "drop.txt": f"#ann/1.jpg\n{line}\n"})
    assert names(open_dataset(folder, exclude=folder / "drop.txt")) == list(FILES)


def test_an_exclusion_for_mixed_sets_must_say_which_it_means(folder, tmp_path):
    other = write_files(tmp_path / "other", FILES | {"drop.txt": "ann/1.jpg\n"})
    with pytest.raises(InputError, match="names nothing"):
        open_dataset([folder, other], exclude=other / "drop.txt")


SHOTS = people({"ann": 3, "bob": 3}, (8, 8))
AGES = [30, 31, 32, 30, 31, 32]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ("{person} {path} {age} 0", 1),  # MTLFace
        ("{person}\t{age}\t{path}", 1),
        ("{number} {path} {age} {person}", 4),
    ],
)
def test_a_column_that_follows_the_folders_is_not_passed_over(tmp_path, row, column):
    rows = [
        row.format(number=number, path=path, person=number // 3, age=AGES[number])
        for number, path in enumerate(SHOTS)
    ]
    folder = write_files(tmp_path, SHOTS)
    with pytest.raises(InputError, match=f"2 people by column {column}, .* 3 people by column"):
        listed(folder, "\n".join(rows))
    assert identities(listed(folder, "\n".join(rows), label_column=column)) == [*"000111"]


def test_a_header_does_not_hide_the_column_that_follows_the_folders(tmp_path):
    text = table("path label name", SHOTS, AGES, [name[:3] for name in SHOTS])
    with pytest.raises(InputError, match="--label-column 3 or 2"):
        listed(write_files(tmp_path, SHOTS), text)


@pytest.mark.parametrize("header", ["age", "Caption", "text", "video_id", "gender"])
def test_the_only_other_column_may_be_no_identity(tmp_path, header):
    with pytest.raises(InputError, match="no column of identities"):
        listed(write_files(tmp_path, SHOTS), table(f"file_name {header}", SHOTS, AGES))


def test_row_path_label_is_read_as_it_is(tmp_path):
    rows = "".join(f"{number}\t{path}\t{number // 3}\n" for number, path in enumerate(SHOTS))
    assert identities(listed(write_files(tmp_path, SHOTS), rows)) == [*"000111"]


def test_a_copy_that_unpacked_deeper_is_a_rival_of_the_folder_beside_the_list(tmp_path, caplog):
    write_files(tmp_path / "xqlfw" / "xqlfw", SHOTS)
    pairs = write_files(tmp_path, {"pairs.txt": "ann/1.jpg ann/2.jpg 1\n"}) / "pairs.txt"
    with caplog.at_level("INFO", "recognition.data"):
        assert open_pair_set(pairs).images.root == tmp_path / "xqlfw" / "xqlfw"
    assert f"of the images in {tmp_path}/xqlfw/xqlfw." in caplog.text
    write_files(tmp_path / "lfw", SHOTS)
    with pytest.raises(InputError, match=r"could be those in .*lfw or in .*xqlfw/xqlfw"):
        open_pair_set(pairs)
    with pytest.raises(InputError, match="could be those in"):
        listed(tmp_path, table("path label", SHOTS, "aaabbb"))
