"""What becomes of each image in a merge: what the judge says, unless the user has overruled it."""

import itertools
import json
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from recognition.curation.judging.verdicts import Judgement, Reason
from recognition.curation.merging.catalogue import Catalogue, ImageKey, Sources
from recognition.curation.merging.edits import DROP, KEEP, MOVE, Edit, Edits
from recognition.data.index.names import composed
from recognition.errors import InputError
from recognition.inference.neighbours import members_of

DROPPED = -1
MOVING = (Reason.TWO_PEOPLE, Reason.WRONG_LABEL)
MOST_WITNESSES = 8  # images by which an edit knows a person again
_RESULT_VERSION = 1


@dataclass
class Result:
    """The folder keeps the last one, as that is what the user saw when they made their edits."""

    catalogue: Catalogue
    identity: np.ndarray  # per image: its place in `names`, or DROPPED
    reason: np.ndarray
    names: list[str]
    # By each set's path: a digest of its images, or None once those have changed between two runs.
    sets: dict[str, str | None]

    def name_of(self, index: int) -> str:
        return "" if self.identity[index] == DROPPED else self.names[self.identity[index]]

    def images_of(self, name: str) -> tuple[ImageKey, ...]:
        """A few of that person's, if there is one. The unedited come first."""
        if name not in self._members:
            return ()
        members = self._members[name]
        members = members[np.argsort(self.reason[members] == Reason.EDITED, kind="stable")]
        return tuple(map(self.catalogue.key, members[:MOST_WITNESSES].tolist()))

    @cached_property
    def _members(self) -> dict[str, np.ndarray]:
        return dict(zip(self.names, members_of(self.identity + 1)[1:], strict=False))

    def save(self, path: Path) -> None:
        texts = {"version": _RESULT_VERSION, "names": self.names, "sets": self.sets}
        with path.open("wb") as file:
            np.savez(
                file,
                texts=np.frombuffer(json.dumps(texts).encode(), np.uint8),
                contents=self.catalogue.contents,
                places=self.catalogue.places,
                identity=self.identity,
                reason=self.reason,
            )

    @staticmethod
    def load(path: Path) -> "Result":
        with np.load(path) as arrays:
            texts = json.loads(arrays["texts"].tobytes())
            if texts["version"] != _RESULT_VERSION:
                raise InputError(f"{path} is from a later release. Upgrade, or name a new folder.")
            catalogue = Catalogue(arrays["contents"], arrays["places"])
            return Result(
                catalogue, arrays["identity"], arrays["reason"], texts["names"], texts["sets"]
            )


