"""One clean training set from several dirty ones, with a page of the closest calls.

The hidden folder of a merge holds its embeddings, and marks: empty files that are named by a digest
of its sources, and of each decisions.csv that no user has had a hand in.
"""

import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.curation.audit import LabelledImages, mean_embeddings
from recognition.curation.decisions import HEADER, MOVING, Decisions
from recognition.curation.judge import Judgement, Reason, judge
from recognition.curation.pack import Packed, pack
from recognition.curation.review import MOST_ENTRIES, Entry, Section, Shown, Ticks, review_page
from recognition.curation.store import Store
from recognition.data.views import FacesInPhotos, FilteredDataset, MixedDataset, Relabelled
from recognition.distributed import failing_together
from recognition.errors import InputError
from recognition.files import atomic_path, sha256_of, write_text_atomically
from recognition.inference.embedder import Embedder
from recognition.inference.neighbours import members_of

_PICTURES = 5
_WORTH_A_LOOK = 0.1  # the highest score of a label that stays as it is


class Destination:
    def __init__(self, path: Path, mix: MixedDataset) -> None:
        self.path, self.decisions, self.review = path, path / "decisions.csv", path / "review.html"
        self.marks, self.embeddings = path / ".merge", path / ".merge" / "embeddings"
        self.mark = self.marks / hashlib.sha256(os.fsencode(mix.source)).hexdigest()
        for part in mix.parts:
            if path.is_relative_to(part.source):
                raise InputError(
                    f"{path} lies in {part.source}, which must not change. Write elsewhere."
                )

    def check_unedited(self) -> None:
        if self.decisions.exists() and not (self.marks / sha256_of(self.decisions)).exists():
            raise InputError(
                f"{self.decisions} holds your changes. To keep them, add --decisions "
                f"{self.decisions}. To decide anew, add --overwrite."
            )


def gather(
    decisions: Decisions,
    out: Destination,
    store: Store,
    test_sets: Sequence[LabelledImages],
    edits: Path | None,
) -> tuple[np.ndarray | None, list[Tensor]]:
    """The ranks' joint work: the faces and the test people, unless the `edits` decide it all."""
    stale = 0
    with failing_together():
        if edits and out.mark.exists() and out.decisions.exists():
            stale = decisions.read(out.decisions, may_be_stale=True)
        if edits:
            decisions.read(edits)
    out.marks.mkdir(parents=True, exist_ok=True)
    out.mark.touch()
    if decisions.is_complete and not stale and not store.finder:
        return None, []
    tested = [mean_embeddings(people, store) for people in test_sets]
    return store.embed(decisions.mix), tested


def merge(
    decisions: Decisions,
    out: Destination,
    store: Store,
    faces: np.ndarray | None,
    tested: list[Tensor],
) -> Packed:
    mix, landmarks, judged = decisions.mix, None, None
    if faces is not None:
        sets = np.repeat(range(len(mix.parts)), [part.num_classes for part in mix.parts])
        decisions.fill(judged := judge(faces, mix.labels, sets, _nobody(store.embedder), tested))
        landmarks = faces["landmarks"] if store.finder else None
    decisions.settle()
    if not (is_kept := decisions.identity >= 0).any():
        reasons = ", ".join(str(Reason(reason)) for reason in np.unique(decisions.reason))
        raise InputError(
            f"No image of {mix.source} is left ({reasons}). Check the sets and options."
        )
    kept = Relabelled(mix, decisions.identity.clip(min=0), list(decisions.names), "merged")
    packed = pack(
        FilteredDataset(kept, is_kept),
        out.path,
        landmarks=None if landmarks is None else landmarks[is_kept],
    )
    if judged:
        write_text_atomically(out.review, _page(decisions, judged, landmarks))
    with atomic_path(out.decisions) as made:
        decisions.write(made)
        if not decisions.is_edited:
            (out.marks / sha256_of(made)).touch()
    return packed


