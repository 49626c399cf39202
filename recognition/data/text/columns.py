"""Which column holds what: by the user's word, or by a header that leaves no doubt."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from recognition.errors import InputError

COMPARED_ROWS = 50_000  # Among so many, even the people of a huge, shuffled list repeat.
NAME_THE_LABEL = "Head it 'label', or name it with --label-column (in training, data.label_column)."
_CLEAR = (
    *("identity", "identity_id", "label", "labels", "class", "class_id", "person", "person_id"),
    *("subject", "subject_id", "cls"),
)
_LIKELY = re.compile(r"(identity|person|celeb|celebrity|subject|class|label)_?(id|name)?")
_NO_IDENTITY = re.compile(
    r"age|gender|sex|race|ethnicity|group|emotion|expression|pose|quality|score|split|partition|"
    r"fold|text|caption|prompt|description|(video|clip|track|frame|camera|session)(_?id)?|date|year"
)


@dataclass(frozen=True)
class ListOptions:
    """What the user says of a set's labels. A column is a header, or a number from 1."""

    images: Path | None = None
    path_column: str | None = None
    label_column: str | None = None
    labels_from: str | None = None  # in a tree: a depth of folders, "parent", "files" or a table


def plain_header(name: str) -> str:
    return re.sub(r"[ -]+", "_", name.lower())


def find_column(header: Sequence[str], *names: str) -> int | None:
    """The column whose header is the earliest of `names` that is there."""
    header = list(map(plain_header, header))
    return next((header.index(name) for name in names if name in header), None)


def chosen_column(header: Sequence[str], width: int, choice: str, source: Path) -> int:
    column = find_column(header, plain_header(choice))
    if column is None and re.fullmatch("[0-9]{1,9}", choice) and 1 <= int(choice) <= width:
        column = int(choice) - 1
    if column is None:
        names = f", or one of: {', '.join(header)}" if header else "; it has no header"
        raise InputError(
            f"{source} has no column {choice!r}. Give a number from 1 to {width}{names}."
        )
    return column


def identity_candidates(header: Sequence[str]) -> list[int]:
    """The columns that may hold the identity, the likeliest first."""
    header = list(map(plain_header, header))
    likely = [name for name in header if _LIKELY.fullmatch(name)]
    names = dict.fromkeys([*_CLEAR, "name", *likely, "id"])
    return [header.index(name) for name in names if name in header]


def identity_column(
    header: Sequence[str], image: int, values: Callable[[int], Sequence[object]], source: Path
) -> int | None:
    """None if no header speaks of identities. `values` gives a column's first COMPARED_ROWS."""
    names = list(map(plain_header, header))
    columns = [column for column in identity_candidates(header) if column != image]
    if not columns or len(header) == 2 or names[columns[0]].startswith("identity"):
        return next(iter(columns), None)
    if names[columns[0]] in _CLEAR:
        # People can share a name, so names need not agree with it.
        rivals = [i for i in columns if names[i] != "id" and not names[i].endswith("name")]
    else:
        # An `id` or a `name` that never repeats is the row's own.
        rivals = [i for i in columns if names[i] not in ("id", "name") or _repeats(values(i))]
        rivals = rivals or [i for i in columns if names[i] == "name"]
    if len(rivals) == 1 or len({_grouping(values(column)) for column in rivals}) == 1:
        return rivals[0]
    doubt = (
        f"{' and '.join(repr(header[column]) for column in rivals)} group the images differently"
        if rivals
        else f"{header[columns[0]]!r} differs in every row"
    )
    raise InputError(
        f"{source}: it is unclear which column is the identity, as {doubt}. The columns are "
        f"{', '.join(header)}. {NAME_THE_LABEL}"
    )


def check_identity(
    label: int,
    columns: Sequence[int],
    header: Sequence[str],
    values: Callable[[int], Sequence[object]],
    folders: Sequence[str],
    source: Path,
) -> None:
    """Refuse a guess that its header gainsays, or where another column follows the folders."""
    name = plain_header(header[label]) if header else ""
    if _NO_IDENTITY.fullmatch(name):
        raise InputError(
            f"{source} has no column of identities: {header[label]!r} says something else about "
            f"an image. Add one. {NAME_THE_LABEL}"
        )
    if len(columns) < 2 or name.startswith("identity") or not 1 < len(set(folders)) < len(folders):
        return
    by_folder = _grouping(folders)
    if _grouping(values(label)) == by_folder:
        return
    for rival in identity_candidates(header) if header else columns:
        if rival in columns and _grouping(values(rival)) == by_folder:
            readings = (
                f"{len(set(values(column))):,} people by {column_name(header, column)}"
                for column in (rival, label)
            )
            raise InputError(
                f"{source}: it is unclear which column is the identity. It has {next(readings)}, "
                f"which agrees with the folders, and {next(readings)}, which does not. Give "
                f"--label-column {rival + 1} or {label + 1} (in training, data.label_column)."
            )


def _repeats(values: Sequence[object]) -> bool:
    return len(set(map(str, values))) < len(values)


def _grouping(values: Sequence[object]) -> tuple[int, ...]:
    groups: dict[str, int] = {}
    return tuple(groups.setdefault(str(value), len(groups)) for value in values)


def column_name(header: Sequence[str], column: int) -> str:
    """For `Reading.columns`."""
    name = header[column] if column < len(header) else ""
    return f"column {column + 1}" + (f" ({name})" if name else "")
