"""CFP's protocol: numbered lists of images, and folds of pairs of those numbers."""

from collections.abc import Iterator
from pathlib import Path

from recognition.data.text.fields import portable_path
from recognition.data.text.tables import Table, whole_number
from recognition.errors import InputError


def cfp_pairs(split: Path) -> Iterator[tuple[str, str, bool, int]]:
    """Each pair's images, whether it is genuine, and its line."""
    if split.name.upper() not in ("FF", "FP"):
        raise InputError(f"{split} must be named FF or FP, which says what its numbers refer to.")
    protocol = split.parent.parent
    frontal = _images(protocol / "Pair_list_F.txt")
    other = _images(protocol / "Pair_list_P.txt") if split.name.upper() == "FP" else frontal
    for fold in sorted(split.glob("[0-9][0-9]")):
        for file, same in (("same.txt", True), ("diff.txt", False)):
            table = _table(fold / file)
            for row in table:
                numbers = [whole_number(field) for field in row.fields]
                if len(numbers) != 2 or numbers[0] not in frontal or numbers[1] not in other:
                    raise table.error(row, f"expected two numbers from the lists in {protocol}.")
                yield frontal[numbers[0]], other[numbers[1]], same, row.line


def _table(path: Path) -> Table:
    table = Table(path)
    if not table.sample:
        raise InputError(f"{path} holds no entries. Copy CFP's protocol folder again.")
    return table


def _images(path: Path) -> dict[int | None, str]:
    table = _table(path)
    images: dict[int | None, str] = {}
    for row in table:
        number = whole_number(row.fields[0])
        if len(row.fields) != 2 or number is None or number in images:
            raise table.error(row, "expected a new number and the path of an image.")
        images[number] = portable_path(row.fields[1])
    return images
