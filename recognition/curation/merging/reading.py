"""From a table's changed rows to edits: which image each means, and which person."""

from collections import defaultdict
from functools import cache

from recognition.curation.judging.verdicts import Reason
from recognition.curation.merging.catalogue import ImageKey, Sources, short_digest
from recognition.curation.merging.decisions import MOST_WITNESSES, MOVING, Result
from recognition.curation.merging.edits import DROP, KEEP, MOVE, UNDO, Edit, Edits
from recognition.curation.merging.spreadsheets import (
    could_become,
    has_lost_letters,
    is_same_number,
    is_spoilt,
    may_be_altered,
)
from recognition.curation.merging.table import Change, Changes
from recognition.data.text.tables import whole_number

_STAYING = (Reason.FITS, Reason.JOINED)
_AS_TEXT = "Import the file's columns as text, make your changes again, and save it as CSV UTF-8."


class Reading:
    """`fresh` is what the judge says now, and `last` what the folder's last merge gave."""

    def __init__(
        self, changes: Changes, sources: Sources, fresh: Result, last: Result | None
    ) -> None:
        self._changes, self._sources, self._fresh, self._last = changes, sources, fresh, last
        self._known = {*fresh.names, *(last.names if last else ())}
        self._by_digest = {short_digest(name): name for name in self._known}
        self._look_alikes = cache(self._names_behind)
        self._witnesses = defaultdict(list, changes.witnesses)
        self._has_lost_zeros = False
        for change in changes.rows:
            if change.index is not None and change.action == KEEP and change.reason in _STAYING:
                self._witnesses[short_digest(change.name)].append(fresh.catalogue.key(change.index))
            label, name = change.cells["label"], self._said(change)
            if name and label == change.name != name and is_same_number(name, label):
                self._has_lost_zeros = True

    def add_to(self, edits: Edits) -> None:
        made: dict[ImageKey, Edit] = {}
        for change in self._changes.rows:
            if (edit := self._edit(change, edits)) is None:
                continue
            if made.setdefault(edit.image, edit) != edit:
                problem = "an earlier row names this image too. Delete one of them."
                raise self._changes.error(change, problem)
        for edit in made.values():
            edits.add(edit)

    def _edit(self, change: Change, edits: Edits) -> Edit | None:
        image, action, reason = self._image(change), change.action, self._reason(change)
        is_same_name = self._is_same_name(change)
        earlier = edits.of(image)
        # An edit that this folder lacks comes from another's table.
        is_news = change.reason == Reason.EDITED and not earlier
        if self._is_unchanged(change, is_same_name) and not is_news:
            return None
        if action in (DROP, UNDO):
            return Edit(image, action)
        # A typed row that is given again was written before the image was found in a test set.
        is_informed = change.reason is not None or not earlier
        overrules = reason == Reason.TEST_PERSON and is_informed
        overrules |= bool(earlier and earlier.overrules_against)
        # A move that was changed to keep still shows where the image would have gone.
        if action == KEEP and (is_same_name or not change.name):
            return Edit(image, KEEP, overrules_against=overrules)
        name = self._said(change) if is_same_name else None
        name = name or self._meant(change)
        return Edit(image, MOVE, name, self._images_of(name, image), overrules)

    def _image(self, change: Change) -> ImageKey:
        if change.id:
            return change.id.image
        assert change.index is not None
        if whole_number(change.cells["path"]) is not None:
            self._check_number_holds(change, change.index)
        return self._fresh.catalogue.key(change.index)

    def _check_number_holds(self, change: Change, index: int) -> None:
        """Packing a set again gives its records other numbers."""
        source = self._sources.mix.parts[self._sources.set_of(index)].source
        label, true_label = change.cells["label"], self._sources.label(index)
        is_other_label = label not in ("", true_label) and not could_become(true_label, label)
        if is_other_label or self._fresh.sets[source] is None:
            raise self._changes.error(
                change,
                f"{change.cells['set']} has changed, so that number may now be another image's. "
                "Restore the set, or use rows that have an id, from a new decisions.csv.",
            )

    def _seen(self, change: Change) -> tuple[Result, int]:
        """For a row without an id: the result that the user will have seen, and its place there."""
        assert change.index is not None
        if self._last:
            for index in self._last.catalogue.find(self._fresh.catalogue.key(change.index)):
                return self._last, index
        return self._fresh, change.index

    def _said(self, change: Change) -> str | None:
        """The identity that the row had when it was written, if that is known."""
        if change.id:
            return self._by_digest.get(change.id.identity)
        result, index = self._seen(change)
        return result.name_of(index)

    def _reason(self, change: Change) -> Reason:
        if change.reason is not None:
            return change.reason
        result, index = self._seen(change)
        return Reason(result.reason[index])

    def _is_unchanged(self, change: Change, is_same_name: bool) -> bool:
        if change.id:
            return change.action == change.id.action and (is_same_name or change.action == DROP)
        if change.reason is None:  # A row that was typed by hand.
            return False
        if change.reason == Reason.EDITED:
            return (
                change.action == DROP
                if not self._said(change)
                else is_same_name and change.action != DROP
            )
        said = KEEP if change.reason in _STAYING else MOVE if change.reason in MOVING else DROP
        # Without a name of its own, a row that kept an image says no more than a new judgement.
        return change.action == said and (said == DROP or is_same_name or not self._said(change))

    def _is_same_name(self, change: Change) -> bool:
        """Whether the identity is as it was written, but for what a spreadsheet has done to it."""
        name, cell = self._said(change), change.name
        if change.id and short_digest(cell) == change.id.identity:
            return True
        if not change.id and change.reason is None and change.action == KEEP and cell:
            return False  # Typed by hand, it names a person and not the image's label.
        if not name or not could_become(name, cell) or change.action == DROP:
            return name == cell
        is_new_move = change.action == MOVE and change.reason not in (*MOVING, Reason.EDITED)
        if is_new_move:
            return False
        if is_same_number(name, cell) and (cell not in self._known or self._has_lost_zeros):
            return True
        if cell == change.cells["label"] and not (has_lost_letters(name, cell) or is_spoilt(cell)):
            return True  # The label was the same text, and has fared alike.
        raise self._changes.error(
            change,
            f"a spreadsheet may have turned {name!r} into {cell!r}, which would join people. "
            f"{_AS_TEXT} If you meant that change, set the action to move.",
        )

    def _meant(self, change: Change) -> str:
        cell = change.name
        if cell in self._known and not self._has_lost_zeros:
            return cell
        others = self._look_alikes(cell)
        if len(others) == 1 and cell not in self._known and is_same_number(others[0], cell):
            return others[0]
        if others or is_spoilt(cell):
            former = " or ".join(map(repr, others[:3])) or "another name"
            raise self._changes.error(
                change,
                f"a spreadsheet may have rounded or changed {former} into {cell!r}, which would "
                f"join people. {_AS_TEXT}",
            )
        return cell

    def _names_behind(self, cell: str) -> list[str]:
        if not may_be_altered(cell):
            return []
        return sorted(name for name in self._known if could_become(name, cell))

    def _images_of(self, name: str, but: ImageKey) -> tuple[ImageKey, ...]:
        """As the file itself has that person, or else the merge that the user will have seen."""
        in_file = tuple(self._witnesses[short_digest(name)][:MOST_WITNESSES])
        seen = self._last or self._fresh
        found = in_file or seen.images_of(name)
        return tuple(key for key in found if key != but) or found
