"""Text lists of verification pairs, in the layouts of LFW, RFW, CALFW, SLLFW, CFP and others."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from recognition.data.images import has_image_suffix
from recognition.data.index.names import composed, spelling_doubt
from recognition.data.text.columns import column_name, find_column
from recognition.data.text.paths import Places, leading_path, portable_path
from recognition.data.text.tables import Row, Table, is_number, whole_number
from recognition.errors import InputError

logger = logging.getLogger(__name__)
_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "same", "genuine", "match"), True),
    **dict.fromkeys(("false", "no", "n", "different", "diff", "impostor", "mismatch"), False),
}
_LABEL_COLUMNS = ("same", "issame", "is_same", "same_person", "label", "match", "genuine")
_GROUP_COLUMNS = ("group", "race", "ethnicity", "gender", "subset")
_LAYOUTS = "`name i j`, `name1 i name2 j`, or `path1 path2 label`."
_MOST_TWO_LINE_PAIRS = 100_000  # A longer list of that layout is taken for a training list.


class ListedPair(NamedTuple):
    first: str
    second: str
    same: bool
    group: str | None
    line: int


def read_pair_list(
    path: Path, images: Path | None = None
) -> tuple[list[ListedPair], dict[str, Any] | None]:
    """The pairs in the order of the file, and how that was read. CFP's `path` is a folder."""
    if path.is_dir():
        return list(_cfp_pairs(path)), None
    table = _open_table(path, images, warns=True)
    first = table.sample[0].fields if table.sample else []
    count = sum(map(has_image_suffix, first))
    pairs = list((_lfw_pairs, _two_line_pairs, _one_line_pairs)[min(count, 2)](table))
    if not pairs:
        raise InputError(f"{path} holds no pairs. Each line must be {_LAYOUTS}")
    if len(first) == 1 == count:
        _check_balance(pairs, path)
    if doubt := spelling_doubt(sorted({pair.group for pair in pairs if pair.group})):
        logger.warning(f"Check the groups in {path}: {doubt}.")
    return pairs, table.report()


def _open_table(path: Path, images: Path | None, warns: bool) -> Table:
    places = Places(path, images)

    def names_image(fields: Sequence[str]) -> bool:
        shot = whole_number(fields[1]) if len(fields) in (3, 4) else None
        return places.holds(leading_path(fields) if shot is None else _lfw_path(fields[0], shot))

    return Table(path, _is_entry, names_image, warns)


def _lfw_path(person: str, shot: int | None) -> str:
    return f"{person}/{person}_{shot:04d}.jpg"


def _rows(table: Table, label: int | None = None) -> Iterator[Row]:
    """Without the headers of lists that were joined on, if those keep `label` in its column."""
    for row in table:
        words = not any(re.search(r"^[^a-zA-Z]*$|[./\\]", field) for field in row.fields)
        named = find_column(row.fields, *_LABEL_COLUMNS) if words else None
        if named is not None and label not in (None, named):
            raise table.error(row, "this header orders the columns otherwise than the rows above.")
        if named is not None or (words and row.fields[0].lower() in ("name", "name1", "path")):
            table.skipped["header"] += 1
        else:
            yield row


def _is_entry(fields: Sequence[str]) -> bool:
    """Whether a row has an image, or the shape of one of LFW's rows."""
    if any(map(has_image_suffix, fields)):
        return True
    shape = "".join("9" if is_number(field) else "a" for field in fields)
    if len(fields) <= 2:
        return shape in ("9", "99")
    # Columns may be in any order, or have remarks after them. A title is mostly words.
    has_few_words = len(fields) <= 6 and not any(" " in field for field in fields[:1])
    return (
        shape == "a9a"
        or shape.startswith(("a99", "a9a9"))
        or (has_few_words and shape.count("9") > 1)
    )


def looks_like_pair_list(path: Path, images: Path | None = None) -> bool:
    """Whether a list holds pairs rather than an image and its identity on each line."""
    table = _open_table(path, images, warns=False)
    rows = [row.fields for row in table.sample]
    rows = list(filter(_is_entry, rows)) or rows  # A joined list may end in a header.
    if not rows:
        return False
    count = sum(map(has_image_suffix, rows[-1]))
    if count != 1:
        return count == 2 or not any("/" in field for field in rows[-1])
    # SLLFW and CALFW are laid out as training lists are, but half of their pairs are genuine.
    try:
        pairs = list(islice(_two_line_pairs(table, largest_label=10), _MOST_TWO_LINE_PAIRS))
    except InputError:
        return False
    if not _is_balanced(pairs) or len(pairs) == _MOST_TWO_LINE_PAIRS:
        return False
    return (len(pairs) >= 20 or images is not None) if rows[-1][1:] else not _is_by_person(pairs)


def _is_balanced(pairs: Sequence[ListedPair]) -> bool:
    return 2 * sum(pair.same for pair in pairs) == len(pairs)


