"""decisions.csv: writing its rows, and finding those that a user has changed.

A row's `id` says which image it is and what the row said when it was written. So a row can be told
from an edit, and finds its image, however old the file is.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from recognition.curation.judging.verdicts import Reason
from recognition.curation.merging.catalogue import ImageKey, Sources, short_digest
from recognition.curation.merging.decisions import MOST_WITNESSES, Decisions
from recognition.curation.merging.edits import DROP, KEEP, MOVE, UNDO
from recognition.data.index.names import composed
from recognition.data.text.paths import (
    format_rows,
    from_spreadsheet,
    portable_path,
    spreadsheet_text,
    unescaped,
)
from recognition.data.text.tables import Row, Table, has_number_or_image
from recognition.errors import InputError

HEADER = ("set", "path", "label", "action", "identity", "reason", "score", "id")
# The page's rows end with the identity, so that a typed one can be added.
CHANGES_HEADER = ("id", "set", "path", "label", "action", "identity")
_ACTIONS = (KEEP, MOVE, DROP, UNDO)
_REASONS = {str(reason): reason for reason in Reason}
_ID = re.compile(r"([us])([0-9a-f]{16})([0-9a-f]{8})-([0-2])([0-9a-f])([0-9a-f]{8})([0-9a-f]{4})")


class RowId(NamedTuple):
    image: ImageKey
    action: str
    reason: Reason
    identity: int  # the name's short digest
    path: int  # a part of the path's

    def __str__(self) -> str:
        """It starts with a letter, so that a spreadsheet leaves it alone."""
        image = (
            f"{'u' if self.image.is_unique else 's'}{self.image.content:016x}{self.image.place:08x}"
        )
        said = f"{_ACTIONS.index(self.action)}{self.reason:x}{self.identity:08x}{self.path:04x}"
        return f"{image}-{said}"

    @staticmethod
    def parsed(text: str) -> "RowId | None":
        if not (found := _ID.fullmatch(text.lower())):
            return None
        content, place, action, reason, identity, path = (
            int(part, 16) for part in found.groups()[1:]
        )
        if reason >= len(Reason):
            return None
        image = ImageKey(content, place, is_unique=found[1] == "u")
        return RowId(image, _ACTIONS[action], Reason(reason), identity, path)


def path_digest(path: str) -> int:
    return short_digest(path.strip()) % 2**16


def cells_of(decisions: Decisions, names: Sequence[str], index: int) -> dict[str, str]:
    sources, action = decisions.sources, decisions.action(index)
    path, reason = sources.path(index), Reason(decisions.reason[index])
    name = "" if action == DROP else names[decisions.identity[index]]
    key = decisions.catalogue.key(index)
    return {
        "set": sources.typed[sources.set_of(index)],
        "path": path,
        "label": sources.label(index),
        "action": action,
        "identity": name,
        "reason": str(reason),
        "score": f"{decisions.score[index]:.3f}",
        "id": str(RowId(key, action, reason, short_digest(name), path_digest(path))),
    }


def line_of(cells: dict[str, str], header: Sequence[str]) -> str:
    return format_rows([[spreadsheet_text(cells[column]) for column in header]], ",")


def write_table(decisions: Decisions, path: Path) -> None:
    names = list(decisions.names)
    with path.open("w", encoding="utf-8-sig") as file:  # Excel needs the byte order mark.
        file.write(format_rows([HEADER], ","))
        for index in range(len(decisions.identity)):
            file.write(line_of(cells_of(decisions, names, index), HEADER))


@dataclass
class Change:
    """A row that may be an edit. It has an `id`, or else the position that its path names."""

    row: Row
    cells: dict[str, str]
    id: RowId | None
    index: int | None = None

    @property
    def action(self) -> str:
        return self.cells["action"].lower()

    @property
    def name(self) -> str:
        return composed(self.cells["identity"])

    @property
    def reason(self) -> Reason | None:
        return self.id.reason if self.id else _REASONS.get(self.cells["reason"].lower())


@dataclass
class Changes:
    table: Table
    rows: list[Change] = field(default_factory=list)
    # By a name's short digest, a few images that the file itself has under that name.
    witnesses: dict[int, list[ImageKey]] = field(default_factory=lambda: defaultdict(list))

    def error(self, change: Change, problem: str) -> InputError:
        return self.table.error(change.row, problem)


def read_changes(path: Path, sources: Sources, may_be_stale: bool = False) -> Changes:
    """All that can be checked before any image is read.

    With `may_be_stale`, a row without an id may name an image that has gone, unless it is an edit.
    """
    changes = Changes(table := Table(path, _is_decision, _has_action))
    columns = set(table.header)
    if "action" not in columns or not ({"set", "path"} <= columns or "id" in columns):
        raise InputError(
            f"{path} has no header with decisions right under it. Put this row directly above "
            f"the first decision: {','.join(HEADER)}"
        )
    for change in _rows(table):
        if change.action not in _ACTIONS or (change.action == MOVE and not change.name):
            problem = "the action must be keep, drop, undo, or move with an identity."
            raise changes.error(change, problem)
        if change.cells["id"] and change.id is None:
            problem = "its id is damaged. Copy the row from decisions.csv again."
            raise changes.error(change, problem)
        if (
            (said := change.id) is None
            or said.reason == Reason.EDITED
            or (change.action, short_digest(change.name)) != (said.action, said.identity)
        ):
            changes.rows.append(change)
        elif said.action == KEEP and len(changes.witnesses[said.identity]) < MOST_WITNESSES:
            changes.witnesses[said.identity].append(said.image)
    _find_paths(changes, sources, may_be_stale)
    return changes


def _rows(table: Table) -> Iterator[Change]:
    for row in table:
        given = dict.fromkeys(HEADER, "") | dict(zip(table.header, row.fields, strict=False))
        cells = {key: from_spreadsheet(unescaped(given[key])) for key in HEADER}
        cells["path"] = composed(from_spreadsheet(portable_path(given["path"])))
        yield Change(row, cells, RowId.parsed(cells["id"]))


def _find_paths(changes: Changes, sources: Sources, may_be_stale: bool) -> None:
    """Those of rows without an id, and of rows whose path is not the one that they had."""
    places = [Path(typed).expanduser().resolve() for typed in sources.typed]
    by_set = defaultdict(list)
    for change in changes.rows:
        if change.id is None or change.id.path != path_digest(change.cells["path"]):
            by_set[change.cells["set"]].append(change)
    taken: set[int] = set()
    for name, rows in by_set.items():
        place, found, start = Path(name).expanduser().resolve(), {}, 0
        if place in places:
            part, start = (
                sources.mix.parts[places.index(place)],
                sources.starts[places.index(place)],
            )
            found = part.find_images({change.cells["path"] for change in rows})
        for change in rows:
            path = change.cells["path"]
            indices = [int(start) + position for position in found.get(path, [])]
            if indices and change.id:
                problem = "its path and its id are two images'. Change that image's own row."
                raise changes.error(change, problem)
            if indices:
                # A list can name one file twice.
                label = change.cells["label"]
                change.index = min(indices, key=lambda i: (i in taken, sources.label(i) != label))
                if change.index in taken:
                    problem = "an earlier row names this image too. Delete one of them."
                    raise changes.error(change, problem)
                taken.add(change.index)
            elif not (change.id or (may_be_stale and change.reason != Reason.EDITED)):
                problem = f"{name} has no image {path!r}. Mend the path, or delete the row."
                if place not in places:
                    problem = f"{name!r} is none of this merge's sets: {', '.join(sources.typed)}."
                raise changes.error(change, problem)
    changes.rows = [change for change in changes.rows if change.id or change.index is not None]


def _has_action(fields: Sequence[str]) -> bool:
    return any(field.lower() in _ACTIONS for field in fields)


def _is_decision(fields: Sequence[str]) -> bool:
    return len(fields) > 1 and (_has_action(fields) or has_number_or_image(fields))
