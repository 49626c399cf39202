"""One clean training set from several dirty ones. Its hidden folder `.merge` holds only a cache."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from recognition.curation.judging.judge import judge
from recognition.curation.judging.verdicts import Reason
from recognition.curation.merging.catalogue import Catalogue, Sources
from recognition.curation.merging.decisions import Decisions, Result
from recognition.curation.merging.edits import EDITS_FILE, Edits
from recognition.curation.merging.page import merge_page
from recognition.curation.merging.reading import Reading
from recognition.curation.merging.table import Changes, read_changes, write_table
from recognition.curation.pack import Packed, write_packed
from recognition.curation.store import Store, TestPeople
from recognition.data import RecordIODataset
from recognition.data.views import FilteredDataset, Relabelled
from recognition.errors import InputError
from recognition.files import sha256_of
from recognition.outputs import OutputFolder, check_loss
from recognition.outputs.earlier import PACKED

TABLE_FILE, PAGE_FILE, CACHE = "decisions.csv", "review.html", ".merge"
_RESULT_FILE = ".merge-result.npz"


@dataclass(frozen=True)
class Merged:
    packed: Packed
    decisions: Decisions


class Merge:
    """Making one checks the folder and the table of changes, before any image is read.

    The caller holds the folder's claim.
    """

    def __init__(
        self, sources: Sources, out: OutputFolder, table: Path | None, overwrite: bool
    ) -> None:
        self._sources, self._out, self._overwrite = sources, out, overwrite
        self._changes: list[Changes] = []
        if not (out.is_empty or (out.path / CACHE).is_dir() or _RESULT_FILE in out.names):
            out.check_free([*PACKED, TABLE_FILE, PAGE_FILE])
            if not overwrite:
                raise InputError(
                    f"{out.path} exists. Write elsewhere, or beside its files with --overwrite."
                )
        self._take_own_table(table)
        out.check_free([*PACKED, TABLE_FILE, PAGE_FILE, _RESULT_FILE])
        self._edits = Edits.read(out.path / EDITS_FILE)
        result = out.path / _RESULT_FILE
        self._last = Result.load(result) if result.is_file() and result.stat().st_size else None
        missing = set(self._last.sets if self._last else ()) - {p.source for p in sources.mix.parts}
        if missing and not overwrite:
            raise InputError(
                f"{out.path} was also merged from {min(missing)}. Name that set too, write "
                "elsewhere, or go on without it with --overwrite."
            )
        if table:
            self._changes.append(read_changes(table, sources))

    def _take_own_table(self, given: Path | None) -> None:
        """The folder's decisions.csv is replaced only once its changes are among the edits."""
        out, own = self._out, self._out.path / TABLE_FILE
        if out.is_free(TABLE_FILE) or not own.is_file():
            return
        is_given = given is not None and given.samefile(own)
        if TABLE_FILE not in out.names and self._earlier_marks():
            # In an earlier release's folder it holds all the edits, unless it has a mark.
            if not (is_given or (out.path / CACHE / sha256_of(own)).exists()):
                self._changes.append(read_changes(own, self._sources, may_be_stale=True))
        elif TABLE_FILE not in out.names:
            return
        elif not is_given:
            raise InputError(
                f"{own} holds your changes. To apply them, add --decisions {own}. To give them up, "
                "delete that file."
            )
        out.expect(TABLE_FILE)

    def _earlier_marks(self) -> list[Path]:
        marks = (self._out.path / CACHE).glob("*")
        return [mark for mark in marks if re.fullmatch("[0-9a-f]{64}", mark.name)]

    def finish(self, store: Store, faces: np.ndarray, tested: Sequence[TestPeople]) -> Merged:
        """From the sources' `face_records`."""
        sources, mix = self._sources, self._sources.mix
        catalogue = Catalogue.of(sources, faces["digest"])
        sets_of_labels = np.repeat(range(len(mix.parts)), [part.num_classes for part in mix.parts])
        judged = judge(faces, mix.labels, sets_of_labels, store.nobody(), tested)

        decisions = Decisions(sources, catalogue, judged, self._last, self._edits)
        sets = self._sets(catalogue)
        for changes in self._changes:
            Reading(changes, sources, decisions.result(sets), self._last).add_to(self._edits)
        decisions.apply(self._edits)
        if not (is_kept := decisions.identity >= 0).any():
            reasons = ", ".join(str(Reason(reason)) for reason in np.unique(decisions.reason))
            raise InputError(
                f"No image of {mix.source} is left ({reasons}). Check the sets and options."
            )
        if not self._overwrite:
            self._check_loss(decisions)

        landmarks = faces["landmarks"] if store.finder else None
        named = Relabelled(mix, decisions.identity.clip(min=0), list(decisions.names), "merged")
        with self._out.replacing() as made:
            packed = write_packed(
                FilteredDataset(named, is_kept),
                made,
                self._out.path,
                landmarks=None if landmarks is None else landmarks[is_kept],
            )
            (made / PAGE_FILE).write_text(merge_page(decisions, judged, landmarks), "utf-8")
            write_table(decisions, made / TABLE_FILE)
            decisions.result(sets).save(made / _RESULT_FILE)
            self._edits.write(self._out.path / EDITS_FILE)  # Before the table that held them goes.
        for mark in self._earlier_marks():
            mark.unlink()
        store.forget_the_rest()
        return Merged(packed, decisions)

    def _sets(self, catalogue: Catalogue) -> dict[str, str | None]:
        sets: dict[str, str | None] = {}
        parts = np.split(catalogue.contents, self._sources.starts[1:-1])
        for part, contents in zip(self._sources.mix.parts, parts, strict=True):
            digest = hashlib.sha256(contents.tobytes()).hexdigest()
            earlier = self._last.sets.get(part.source, digest) if self._last else digest
            sets[part.source] = digest if earlier == digest else None
        return sets

    def _check_loss(self, decisions: Decisions) -> None:
        """What the user has dropped is not lost, and nor is an image that was saved anew."""
        last, catalogue = self._last, decisions.catalogue
        is_wanted = (decisions.identity >= 0) | (decisions.reason == Reason.EDITED)
        if last:
            (kept,) = np.nonzero(last.identity >= 0)
            stays = np.isin(last.catalogue.contents[kept], catalogue.contents[is_wanted])
            stays |= np.isin(last.catalogue.places[kept], catalogue.places[is_wanted])
            if len(lost := kept[~stays]):
                example = f"one of {last.name_of(lost[0])!r}"
                check_loss(len(lost), len(kept), self._out.path, example)
        elif "train.rec" in self._out.names and (self._out.path / "train.rec").exists():
            total = len(RecordIODataset(self._out.path))
            check_loss(
                total - int(is_wanted.sum()), total, self._out.path, "those of a set that is away"
            )