def _is_by_person(pairs: Sequence[ListedPair]) -> bool:
    """Whether each image stands once and each folder in one run, as in a training list."""
    names = [name for pair in pairs for name in (pair.first, pair.second)]
    runs = [folder for folder, _ in groupby(map(_folder, names))]
    return len(set(names)) == len(names) and len(set(runs)) == len(runs)


def _check_balance(pairs: Sequence[ListedPair], path: Path) -> None:
    if _is_balanced(pairs):
        return
    doubt = (
        f"{path} has no labels, so each two lines are taken for a pair, but "
        f"{sum(pair.same for pair in pairs):,} of the {len(pairs):,} pairs are genuine, not half. "
        "If it is a list of images, draw pairs from it: `recognition data pairs SET OUT`."
    )
    if len(pairs) >= 10 and _is_by_person(pairs):
        raise InputError(doubt)
    logger.warning(doubt)


def _folder(path: str) -> str:
    return composed(path.rpartition("/")[0])


def _same(table: Table, row: Row, label: str) -> bool:
    number = whole_number(label)
    if number in (1, 0, -1):
        return number == 1
    if label.lower() not in _WORDS:
        raise table.error(row, "the label must be 1 (same person), or 0 or -1 (different people).")
    return _WORDS[label.lower()]


def _lfw_pairs(table: Table) -> Iterator[ListedPair]:
    table.columns = {"pairs": "`name i j` or `name1 i name2 j`"}
    header, promised, count = None, 0, 0

    def check_count() -> None:
        if header is not None and promised != count:
            raise table.error(
                header,
                f"this header promises {promised:,} pairs, but {count:,} follow. Copy the list "
                "again, or delete the header.",
            )

    columns = _kaggle_columns(table.header)
    for row in _rows(table):
        fields = row.fields
        if columns:
            fields = [fields[i] for i in columns if i < len(fields) and fields[i]]
            is_genuine = len(fields) == 4 and is_number(fields[2]) and not is_number(fields[0])
            fields = fields[:3] if is_genuine else fields  # The unnamed column numbers the rows.
        fields = _without_remark(fields)
        numbers = [whole_number(field) for field in fields]
        if len(fields) <= 2 and None not in numbers:
            check_count()
            promised = 2 * (numbers[-1] or 0) * ((numbers[0] or 0) if len(fields) == 2 else 1)
            header, count = row, 0
            table.skipped["header"] += 1
            continue
        if len(fields) == 3:
            people, shots = (fields[0], fields[0]), (numbers[1], numbers[2])
        elif len(fields) == 4:
            people, shots = (fields[0], fields[2]), (numbers[1], numbers[3])
        if len(fields) not in (3, 4) or None in shots or not all(people):
            raise table.error(row, f"expected {_LAYOUTS}")
        first, second = map(_lfw_path, people, shots)
        count += 1
        yield ListedPair(first, second, len(fields) == 3, None, row.line)
    check_count()


def _kaggle_columns(header: Sequence[str]) -> list[int]:
    """In the order of LFW's rows, if the header names them. Kaggle leaves the fourth unnamed."""
    names = [re.sub(r"[ _.]", "", name) for name in header]
    if not {"imagenum1", "imagenum2"} <= set(names):
        return []
    first, second = names.index("imagenum1"), names.index("imagenum2")
    people = [i for i, name in enumerate(names) if re.fullmatch("name[0-9]?", name)]
    if len({names[i] for i in people}) > 1:
        people.sort(key=names.__getitem__)
    elif second < first:
        people.reverse()
    unnamed = [i for i, name in enumerate([*names, ""]) if not name or name.startswith("unnamed")]
    if len(people) == 1:  # An impostor's row then has its second name under imagenum2.
        return [people[0], first, second, unnamed[-2 if len(unnamed) > 1 else 0]]
    return [people[0], first, people[1], second] if people else []


def _without_remark(fields: list[str]) -> list[str]:
    shape = "".join("9" if is_number(field) else "a" for field in fields)
    if shape.startswith("a99a"):
        return fields[:3]
    return fields[:4] if shape.startswith("a9a9") else fields


def _two_line_pairs(table: Table, largest_label: float = float("inf")) -> Iterator[ListedPair]:
    """Each line is an image and a label, or `person/file` alone."""
    has_labels = len(table.sample[0].fields) > 1
    has_remarks = len(table.header) > 2 and find_column(table.header, *_LABEL_COLUMNS) in (0, 1)
    source = "beside each image" if has_labels else "whether the folders are equal"
    table.columns = {"pairs": "two lines each", "label": source}

    def entry(row: Row) -> tuple[str, str]:
        fields = row.fields[:2] if has_remarks else row.fields
        name, *labels = fields[::-1] if has_image_suffix(fields[-1]) else fields
        path = portable_path(name)
        if len(labels) != has_labels or not has_image_suffix(path) or not (labels or _folder(path)):
            expected = "an image and a label" if has_labels else "person/file"
            raise table.error(row, f"expected {expected}; two such lines make a pair.")
        return path, labels[0] if labels else _folder(path)

    rows = _rows(table)
    for row in rows:
        if (partner := next(rows, None)) is None:
            raise table.error(row, "this image has no partner on a next line.")
        (first, label), (second, partner_label) = entry(row), entry(partner)
        same = label == partner_label
        if has_labels:
            if not same:
                raise table.error(partner, f"the label differs from that on line {row.line}.")
            fold = whole_number(label) or 0  # CALFW numbers its genuine pairs so.
            same = 0 < fold <= largest_label or _same(table, row, label)
        yield ListedPair(first, second, same, None, row.line)


