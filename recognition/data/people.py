"""Who a person is, and the one rule for when two sets mean the same person.

A name stands for one person in every set, whatever its case and the marks between its words. A
number does so only within its own set, so those who match numbers need other evidence too.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from recognition.data.index.names import composed

_IN_MIX = re.compile(r"([0-9]{1,9}):(.*)", re.DOTALL)
_NUMBER = re.compile(r"-?[0-9]{1,100}")
_MARKS = re.compile(r"(?<![0-9])[ _-]|[ _-](?![0-9])")  # 1_23 is not 12_3
Key: TypeAlias = str | int


class Person(NamedTuple):
    set: int  # its number in a mix, from 1
    name: str

    @property
    def is_number(self) -> bool:
        return is_number(self.name)

    @property
    def key(self) -> Key:
        """What all spellings of the name share."""
        if self.is_number:
            return int(self.name)
        return _MARKS.sub("", composed(self.name).casefold())


class Match(NamedTuple):
    ours: int  # a class
    theirs: int
    person: Person  # ours
    their_set: int


def is_number(name: str) -> bool:
    return _NUMBER.fullmatch(name) is not None


def in_mix(number: int, name: str) -> str:
    """How a mix names a person or an image of one of its sets: 2:ann."""
    return f"{number}:{name}"


def out_of_mix(name: str) -> tuple[int, str]:
    """The number of the set and the name there. One without a number is of the first set."""
    match = _IN_MIX.fullmatch(name)
    return (int(match[1]), match[2]) if match else (1, name)


def people_named(class_names: Iterable[str]) -> Iterator[Person]:
    return (Person(*out_of_mix(name)) for name in class_names)


def same_in_mix(class_names: Iterable[str]) -> list[dict[int, Person]]:
    """The groups of classes, of different sets of a mix, that have one name or number."""
    namesakes: dict[Key, dict[int, Person]] = defaultdict(dict)
    for label, person in enumerate(people_named(class_names)):
        if person.name:
            namesakes[person.key][label] = person
    groups: dict[tuple[Key, str], dict[int, Person]] = defaultdict(dict)
    for key, found in namesakes.items():
        is_exact = _share_a_set(found.values())
        if len(found) > 1:
            for label, person in found.items():
                groups[key, composed(person.name) if is_exact else ""][label] = person
    return [group for group in groups.values() if len(group) > 1]


def same_in_both(
    ours: Sequence[str], theirs: Iterable[str], among: range | None = None
) -> Iterator[Match]:
    """The classes of two lists of names that have one name or number. `among` limits ours."""
    among = range(len(ours)) if among is None else among
    keys = {person.key for person in people_named(ours[label] for label in among)}
    their_namesakes = _with_keys(theirs, keys)
    for key, own in _with_keys(ours, set(their_namesakes)).items():
        others = their_namesakes[key]
        is_exact = _share_a_set(own.values()) or _share_a_set(others.values())
        for label, person in own.items():
            if label in among:
                for their_label, other in others.items():
                    if not is_exact or composed(person.name) == composed(other.name):
                        yield Match(label, their_label, person, other.set)


def _with_keys(class_names: Iterable[str], keys: set[Key]) -> dict[Key, dict[int, Person]]:
    found: dict[Key, dict[int, Person]] = defaultdict(dict)
    for label, person in enumerate(people_named(class_names) if keys else ()):
        if person.name and (key := person.key) in keys:
            found[key][label] = person
    return found


def _share_a_set(namesakes: Iterable[Person]) -> bool:
    """A set that has both Ann and ann means two people, and then only the exact name matches."""
    sets = [person.set for person in namesakes]
    return len(set(sets)) < len(sets)