class Decisions:
    def __init__(
        self,
        sources: Sources,
        catalogue: Catalogue,
        judged: Judgement,
        last: Result | None,
        edits: Edits,
    ) -> None:
        self.sources, self.catalogue = sources, catalogue
        self.identity = judged.person.astype(np.int32)
        self.reason, self.score = judged.reason.copy(), judged.score.copy()
        self.is_moved = np.isin(judged.reason, MOVING)
        self.names: dict[str, int] = {}  # the identities' numbers
        self.waiting = self.overruled = 0  # edits whose image is away, or shows a test person
        self._name_people(last, {edit.identity for edit in edits.all() if not edit.beside})

    def result(self, sets: dict[str, str | None]) -> Result:
        identity, reason = self.identity.copy(), self.reason.copy()
        return Result(self.catalogue, identity, reason, list(self.names), sets)

    def action(self, index: int) -> str:
        return DROP if self.identity[index] == DROPPED else MOVE if self.is_moved[index] else KEEP

    def _name_people(self, last: Result | None, made_by_user: set[str]) -> None:
        """A person takes the name of its largest label. Namesakes keep the numbers they had."""
        person, labels = self.identity, self.sources.mix.labels
        (kept,) = np.nonzero(person >= 0)
        kept = kept[np.lexsort((-np.bincount(labels)[labels[kept]], self.is_moved[kept]))]
        firsts = kept[np.sort(np.unique(person[kept], return_index=True)[1])].tolist()
        wanted = {int(person[index]): composed(self.sources.label(index)) for index in firsts}
        given = dict.fromkeys(made_by_user, DROPPED)
        named: set[int] = set()
        for number, name in self._former_names(last):
            is_same = name == wanted[number] or name.startswith(f"{wanted[number]} (")
            if is_same and name not in given and number not in named:
                given[name] = number
                named.add(number)
        for number, name in wanted.items():
            if number not in named:
                given[_free_name(name, given)] = number
        name_of = {number: name for name, number in given.items()}
        numbers = np.full(person.max() + 2, DROPPED, np.int32)
        for number in wanted:
            numbers[number] = self._number(name_of[number])
        self.identity = numbers[person]

    def _former_names(self, last: Result | None) -> list[tuple[int, str]]:
        """Each person with each name that their images had, the commonest first."""
        if last is None:
            return []
        before = self.catalogue.positions_in(last.catalogue)
        is_known = (before >= 0) & (self.identity >= 0) & (last.identity[before] >= 0)
        is_known &= last.reason[before] != Reason.EDITED
        both = np.column_stack([self.identity, last.identity[before]])[is_known]
        pairs, counts = np.unique(both, axis=0, return_counts=True)
        in_order = pairs[np.argsort(-counts, kind="stable")].tolist()
        return [(person, last.names[former]) for person, former in in_order]

    def apply(self, edits: Edits) -> None:
        """Moves come last, as they may lead to an image that only an edit keeps."""
        is_test = self.reason == Reason.TEST_PERSON
        homes, new_people = self._homes(), dict[str, int]()
        placed = [(edit, self.catalogue.find(edit.image)) for edit in edits.all()]
        self.waiting = sum(not indices for _, indices in placed)
        for is_move in (False, True):
            before = self.identity.copy()
            for edit, indices in placed:
                if (edit.action == MOVE) == is_move:
                    for index in indices:
                        witnesses = [at for key in edit.beside for at in self.catalogue.find(key)]
                        shows_test_person = is_test[index] or is_test[witnesses].any()
                        if shows_test_person and edit.action != DROP and not edit.overrules_against:
                            self._decide(index, DROPPED, Reason.TEST_PERSON)
                            self.overruled += 1
                        elif edit.action == MOVE:
                            self._decide(index, self._person(edit, before[witnesses], new_people))
                            self.is_moved[index] = True
                        else:
                            self._decide(
                                index, self._home(index, homes) if edit.action == KEEP else DROPPED
                            )

    def _decide(self, index: int, identity: int, reason: Reason = Reason.EDITED) -> None:
        self.identity[index], self.reason[index] = identity, reason
        self.is_moved[index], self.score[index] = False, 1

    def _homes(self) -> dict[int, int]:
        """By label, the identity that most of its images have."""
        stays = (self.identity >= 0) & ~self.is_moved
        both = np.column_stack([self.sources.mix.labels, self.identity])[stays]
        pairs, counts = np.unique(both, axis=0, return_counts=True)
        return dict(pairs[np.argsort(counts, kind="stable")].tolist())

    def _home(self, index: int, homes: dict[int, int]) -> int:
        label = int(self.sources.mix.labels[index])
        if label not in homes:
            homes[label] = self._number(_free_name(composed(self.sources.label(index)), self.names))
        return homes[label]

    def _person(self, edit: Edit, of_witnesses: np.ndarray, new_people: dict[str, int]) -> int:
        """Somebody new, or whose images are all gone, never joins a namesake."""
        if votes := Counter(of_witnesses[of_witnesses >= 0].tolist()):
            return votes.most_common(1)[0][0]
        if edit.identity not in new_people:
            new_people[edit.identity] = self._number(_free_name(edit.identity, self.names))
        return new_people[edit.identity]

    def _number(self, name: str) -> int:
        return self.names.setdefault(name, len(self.names))


def _free_name(name: str, taken: Container[str]) -> str:
    others = (f"{name} ({number})" for number in itertools.count(2))
    return next(found for found in itertools.chain([name], others) if found not in taken)
