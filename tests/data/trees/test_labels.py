"""One rule finds the people of a tree, whatever holds it."""

import json
import random
import re

import pytest

from recognition.data import open_dataset
from recognition.errors import InputError
from tests.data.makers import identities, names, write_files, write_tar, write_zip


def as_folder(place, files):
    return write_files(place / "set", files)


def as_zip(place, files):
    return write_zip(place / "set.zip", files)


def as_tars(place, files):
    shuffled = random.Random(0).sample(list(files.items()), len(files))
    for number in range(3):
        write_tar(place / "shards" / f"{number}.tar", dict(shuffled[number::3]))
    return place / "shards"


@pytest.fixture(params=[as_folder, as_zip, as_tars])
def opened(request, tmp_path):
    def open_tree(files, **options):
        files = files if isinstance(files, dict) else {path: path for path in files}
        return open_dataset(request.param(tmp_path, files), **options)

    return open_tree


def owners(dataset):
    """By each image's content, which is its whole path."""
    return {dataset.encoded(n).decode(): who for n, who in enumerate(identities(dataset))}


def paths(pattern, people=6, shots=4):
    """A {video} is one person's, and a {part} holds half of the people."""
    return [
        pattern.format(
            who=f"id{person}",
            shot=shot,
            video=f"clip{person}x{shot // 2}",
            part=2 * person // people,
            pose=["frontal", "profile"][shot % 2],
            number=person * shots + shot,
        )
        for person in range(people)
        for shot in range(shots)
    ]


def by_id(files):
    return {path: re.search("id[0-9]+", path)[0] for path in files}


@pytest.mark.parametrize(
    "pattern",
    [
        "{who}/{shot}.jpg",
        "webface/webface/{who}/{shot}.jpg",
        "data/train/{who}/{shot}.jpg",
        "{who}/{pose}/{shot}.jpg",
        "{who}/201{shot}/1.jpg",
        "faces/{who}/aligned/{shot}.jpg",
    ],
)
def test_the_people_are_the_top_folders_below_any_wrappers(opened, pattern):
    assert owners(opened(paths(pattern))) == by_id(paths(pattern))


def test_many_people_with_a_few_videos_each_need_no_option(opened):
    files = paths("unzippedFaces/{who}/1.6/{video}/{shot}.jpg", people=20)
    assert owners(opened(files)) == by_id(files)


@pytest.mark.parametrize(
    ("files", "choice"),
    [
        (paths("unzippedFaces/{who}/1.6/{video}/{shot}.jpg"), "1"),
        (paths("0_{part}/{who}/{shot}.jpg"), "2"),
        (paths("subjects_{part}_72_imgs/{who}/{shot}.png"), "2"),
        (paths("0{part}/{who}/{shot}.jpg"), "2"),
        ([*paths("{who}/{shot}.jpg"), "more/id7/1.jpg", "more/id8/1.jpg"], "2"),
        ([*paths("part{part}/{who}/{shot}.jpg"), "part0/id9/1.jpg"], "2"),
    ],
)
def test_two_plausible_depths_are_refused_with_both(opened, files, choice):
    with pytest.raises(InputError, match=r"(?s)--labels-from 1: .*--labels-from [23]: ") as error:
        opened(files)
    people = len(set(by_id(files).values()))
    assert f"--labels-from {choice}: {people} people, such as 'id0'" in str(error.value)
    assert owners(opened(files, labels_from=choice)) == by_id(files)


def test_a_name_is_one_person_in_all_parts_and_a_number_only_in_its_own(opened):
    files = ["a/ann/1.jpg", "a/0/1.jpg", "a/5/1.jpg", "b/ann/1.jpg", "b/0/1.jpg"]
    found = owners(opened(files, labels_from="parent"))
    assert [found[path] for path in files] == ["ann", "a/0", "5", "ann", "b/0"]


@pytest.mark.parametrize(
    "side_file",
    [("txt", "a photo of a man"), ("json", '{"caption": "a man"}'), ("json", "not JSON")],
)
def test_captions_are_not_people(opened, side_file):
    files = paths("{who}/{shot}.jpg")
    beside = {path[:-3] + side_file[0]: side_file[1] for path in files}
    assert owners(opened({path: path for path in files} | beside)) == by_id(files)


def labelled(files, kind, label_of):
    rows = [(path, label_of(path)) for path in files]
    texts = {
        "cls": {path[:-3] + "cls": label for path, label in rows},
        "json": {path[:-3] + "json": json.dumps({"label": label}) for path, label in rows},
        "metadata.csv": "file_name,label\n" + "".join(f"{a},{b}\n" for a, b in rows),
        "metadata.jsonl": "".join(json.dumps({"file_name": a, "label": b}) + "\n" for a, b in rows),
        "labels.txt": "".join(f"{a} {b}\n" for a, b in rows),
    }[kind]
    return {path: path for path in files} | (texts if isinstance(texts, dict) else {kind: texts})


