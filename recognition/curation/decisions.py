"""What becomes of each image in a merge, and decisions.csv, in which a user can change that."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from recognition.curation.judge import Judgement, Reason
from recognition.data.index.names import composed
from recognition.data.text.paths import (
    format_rows,
    from_spreadsheet,
    portable_path,
    spreadsheet_text,
    unescaped,
)
from recognition.data.text.tables import Row, Table, has_number_or_image
from recognition.data.views import MixedDataset
from recognition.errors import InputError

HEADER = ("set", "path", "label", "action", "identity", "reason", "score")
DROPPED, _UNDECIDED, _AS_ITS_LABEL = -1, -2, -3
MOVING = (Reason.TWO_PEOPLE, Reason.WRONG_LABEL)
_KEEPING = (Reason.FITS, Reason.JOINED, *MOVING)
_ACTIONS = ("keep", "move", "drop")
_REASONS = {str(reason): reason for reason in Reason}
_ROUNDED_NUMBER = re.compile(r"[0-9]([.,][0-9]+)?E\+[0-9]+")


class Decisions:
    """`typed` has the sets of `mix` as the user named them."""

    def __init__(self, mix: MixedDataset, typed: Sequence[str]) -> None:
        self.mix, self._typed = mix, typed
        self.starts = np.cumsum([0, *map(len, mix.parts)])
        self.names: dict[str, int] = {}  # the identities' numbers
        self.identity = np.full(len(mix), _UNDECIDED, np.int32)
        self.is_moved, self.is_edited = np.zeros(len(mix), bool), False
        self.reason, self.score = np.zeros(len(mix), np.int8), np.zeros(len(mix), np.float32)

    @property
    def is_complete(self) -> bool:
        return _UNDECIDED not in self.identity

    def label_name(self, index: int) -> str:
        return self.mix.class_names[int(self.mix.labels[index])].partition(":")[2]

    def fill(self, judged: Judgement) -> None:
        """Decide the images that no file has. A person takes the name of its largest label."""
        is_moved, (kept,) = np.isin(judged.reason, MOVING), np.nonzero(judged.person >= 0)
        sizes = np.bincount(self.mix.labels)[self.mix.labels[kept]]
        kept = kept[np.lexsort((-sizes, is_moved[kept]))]
        numbers = np.full(judged.person.max() + 2, DROPPED)
        taken: set[str] = set()
        for index in kept[np.sort(np.unique(judged.person[kept], return_index=True)[1])].tolist():
            taken.add(name := _free_name(composed(self.label_name(index)), taken))
            numbers[judged.person[index]] = self._number(name)
        is_open = self.identity == _UNDECIDED
        self.identity[is_open] = numbers[judged.person[is_open]]
        self.is_moved[is_open], self.reason[is_open] = is_moved[is_open], judged.reason[is_open]
        self.score[is_open] = judged.score[is_open]

    def settle(self) -> None:
        """Give an image that is to go by its label the identity that most of that label has."""
        labels, (waiting,) = self.mix.labels, np.nonzero(self.identity == _AS_ITS_LABEL)
        is_evidence = np.isin(labels, labels[waiting]) & (self.identity >= 0) & ~self.is_moved
        counts = Counter(zip(labels[is_evidence], self.identity[is_evidence], strict=True))
        homes = dict(pair for pair, _ in reversed(counts.most_common()))
        for index in waiting.tolist():
            if labels[index] not in homes:
                name = _free_name(composed(self.label_name(index)), self.names)
                homes[labels[index]] = self._number(name)
            self.identity[index] = homes[labels[index]]

    def line(self, index: int, action: str, identity: str, *more: str) -> str:
        number = int(self.starts.searchsorted(index, "right")) - 1
        path = self.mix.parts[number].image_name(index - int(self.starts[number]))
        cells = self._typed[number], path, self.label_name(index), action, identity, *more
        return format_rows([list(map(spreadsheet_text, cells))], ",")

    def write(self, path: Path) -> None:
        names = [*self.names, ""]
        with path.open("w", encoding="utf-8-sig") as file:  # Excel needs the byte order mark.
            file.write(format_rows([HEADER], ","))
            for index, number in enumerate(self.identity.data):
                action = "drop" if number == DROPPED else _ACTIONS[int(self.is_moved[index])]
                why = str(Reason(self.reason[index])), f"{self.score[index]:.3f}"
                file.write(self.line(index, action, names[number], *why))

    def read(self, path: Path, may_be_stale: bool = False) -> int:
        """Its rows replace earlier ones. Returns how many named no image, where they may."""
        table, self.is_edited = Table(path, _is_decision, _has_action), True
        if not {"set", "path", "action"} <= set(table.header):
            raise InputError(f"{path} has no header. Put this above its rows: {','.join(HEADER)}")
        paths, sets = defaultdict(set), {}
        for row, cells in _cells(table):
            if cells["set"] not in sets:
                sets[cells["set"]] = self._set_named(cells["set"], table, row)
            paths[sets[cells["set"]]].add(cells["path"])
        found = {number: self.mix.parts[number].find_images(paths[number]) for number in paths}
        is_read, stale = np.zeros(len(self.mix), bool), 0
        for row, cells in _cells(table):
            number = sets[cells["set"]]
            places = self.starts[number] + np.array(found[number].get(cells["path"], []), int)
            # A list can name one file twice.
            places = sorted(
                places, key=lambda i: (is_read[i], self.label_name(i) != cells["label"])
            )
            if not places and may_be_stale:
                stale += 1
            elif not places:
                problem = f"{cells['set']} has no image {cells['path']!r}."
                raise table.error(row, f"{problem} Mend the path, or delete the row.")
            elif is_read[places[0]]:
                raise table.error(row, "an earlier row names this image too. Delete one of them.")
            else:
                is_read[places[0]] = True
                self._take(places[0], cells, table, row)
        return stale

    def _set_named(self, name: str, table: Table, row: Row) -> int:
        places = [Path(typed).expanduser().resolve() for typed in (*self._typed, name)]
        if places[-1] not in places[:-1]:
            raise table.error(
                row, f"{name!r} is none of this merge's sets: {', '.join(self._typed)}."
            )
        return places.index(places[-1])

    def _take(self, index: int, cells: dict[str, str], table: Table, row: Row) -> None:
        action, name = cells["action"].lower(), composed(cells["identity"])
        reason = _REASONS.get(cells["reason"].lower(), Reason.EDITED)
        if action not in _ACTIONS or (action == "move" and not name):
            raise table.error(row, "the action must be keep, drop, or move with an identity.")
        if _ROUNDED_NUMBER.fullmatch(name):
            problem = "a spreadsheet has rounded this identity, which may join several people."
            raise table.error(row, f"{problem} Import that column as text.")
        # A move that was changed to keep still shows where the image would have gone.
        goes_home = action == "keep" and (not name or reason in MOVING)
        number = DROPPED if action == "drop" else _AS_ITS_LABEL if goes_home else self._number(name)
        is_changed = self.identity[index] not in (_UNDECIDED, number)
        if is_changed or goes_home or (action == "drop") == (reason in _KEEPING):
            reason = Reason.EDITED
        self.identity[index], self.reason[index] = number, reason
        self.is_moved[index], self.score[index] = action == "move", 1
        if reason != Reason.EDITED:
            with suppress(ValueError):
                self.score[index] = float(cells["score"].replace(",", "."))

    def _number(self, name: str) -> int:
        return self.names.setdefault(name, len(self.names))


def _has_action(fields: Sequence[str]) -> bool:
    return any(field.lower() in _ACTIONS for field in fields)


def _is_decision(fields: Sequence[str]) -> bool:
    return len(fields) > 2 and (_has_action(fields) or has_number_or_image(fields))


def _cells(table: Table) -> Iterator[tuple[Row, dict[str, str]]]:
    for row in table:
        cells = dict.fromkeys(HEADER, "") | dict(zip(table.header, row.fields, strict=False))
        path = composed(from_spreadsheet(portable_path(cells["path"])))
        yield row, {key: from_spreadsheet(unescaped(cells[key])) for key in HEADER} | {"path": path}


def _free_name(name: str, taken: Container[str]) -> str:
    others = (f"{name} ({number})" for number in itertools.count(2))
    return next(found for found in itertools.chain([name], others) if found not in taken)