def _one_line_pairs(table: Table) -> Iterator[ListedPair]:
    first_row = max(table.sample, key=lambda row: min(len(row.fields), 4))  # one with its group
    width = len(first_row.fields)
    images = [i for i, field in enumerate(first_row.fields) if has_image_suffix(field)]
    others = [i for i in range(width) if i not in images]
    has_header = len(table.header) >= width
    has_remarks = _ends_in_remarks(table)
    if has_remarks:
        width, others = 3, [i for i in others if i < 3]
    label = find_column(table.header, *_LABEL_COLUMNS) if has_header and not has_remarks else None
    if label is not None:
        group = find_column(table.header, *_GROUP_COLUMNS)
        width = len(table.header)
    else:
        flags = [i for i in others if _holds_labels(table.sample, i)]
        label = flags[0] if flags else next(iter(others), None)
        group = next((i for i in others if i != label), None)
        if len(others) > 2 or len(flags) > 1:
            raise table.error(
                first_row,
                "it is unclear which column is the label. Add a header that names it 'same', "
                "and put paths that hold spaces in quotes.",
            )
        if group is not None and group != width - 1 and is_number(first_row.fields[group]):
            group = None  # a row number
    if len(images) != 2 or label is None:
        raise table.error(first_row, "expected two images and a label.")
    header = table.header if has_header else []
    columns = {"first": images[0], "second": images[1], "label": label, "group": group}
    table.columns = {k: column_name(header, i) for k, i in columns.items() if i is not None}
    for row in _rows(table, label):
        fields = row.fields[:3] if has_remarks else row.fields
        if (has_header or group == width - 1) and label < len(fields):
            fields = fields + [""] * (width - len(fields))  # groups and remarks may be empty
        if len(fields) != width or not all(has_image_suffix(fields[i]) for i in images):
            raise table.error(row, f"expected {width} columns like the lines above it.")
        first, second = (portable_path(fields[i]) for i in images)
        name = None if group is None else composed(fields[group])
        yield ListedPair(first, second, _same(table, row, fields[label]), name, row.line)


def _ends_in_remarks(table: Table) -> bool:
    """Whether two images and a label are followed by free text, which a group's name is not."""
    rows = table.sample
    if find_column(table.header, *_GROUP_COLUMNS) is not None:
        return False
    if any(sum(map(has_image_suffix, row.fields[:3])) != 2 for row in rows):
        return False
    endings = [row.fields[3:] for row in rows if len(row.fields) > 3]
    has_words = any(len(end) > 1 and not is_number(end[0]) for end in endings)
    has_label = any(_holds_labels(rows, column) for column in range(3))
    return has_label and has_words and (table.separator == " " or not table.header)


def _holds_labels(rows: list[Row], column: int) -> bool:
    values = {row.fields[column].lower() for row in rows if column < len(row.fields)}
    return all(value in _WORDS or whole_number(value) in (1, 0, -1) for value in values)


def is_cfp_split(path: Path) -> bool:
    return (path / "01" / "same.txt").is_file()


def _cfp_pairs(split: Path) -> Iterator[ListedPair]:
    if split.name.upper() not in ("FF", "FP"):
        raise InputError(f"{split} must be named FF or FP, which says what its numbers refer to.")
    protocol = split.parent.parent
    frontal = _cfp_images(protocol / "Pair_list_F.txt")
    other = _cfp_images(protocol / "Pair_list_P.txt") if split.name.upper() == "FP" else frontal
    for fold in sorted(split.glob("[0-9][0-9]")):
        for file, same in (("same.txt", True), ("diff.txt", False)):
            table = _cfp_table(fold / file)
            for row in table:
                numbers = [whole_number(field) for field in row.fields]
                if len(numbers) != 2 or numbers[0] not in frontal or numbers[1] not in other:
                    raise table.error(row, f"expected two numbers from the lists in {protocol}.")
                yield ListedPair(frontal[numbers[0]], other[numbers[1]], same, None, row.line)


def _cfp_table(path: Path) -> Table:
    table = Table(path)
    if not table.sample:
        raise InputError(f"{path} holds no entries. Copy CFP's protocol folder again.")
    return table


def _cfp_images(path: Path) -> dict[int | None, str]:
    table = _cfp_table(path)
    images: dict[int | None, str] = {}
    for row in table:
        number = whole_number(row.fields[0])
        if len(row.fields) != 2 or number is None or number in images:
            raise table.error(row, "expected a new number and the path of an image.")
        images[number] = portable_path(row.fields[1])
    return images