CONVENTIONS = ["cls", "json", "metadata.csv", "metadata.jsonl"]


@pytest.mark.parametrize("kind", CONVENTIONS)
@pytest.mark.parametrize("folder", ["", "images/", "00{shot}/"])
def test_a_convention_overrules_folders_that_are_no_people(opened, kind, folder):
    files = paths(folder + "{who}_{shot}.jpg")
    assert owners(opened(labelled(files, kind, by_id(files).get))) == by_id(files)


@pytest.mark.parametrize("kind", [*CONVENTIONS, "labels.txt"])
def test_labels_that_gainsay_people_s_folders_are_refused_with_both(opened, kind):
    files = paths("{who}/{shot}.jpg")
    tree, choice = labelled(files, kind, lambda path: path[-5]), kind if "." in kind else "files"
    with pytest.raises(InputError, match=f"(?s)-from 1: 6 people.*-from {choice}: 4 people"):
        opened(tree)
    assert owners(opened(tree, labels_from=1)) == by_id(files)
    assert owners(opened(tree, labels_from=choice)) == {path: path[-5] for path in files}


def test_a_table_that_agrees_or_holds_captions_changes_nothing(opened):
    files = paths("{who}/{shot}.jpg")
    captions = "file_name,text\n" + "".join(f"{path},a {path[-5]} face\n" for path in files)
    tree = labelled(files, "labels.txt", lambda path: path[2]) | {"metadata.csv": captions}
    assert owners(opened(tree)) == by_id(files)


def test_a_flat_tree_with_a_table_names_the_table(opened):
    files = paths("celeba/img/{number}.jpg")
    table = "".join(f"{number}.jpg {number // 4}\n" for number in range(24))
    tree = {path: path for path in files} | {"celeba/identity.txt": table}
    with pytest.raises(InputError, match=r"--labels-from celeba/identity.txt: 6 people"):
        opened(tree)
    found = owners(opened(tree, labels_from="identity.txt"))
    assert found == {path: str(number // 4) for number, path in enumerate(files)}


def test_years_are_not_people(opened):
    with pytest.raises(InputError, match="such as 2010, are not people"):
        opened(paths("201{shot}/{number}.jpg"))


def test_an_edited_table_is_read_again(tmp_path):
    files = paths("{number}.jpg")
    for size in (4, 6):
        tree = labelled(files, "metadata.jsonl", lambda path, size=size: int(path[:-4]) // size)
        folder = as_folder(tmp_path, tree)
        assert open_dataset(folder).num_classes == 24 // size
        assert open_dataset(folder / "metadata.jsonl").num_classes == 24 // size


def test_one_line_says_where_the_labels_came_from(opened, caplog):
    with caplog.at_level("INFO", "recognition.data"):
        opened(paths("lfw/{who}/{shot}.jpg"))
    (line,) = caplog.messages
    assert line.endswith(
        "6 people, such as 'id0', 'id1', 'id2'. The labels come from the folders lfw/*/."
    )


def drawn_tree(draw):
    pattern = draw.choice(["", "set/", "download/faces/"])
    pattern += draw.choice(["", "", "", "part{part}/", "0{part}/"])
    pattern += draw.choice(["{who}/", "{who}/", "{who}/{video}/", "{who}/{pose}/", "{who}_"])
    files = paths(pattern + draw.choice(["{shot}.jpg", "{number}.PNG"]), draw.randint(4, 9))
    kind = draw.choice([None, None, None, *CONVENTIONS, "labels.txt"])
    tree = labelled(files, kind, by_id(files).get) if kind else {path: path for path in files}
    extras = ["README.md", "LICENSE.txt", "__MACOSX/id0/._0.jpg", "set/.git/a.png", "id0/Thumbs.db"]
    extras += [files[0][:-3] + "txt", "a b/notes.csv", "Zoë/@eaDir/1.jpg"]
    return tree | dict.fromkeys(draw.sample(extras, 3), "some words"), by_id(files)


@pytest.mark.parametrize("seed", range(60))
def test_any_tree_gives_one_set_or_one_refusal_in_every_container(tmp_path, seed):
    tree, truth = drawn_tree(random.Random(seed))
    outcomes = []
    for container in (as_folder, as_zip, as_tars):
        source = container(tmp_path, tree)
        try:
            dataset = open_dataset(source)
        except InputError as error:
            outcomes.append(str(error).replace(str(source), "SET"))
        else:
            assert owners(dataset) == truth
            outcomes.append((names(dataset), identities(dataset), dataset.fingerprint))
    assert outcomes[0] == outcomes[1] == outcomes[2]
