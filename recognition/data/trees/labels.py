"""The one rule for who the people of a tree are.

Labels that follow a convention, the Hub's or WebDataset's, count before folders that are plainly no
people. Otherwise the folders count. Where two readings are plausible and differ, the user chooses.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from recognition.data.index.cache import Watch
from recognition.data.text.columns import ListOptions
from recognition.data.trees.declared import BESIDE, Declarations, Declared
from recognition.data.trees.layout import Layout
from recognition.data.trees.tree import Tree
from recognition.errors import InputError

PARENT = "parent"  # the choice of the folder that each image lies in


class UnclearLabels(InputError):
    """A tree has images, but the rule does not say who they are."""


@dataclass(frozen=True)
class Labelling:
    labels: Iterable[str | None]  # of each image of the tree
    wrappers: str  # which the images' names leave out
    origin: str  # in words
    is_by_folder: bool = False
    is_by_top_folder: bool = False


def find_labels(tree: Tree, options: ListOptions, watch: Watch) -> Labelling:
    return _Rule(tree, options, watch).labelling()


class _Rule:
    def __init__(self, tree: Tree, options: ListOptions, watch: Watch) -> None:
        self._tree, self._options = tree, options
        self._layout = Layout(tree.images)
        self._files = Declarations(tree, options, watch)

    def labelling(self) -> Labelling:
        layout = self._layout
        if self._options.labels_from:
            return self._chosen(self._options.labels_from)
        if layout.splits:
            inside = self._tree.source / layout.wrappers / layout.splits[0]
            raise UnclearLabels(
                f"{self._tree.source} holds the splits {' and '.join(layout.splits)}, which "
                f"should not be mixed. Name one, such as {inside}."
            )
        doubtful = layout.doubtful_top()
        if declared := self._by_convention():
            has_people = len(layout.tops) > 1 and not (layout.has_no_people or layout.is_in_buckets)
            is_chosen = self._options.label_column is not None
            if has_people and not (doubtful or is_chosen or self._agrees_with_folders(declared)):
                raise self._unclear(self._folders_at(1), self._reading_of(declared))
            return self._from_files(declared)
        if self._options.label_column or self._options.path_column:
            raise InputError(
                f"A column is named, but {self._tree.source} is not a list file, and has no "
                "metadata.csv or KEY.json files. Leave that out."
            )
        tables = list(self._files.in_other_tables(layout.wrappers.count("/")))
        if layout.has_no_people:
            raise self._no_people(tables)
        rivals = [self._reading_of(t) for t in tables if not self._agrees_with_folders(t)]
        if doubtful:
            rivals.append(self._folders_at(1 + doubtful.depth_of_branches))
        if rivals:
            raise self._unclear(self._folders_at(1), *rivals)
        return self._from_folders(1)

    def _chosen(self, choice: str) -> Labelling:
        if choice == PARENT or re.fullmatch("[1-9][0-9]?", choice):
            return self._from_folders(None if choice == PARENT else int(choice))
        declared = self._files.beside_images() if choice == BESIDE else self._files.in_table(choice)
        if declared is None:
            raise InputError(
                f"No image in {self._tree.source} has a KEY.cls or a KEY.json with a label beside "
                "it. Take the labels from elsewhere."
            )
        return self._from_files(declared)

    def _by_convention(self) -> Declared | None:
        if in_tables := self._files.in_hub_tables():
            return in_tables
        try:
            return self._files.beside_images()
        except InputError:
            # Photo libraries and annotation tools keep JSON of their own beside people's images.
            is_needed = self._layout.has_no_people or self._options.label_column
            if is_needed or any(path.endswith(".cls") for path in self._tree.texts):
                raise
            return None

    def _from_folders(self, depth: int | None) -> Labelling:
        layout = self._layout
        origin = "the folder that each image lies in" if depth is None else "its folders"
        if depth is not None and (layout.wrappers or depth > 1):
            origin = f"the folders {layout.wrappers}{'*/' * depth}"
        labels = layout.labels(self._tree.images, depth)
        is_by_top_folder = depth == 1 and not layout.wrappers
        return Labelling(labels, layout.wrappers, origin, True, is_by_top_folder)

    def _from_files(self, declared: Declared) -> Labelling:
        if declared.choice == BESIDE:
            # A sample that lost its label would otherwise vanish. A figure beside the set may.
            labelled = zip(self._tree.images, declared.labels, strict=True)
            homes = {path.rpartition("/")[0] for path, label in labelled if label is not None}
            for path, label in zip(self._tree.images, declared.labels, strict=True):
                if label is None and path.rpartition("/")[0] in homes:
                    raise UnclearLabels(
                        f"{self._tree.source}: {path} has no label. Add "
                        f"{path.rpartition('.')[0]}.cls, or remove the image."
                    )
        return Labelling(declared.labels, self._layout.wrappers, declared.origin)

    def _agrees_with_folders(self, declared: Declared) -> bool:
        folders = self._layout.labels(self._tree.images, 1)
        pairs = {pair for pair in zip(declared.labels, folders, strict=True) if None not in pair}
        return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})

    def _folders_at(self, depth: int) -> str:
        where = f"the folders {self._layout.wrappers}{'*/' * depth}"
        return _reading(str(depth), where, self._layout.labels(self._tree.images, depth))

    def _reading_of(self, declared: Declared) -> str:
        return _reading(declared.choice, declared.origin, declared.labels)

    def _unclear(self, *readings: str) -> UnclearLabels:
        return UnclearLabels(
            f"It is unclear who the people in {self._tree.source} are. Choose one of these:\n"
            + "\n".join(readings)
            + f"\n{_IN_TRAINING}"
        )

    def _no_people(self, tables: Sequence[Declared]) -> UnclearLabels:
        source, tops = self._tree.source, self._layout.tops
        readings = list(map(self._reading_of, tables))
        if readings:
            return self._unclear(*readings)
        finding = f"{source} holds images but no folders of identities."
        otherwise = ""
        if tops:
            finding = f"The folders in {source}, such as {tops[0].name}, are not people."
            otherwise = " If they are people, give --labels-from 1 (data.labels_from=1)."
        return UnclearLabels(
            f"{finding} Put each person's images in a folder of their own, put a KEY.cls beside "
            f"each KEY.jpg, or name a list file with a path and a label on each line.{otherwise}"
        )


_IN_TRAINING = (
    "For data.root, the setting is data.labels_from. Where there is no such option, pack the set "
    "first: recognition data pack SOURCE DEST --labels-from CHOICE"
)


def _reading(choice: str, origin: str, labels: Iterable[str | None]) -> str:
    people = dict.fromkeys(label for label in labels if label is not None)
    examples = ", ".join(map(repr, islice(people, 3)))
    return f"  --labels-from {choice}: {len(people):,} people, such as {examples}, from {origin}"
