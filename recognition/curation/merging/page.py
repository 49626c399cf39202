"""A merge's review page: its closest calls, each with the rows that would change it."""

import itertools
from collections.abc import Iterator

import numpy as np

from recognition.curation.judging.verdicts import Judgement, Reason
from recognition.curation.merging.decisions import Decisions
from recognition.curation.merging.edits import DROP, KEEP, MOVE, UNDO
from recognition.curation.merging.table import CHANGES_HEADER, cells_of, line_of
from recognition.curation.review import MOST_ENTRIES, Entry, Section, Shown, Ticks, review_page
from recognition.data.views import FacesInPhotos
from recognition.inference.neighbours import members_of

_PICTURES = 5
_WORTH_A_LOOK = 0.1  # the highest score of a label that stays as it is
_MOST_SUGGESTED_NAMES = 20_000


def merge_page(decisions: Decisions, judged: Judgement, landmarks: np.ndarray | None) -> str:
    reason, entries = decisions.reason, _Entries(decisions, judged, landmarks)
    is_call = (reason != Reason.FITS) | (decisions.score < _WORTH_A_LOOK)
    is_call &= ~np.isin(reason, (Reason.COPY, Reason.UNREADABLE, Reason.EDITED))
    sections = [
        Section(title, explanation, list(itertools.islice(entries.of(is_chosen), most)))
        for title, explanation, is_chosen, most in (
            ("The closest calls", "The most doubtful come first.", is_call, MOST_ENTRIES),
            ("Copies", "The least alike come first.", reason == Reason.COPY, MOST_ENTRIES // 4),
            ("Your edits", "They stay until you undo them.", reason == Reason.EDITED, MOST_ENTRIES),
        )
    ]
    ticks = Ticks(
        "changes.csv",
        f"\ufeff{','.join(CHANGES_HEADER)}\n",
        "Tick what should be otherwise, or type under a face whose it is. Then run the merge again "
        "with --decisions changes.csv.",
        names=entries.names[:_MOST_SUGGESTED_NAMES],
    )
    return review_page(f"The merge of {decisions.sources.mix.source}", sections, ticks)


class _Entries:
    def __init__(
        self, decisions: Decisions, judged: Judgement, landmarks: np.ndarray | None
    ) -> None:
        self._decisions, self._rivals, self._mix = decisions, judged.rival, decisions.sources.mix
        self._faces = None if landmarks is None else FacesInPhotos(self._mix, landmarks)
        self._of_label = members_of(self._mix.labels)
        self._of_identity = members_of(decisions.identity + 1)[1:]
        self.names = list(decisions.names)

    def of(self, is_chosen: np.ndarray) -> Iterator[Entry]:
        """The images of a label that were decided together are one entry."""
        decisions = self._decisions
        keys = decisions.identity, decisions.reason, self._mix.labels, decisions.score
        order = np.flatnonzero(is_chosen)[np.lexsort([key[is_chosen] for key in keys])]
        for _, group in itertools.groupby(order, lambda i: [key[i] for key in keys]):
            if entry := self._entry(np.array(list(group))):
                yield entry

    def _entry(self, these: np.ndarray) -> Entry | None:
        decisions, first = self._decisions, int(these[0])
        identity, reason = decisions.identity, Reason(decisions.reason[first])
        label, rival = decisions.sources.label(first), self._rivals[first]
        of_label = self._of_label[self._mix.labels[first]]
        rest = np.setdiff1d(of_label, these)
        rest = rest[(identity[rest] >= 0) & ~decisions.is_moved[rest]]
        moves = [self._line(index, MOVE, "").rstrip("\n") for index in these[:_PICTURES].tolist()]
        groups = [
            self._shown(f"{len(these):,} image(s)", these)._replace(moves=moves),
            self._shown(f"the rest of {label}", rest),
        ]
        if reason == Reason.JOINED or decisions.is_moved[first]:
            others = np.setdiff1d(self._of_identity[identity[first]], of_label)
            groups.append(self._shown(f"now with these, as {self.names[identity[first]]}", others))

        action, name, wish = KEEP, "", f"keep under {label}"
        if reason == Reason.EDITED:
            action = wish = UNDO
        elif reason == Reason.COPY:
            groups[1] = self._shown("the original", np.array([rival]))
        elif reason == Reason.JOINED:
            if self._is_largest_label(first):  # The others are asked whether they belong to it.
                return None
            action, name, wish = MOVE, f"{label} (apart, {self._mix.labels[first]})", "keep apart"
        elif reason == Reason.FITS and rival >= 0:
            # The two are each other's rival, and only one must move.
            if not 0 <= identity[rival] < identity[first]:
                return None
            action, name = MOVE, self.names[identity[rival]]
            wish = f"join with {name}"
            groups[1] = self._shown(name, self._of_identity[identity[rival]])
        elif reason == Reason.FITS:
            action = wish = DROP
        outcome = {DROP: "dropped", MOVE: "moved", KEEP: "kept"}[decisions.action(first)]
        lines = "".join(self._line(index, action, name) for index in these.tolist())
        return Entry(f"{label}: {outcome} ({reason}). Tick to {wish}.", groups, lines)

    def _is_largest_label(self, index: int) -> bool:
        """Among those that make up this image's person."""
        members = self._of_identity[self._decisions.identity[index]]
        members = members[self._decisions.reason[members] == Reason.JOINED]
        labels, counts = np.unique(self._mix.labels[members], return_counts=True)
        return bool(labels[counts.argmax()] == self._mix.labels[index])

    def _line(self, index: int, action: str, name: str) -> str:
        cells = cells_of(self._decisions, self.names, index)
        return line_of(cells | {"action": action, "identity": name}, CHANGES_HEADER)

    def _shown(self, caption: str, indices: np.ndarray) -> Shown:
        faces, some = self._faces, indices[:_PICTURES]
        if faces is None or not np.isin(some, faces.kept).all():
            return Shown(caption, self._mix, some.tolist())
        return Shown(caption, faces, faces.kept.searchsorted(some).tolist())
