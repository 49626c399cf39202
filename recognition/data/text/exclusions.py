"""Exclusion lists: `image<TAB>name`, `identity<TAB>name` or an image's path on each line."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from recognition.data.dataset import FaceDataset, find_names
from recognition.data.images import has_image_suffix
from recognition.data.index.names import composed
from recognition.data.people import same_in_both
from recognition.data.text.matching import match_images, starts_with_image_of
from recognition.data.text.paths import (
    format_rows,
    from_spreadsheet,
    portable_path,
    spreadsheet_text,
    unescaped,
)
from recognition.data.text.tables import RowTest, Table, is_number
from recognition.data.views import FilteredDataset, MixedDataset
from recognition.errors import InputError
from recognition.files import write_text_atomically

logger = logging.getLogger(__name__)
EXCLUSIONS_TITLE = "# Images and identities to leave out. Delete a line to keep its entry.\n"
_KINDS = ("image", "identity")
_EXPECTED = "expected 'image' or 'identity' and then a name, or only the path of an image."


def read_exclusions(
    path: Path | str, names_image: RowTest = lambda fields: False
) -> tuple[set[str], set[str]]:
    """The names of the images and of the identities to leave out."""
    table = Table(path, _is_entry, names_image)
    images: set[str] = set()
    identities: set[str] = set()
    for row in [*(title for title in table.titles if _names_something(title.fields)), *table]:
        fields = row.fields
        is_one_field = table.separator == " " or len(fields) == 1
        if is_one_field and _is_path(fields) and not _has_kind(fields):
            fields = ["image", *fields]
        if not _has_kind(fields) or len(fields) < 2 or not fields[1]:
            raise table.error(row, _EXPECTED)
        kind, name = fields[0].lower(), fields[1]
        if table.separator == " ":
            name = " ".join(fields[1:]).split(" #")[0]
        if kind == "image":
            images.add(composed(from_spreadsheet(portable_path(name))))
        else:
            identities.add(composed(from_spreadsheet(unescaped(name))))
    if table.titles and not table.sample and "name" not in table.header:
        raise table.error(table.titles[0], _EXPECTED)
    return images, identities


def _is_entry(fields: Sequence[str]) -> bool:
    return (_has_kind(fields) and len(fields) > 1) or _is_path(fields)


def _has_kind(fields: Sequence[str]) -> bool:
    return bool(fields) and fields[0].lower() in _KINDS


def _is_path(fields: Sequence[str]) -> bool:
    """Whether a row may be one image's path, perhaps cut at its spaces."""
    return sum(map(has_image_suffix, fields)) == 1 and has_image_suffix(fields[-1])


def _names_something(fields: Sequence[str]) -> bool:
    """Whether a row above the first entry is a mistyped entry rather than a title."""
    return len(fields) <= 2 and any(has_image_suffix(field) or is_number(field) for field in fields)


def write_exclusions(path: Path | str, images: Iterable[str], identities: Iterable[str]) -> None:
    lines = exclusion_lines("identity", identities) + exclusion_lines("image", images)
    write_text_atomically(Path(path), EXCLUSIONS_TITLE + lines)


def exclusion_lines(kind: str, names: Iterable[str]) -> str:
    if kind == "image":  # Reading drops one "./".
        names = (f"./{name}" if name.startswith("./") else name for name in names)
    return format_rows((kind, spreadsheet_text(name)) for name in names)


def _named_otherwise(dataset: FaceDataset, names: list[str], path: Path) -> dict[str, list[int]]:
    """The images whose paths differ from `names` only in their suffix or their first folders."""
    names = [name for name in names if not name.isdigit()]  # A key is never part of a path.
    if not names or isinstance(dataset, MixedDataset) or dataset.origin(0).isdigit():
        return {}
    places, found = match_images(dataset, names, path), defaultdict(list)
    for index in np.flatnonzero(places >= 0).tolist():
        found[names[places[index]]].append(index)
    for name, (index, *_) in islice(found.items(), 1):
        logger.warning(
            f"{path} names images otherwise than {dataset.source} does: {name!r} is taken for "
            f"{dataset.origin(index)!r}, and so on."
        )
    return found


def _classes_named(dataset: FaceDataset, names: set[str]) -> dict[str, list[int]]:
    """A person whose name the list spells in another way, as Ann_Lee for ann lee, is meant too."""
    found = find_names(dataset.class_names, names)
    others = sorted(names - found.keys())
    for match in same_in_both(dataset.class_names, others) if others else ():
        if match.person.set == match.their_set:
            found.setdefault(others[match.theirs], []).append(match.ours)
    return found


def without_excluded(dataset: FaceDataset, path: Path) -> FaceDataset:
    images, identities = read_exclusions(path, starts_with_image_of(dataset))
    if not images and not identities:
        return dataset
    found_images = dataset.find_images(images)
    found_classes = _classes_named(dataset, identities)
    if images and not found_images and not found_classes:
        found_images = _named_otherwise(dataset, sorted(images), path)
    unknown = sorted(images - found_images.keys()) + sorted(identities - found_classes.keys())
    if not found_images and not found_classes:
        raise InputError(
            f"{path} names nothing in {dataset.source}. It has {unknown[0]!r}, while images there "
            f"are named like {dataset.image_name(0)!r} and identities like "
            f"{dataset.class_names[0]!r}. The list may belong to another set."
        )
    if unknown:
        logger.warning(
            f"{len(unknown):,} name(s) in {path}, such as {unknown[0]!r}, are not in "
            f"{dataset.source}."
        )
    keep_class = np.ones(dataset.num_classes, bool)
    keep_class[[label for labels in found_classes.values() for label in labels]] = False
    keep = keep_class[dataset.labels]
    keep[[index for indices in found_images.values() for index in indices]] = False
    if not keep.any():
        raise InputError(f"{path} excludes every image of {dataset.source}. Shorten the list.")
    return FilteredDataset(dataset, keep)