def _nobody(embedder: Embedder) -> Tensor:
    """Models give whatever is no face nearly one embedding. Blots of several sizes find it."""
    chance, size = torch.Generator().manual_seed(0), embedder.model.image_size
    blots = []
    for side in (2, 4, 8, 16):
        levels = torch.rand(8, 4, side, side, generator=chance)
        blots.append(
            functional.interpolate(0.7 * levels[:, :1] + 0.3 * levels[:, 1:], size, mode="bicubic")
        )
    pictures = (255 * torch.cat(blots).clamp(0, 1)).byte()
    return functional.normalize(embedder.embed_here(pictures).sum(dim=0), dim=0)


def _page(decisions: Decisions, judged: Judgement, landmarks: np.ndarray | None) -> str:
    reason, score = decisions.reason, decisions.score
    is_call = (reason != Reason.FITS) | (score < _WORTH_A_LOOK)
    is_call &= ~np.isin(reason, (Reason.COPY, Reason.UNREADABLE, Reason.EDITED))
    sections = [
        Section(
            title,
            explanation,
            list(itertools.islice(_entries(decisions, judged, landmarks, chosen), most)),
        )
        for title, explanation, chosen, most in (
            ("The closest calls", "The most doubtful come first.", is_call, MOST_ENTRIES),
            ("Copies", "The least alike come first.", reason == Reason.COPY, MOST_ENTRIES // 4),
        )
    ]
    advice = "Tick what should be otherwise. Then run the merge again with --decisions changes.csv."
    ticks = Ticks("changes.csv", f"\ufeff{','.join(HEADER[:5])}\n", advice)
    return review_page(f"The merge of {decisions.mix.source}", sections, ticks)


def _entries(
    decisions: Decisions, judged: Judgement, landmarks: np.ndarray | None, is_chosen: np.ndarray
) -> Iterator[Entry]:
    """The images of a label that were decided together are one entry."""
    labels, identity, names = decisions.mix.labels, decisions.identity, list(decisions.names)
    of_label, of_identity = members_of(labels), members_of(identity + 1)[1:]
    faces = None if landmarks is None else FacesInPhotos(decisions.mix, landmarks)

    def shown(caption: str, indices: np.ndarray) -> Shown:
        if faces is None or not np.isin(indices[:_PICTURES], faces.kept).all():
            return Shown(caption, decisions.mix, indices[:_PICTURES].tolist())
        return Shown(caption, faces, faces.kept.searchsorted(indices[:_PICTURES]).tolist())

    keys = identity, decisions.reason, labels, decisions.score
    order = np.flatnonzero(is_chosen)[np.lexsort([key[is_chosen] for key in keys])]
    for _, group in itertools.groupby(order, lambda i: [key[i] for key in keys]):
        first = (these := np.array(list(group)))[0]
        reason, rival = Reason(decisions.reason[first]), judged.rival[first]
        label = decisions.label_name(first)
        rest = np.setdiff1d(of_label[labels[first]], these)
        rest = rest[(identity[rest] >= 0) & ~decisions.is_moved[rest]]
        groups = [shown(f"{len(these):,} image(s)", these), shown(f"the rest of {label}", rest)]
        action, name, wish = "keep", "", f"keep under {label}"
        if reason == Reason.COPY:
            groups[1] = shown("the original", np.array([rival]))
        elif reason == Reason.JOINED or reason in MOVING:
            others = np.setdiff1d(of_identity[identity[first]], of_label[labels[first]])
            groups.append(shown(f"now with these, as {names[identity[first]]}", others))
        if reason == Reason.JOINED:
            action, name, wish = "move", f"{label} (apart, {labels[first]})", "keep apart"
        elif reason == Reason.FITS and rival >= 0:
            # The two are each other's rival, and only one must move.
            if not 0 <= identity[rival] < identity[first]:
                continue
            action, name = "move", names[identity[rival]]
            wish, groups[1] = f"join with {name}", shown(name, of_identity[identity[rival]])
        elif reason == Reason.FITS:
            action = wish = "drop"
        outcome = "dropped" if identity[first] < 0 else "moved" if reason in MOVING else "kept"
        lines = "".join(decisions.line(index, action, name) for index in these.tolist())
        yield Entry(f"{label}: {outcome} ({reason}). Tick to {wish}.", groups, lines)
