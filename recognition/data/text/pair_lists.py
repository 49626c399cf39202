"""Text lists of verification pairs, in the layouts of LFW, RFW, CALFW, CPLFW, CFP and others."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from recognition.data.images import is_image_name
from recognition.data.index.names import composed, spelling_doubt
from recognition.data.text.tables import Row, Table, is_number, portable_path, whole_number
from recognition.errors import InputError

logger = logging.getLogger(__name__)
_WORDS = {
    **dict.fromkeys(("true", "yes", "y", "same", "genuine", "match"), True),
    **dict.fromkeys(("false", "no", "n", "different", "diff", "impostor", "mismatch"), False),
}
_LABEL_COLUMNS = ("same", "issame", "is_same", "same_person", "label", "match", "genuine")
_GROUP_COLUMNS = ("group", "race", "ethnicity", "gender", "subset")


class ListedPair(NamedTuple):
    first: str
    second: str
    same: bool
    group: str | None
    line: int


def read_pair_list(path: Path) -> list[ListedPair]:
    """The pairs in the order of the file. `path` is a list, or CFP's folder Split/FF or FP."""
    if path.is_dir():
        pairs = list(_cfp_pairs(path))
    else:
        table = Table(path, _is_entry)
        images = sum(map(is_image_name, table.sample[0].fields)) if table.sample else 0
        pairs = list((_lfw_pairs, _two_line_pairs, _one_line_pairs)[min(images, 2)](table))
    if not pairs:
        raise InputError(f"{path} holds no pairs. Write `path1 path2 label` on each line.")
    if doubt := spelling_doubt(sorted({pair.group for pair in pairs if pair.group})):
        logger.warning(f"Check the groups in {path}: {doubt}.")
    return pairs


def _is_entry(fields: Sequence[str]) -> bool:
    """Whether a row has an image, or the shape of one of LFW's rows."""
    if any(map(is_image_name, fields)):
        return True
    shape = "".join("9" if is_number(field) else "a" for field in fields)
    return shape in ("9", "99", "a99", "999", "a9a9", "9999", "a9a", "a999", "99a9")


def looks_like_pair_list(path: Path) -> bool:
    """Whether a list holds pairs rather than an image and its identity on each line."""
    table = Table(path, _is_entry)
    if not table.sample:
        return False
    images = sum(map(is_image_name, table.sample[-1].fields))
    if images != 1:
        return images == 2 or not any("/" in field for field in table.sample[-1].fields)
    # CALFW's layout is also that of a training list, but half of its labels are 0.
    same = []
    try:
        for pair in _two_line_pairs(table, largest_label=10):
            same.append(pair.same)
    except InputError:
        return False
    return len(same) >= 20 and 2 * sum(same) == len(same)


def _same(table: Table, row: Row, label: str) -> bool:
    number = whole_number(label)
    if number in (1, 0, -1):
        return number == 1
    if label.lower() not in _WORDS:
        raise table.error(row, "the label must be 1 (same person), or 0 or -1 (different people).")
    return _WORDS[label.lower()]


def _lfw_pairs(table: Table) -> Iterator[ListedPair]:
    promised, count = None, 0
    for position, row in enumerate(table):
        fields = row.fields
        numbers = [whole_number(field) for field in fields]
        if position == 0 and len(fields) <= 2 and None not in numbers:
            promised = 2 * (numbers[-1] or 0) * ((numbers[0] or 0) if len(fields) == 2 else 1)
            continue
        if len(fields) == 3:
            people, shots = (fields[0], fields[0]), (numbers[1], numbers[2])
        elif len(fields) == 4:
            people, shots = (fields[0], fields[2]), (numbers[1], numbers[3])
        if len(fields) not in (3, 4) or None in shots or not all(people):
            raise table.error(
                row, "expected `name i j`, `name1 i name2 j`, or two image files and a label."
            )
        first, second = (f"{a}/{a}_{i:04d}.jpg" for a, i in zip(people, shots, strict=True))
        count += 1
        yield ListedPair(first, second, len(fields) == 3, None, row.line)
    if promised not in (None, count):
        raise table.error(
            table.sample[0],
            f"this header promises {promised:,} pairs, but {count:,} follow. Copy the list again, "
            "or delete the header.",
        )


def _two_line_pairs(table: Table, largest_label: float = float("inf")) -> Iterator[ListedPair]:
    def entry(row: Row) -> tuple[str, bool]:
        fields = row.fields[::-1] if is_image_name(row.fields[-1]) else row.fields
        if len(fields) != 2 or not is_image_name(fields[0]):
            raise table.error(row, "expected an image and a label; two such lines make a pair.")
        number = whole_number(fields[1])  # CALFW numbers its genuine pairs by fold.
        same = number is not None and 0 < number <= largest_label
        return portable_path(fields[0]), same or _same(table, row, fields[1])

    rows = iter(table)
    for row in rows:
        first, same = entry(row)
        partner = next(rows, None)
        if partner is None:
            raise table.error(row, "this image has no partner on a next line.")
        second, partner_same = entry(partner)
        labels = ({f for f in r.fields if not is_image_name(f)} for r in (row, partner))
        if same != partner_same or next(labels) != next(labels):
            raise table.error(
                partner, f"the label differs from that on line {row.line}, the pair's first half."
            )
        yield ListedPair(first, second, same, None, row.line)


def _one_line_pairs(table: Table) -> Iterator[ListedPair]:
    first_row = table.sample[0]
    width = len(first_row.fields)
    images = [i for i, field in enumerate(first_row.fields) if is_image_name(field)]
    others = [i for i in range(width) if i not in images]
    has_header = len(table.header) >= width
    label = table.column(*_LABEL_COLUMNS) if has_header else None
    if label is not None:
        group = table.column(*_GROUP_COLUMNS)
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
    for row in table:
        fields = row.fields
        if has_header and max(label, group or 0) < len(fields):
            fields = fields + [""] * (width - len(fields))  # remarks may be empty
        if len(fields) != width or not all(is_image_name(fields[i]) for i in images):
            raise table.error(row, f"expected {width} columns like the lines above it.")
        first, second = (portable_path(fields[i]) for i in images)
        name = None if group is None else composed(fields[group])
        yield ListedPair(first, second, _same(table, row, fields[label]), name, row.line)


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
