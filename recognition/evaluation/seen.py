"""Whether a set would test a model on people whom it was trained on."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recognition.data import ImageSet, open_dataset
from recognition.data.people import Key, is_number, people_named, same_in_both
from recognition.data.views import ChosenImages
from recognition.errors import InputError
from recognition.inference.copies import copy_groups, thumbnails
from recognition.models import find_model_folder
from recognition.runs.folder import RunLayout
from recognition.storage import fetched, is_url

MOST_COMPARED_IMAGES = 20_000
# A set of more people is slow to open, and a sample of its images would show little.
_MOST_REOPENED_PEOPLE = 100_000
ADVICE = "`recognition data split` divides a set by person."


@dataclass
class TrainingPeople:
    names: Sequence[str]
    images: ImageSet | None

    def found_in(self, name: str, people: Iterable[str], sets: Iterable[ImageSet]) -> str | None:
        """How the set called `name` is known to hold some of them, if it is."""
        named = [person for person in dict.fromkeys(people) if person and not is_number(person)]
        if shared := {named[match.ours] for match in same_in_both(named, self.names)}:
            return (
                f"{len(shared):,} of the {len(named):,} people in {name}, such as "
                f"{min(shared)!r}, have the name of a training identity."
            )
        for images in map(sample_of, sets if self.images else ()):
            groups = copy_groups(np.concatenate([self._thumbnails, thumbnails(images)]))
            trained, tested = np.split(groups, [len(self._thumbnails)])
            if len(copies := np.flatnonzero(np.isin(tested, trained))):
                return (
                    f"At least {len(copies):,} image(s) in {name}, such as "
                    f"{images.origin(int(copies[0]))!r}, are in the training set too."
                )
        return None

    @cached_property
    def _thumbnails(self) -> np.ndarray:
        assert self.images is not None
        return thumbnails(sample_of(self.images))


@dataclass
class Lineage:
    """The run or checkpoint that a model is, and the runs that it was fine-tuned from."""

    model: str

    def found_in(self, name: str, people: Sequence[str], sets: Sequence[ImageSet]) -> str | None:
        return next(filter(None, (run.found_in(name, people, sets) for run in self._runs)), None)

    @cached_property
    def _runs(self) -> list[TrainingPeople]:
        return list(_ancestors(self.model, set()))


def _ancestors(model: str, visited: set[Path]) -> Iterator[TrainingPeople]:
    folder = None
    with suppress(InputError):  # It may be gone by now.
        folder = find_model_folder(model)
    if folder is None or (folder := folder.resolve()) in visited:
        return
    run = RunLayout.around(folder)
    files = map(fetched, (folder / run.class_names.name, run.class_names))
    if (file := next(filter(Path.is_file, files), None)) is None:
        return
    with file.open(encoding="ascii") as lines:
        names = list(map(json.loads, lines))
    settings: Any = {}
    images = None
    # Where the set has moved or changed since, its names remain.
    with suppress(InputError, OSError, LookupError, TypeError):
        settings = run.stored_settings()
        data, labelled = settings["data"], names != [""]
        is_local = "://" not in str(data)  # Nobody has asked for that set to be fetched.
        if data["root"] and is_local and len(names) <= _MOST_REOPENED_PEOPLE:
            keys = ("exclude", "images", "path_column", "label_column", "labels_from")
            options = {key: data.get(key) for key in keys}
            found = open_dataset(data["root"], labelled=labelled, announce=False, **options)
            if _keys_of(found.class_names) == _keys_of(names):
                images = found
    yield TrainingPeople(names, images)
    for key in ("init_from", "continue_from"):
        # A run's file must not send us to a bucket, unless the user has named one.
        if settings.get(key) and (is_url(model) or not is_url(settings[key])):
            yield from _ancestors(settings[key], visited | {folder})


def sample_of(images: ImageSet) -> ImageSet:
    return ChosenImages(images, range(0, len(images), -(-len(images) // MOST_COMPARED_IMAGES)))


def _keys_of(class_names: Iterable[str]) -> set[Key]:
    return {person.key for person in people_named(class_names)}
