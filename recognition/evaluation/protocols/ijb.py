"""Reading a set in the layout of InsightFace's IJB-B and IJB-C: meta/ and loose_crop/."""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from recognition.data.files import ImageFiles
from recognition.data.images import find_file
from recognition.data.text.paths import portable_path
from recognition.data.text.tables import Row, Table, is_number, read_plain_integers, whole_number
from recognition.data.views import AlignedImages
from recognition.errors import InputError, about
from recognition.evaluation.metrics.verification import check_both_kinds
from recognition.evaluation.protocols.templates import (
    TemplatePairs,
    Templates,
    TemplateSearch,
    TemplateSet,
)

_FACES, _LANDMARKS, _PAIRS = "face_tid_mid.txt", "name_5pts_score.txt", "template_pair_label.txt"
_SEARCH = "1N_probe_mixed.csv", "1N_gallery_[GS]1.csv", "1N_gallery_[GS]2.csv"
_SEARCH_COLUMNS = "template_id", "subject_id"
_LARGEST_ID = 2**31 - 1
_PAIRS_AT_ONCE = 2**20
_WORD_LABELS = {"true": 1, "false": 0}


def is_ijb(folder: Path) -> bool:
    return any(any(folder.glob(f"meta/*{name}")) for name in (_FACES, _LANDMARKS, _PAIRS))


def open_ijb(folder: Path, one_to_many: bool = False) -> TemplateSet:
    images, templates = open_ijb_images(folder)
    if one_to_many:
        files = (_meta_file(folder, ending) for ending in _SEARCH)
        probes, *galleries = (read_subjects(file, templates.ids) for file in files)
        return TemplateSet(images, templates, TemplateSearch(probes, galleries))
    pairs = read_template_pairs(_meta_file(folder, _PAIRS), templates.ids)
    return TemplateSet(images, templates, pairs)


def read_subjects(path: Path, template_ids: np.ndarray) -> np.ndarray:
    """For each template of a 1:N list: its position in `template_ids`, and its person."""
    table = Table(path, lambda fields: sum(map(is_number, fields)) >= 2)
    named = [table.header.index(title) for title in _SEARCH_COLUMNS if title in table.header]
    columns = named if len(named) == 2 else [0, 1]
    subjects: dict[int, int] = {}
    for row in table:
        fields = dict(enumerate(row.fields))
        template, subject = _ids(table, row, [fields.get(column, "") for column in columns])
        if subjects.setdefault(template, subject) != subject:
            raise table.error(row, "this template has another subject above. Give it one.")
    if not subjects:
        raise InputError(f"{path} names no template. Begin each row with its id and its subject's.")
    ids, people = np.array(list(subjects.items())).T
    return np.stack([_positions(ids, template_ids, path, "entry"), people], axis=1)


def open_ijb_images(folder: Path) -> tuple[AlignedImages, Templates]:
    faces = _meta_file(folder, _FACES)
    names, template_ids, media_ids = _read_faces(faces)
    numbers = _read_landmarks(_meta_file(folder, _LANDMARKS), names)
    root = folder / "loose_crop"
    # One listing is far cheaper than half a million look-ups on a network file system.
    present = set(os.listdir(root) if root.is_dir() else ())  # noqa: PTH208
    if missing := [name for name in names if name not in present and not find_file(root / name)]:
        raise InputError(
            f"{root / missing[0]} does not exist. In all, {len(missing):,} of the "
            f"{len(names):,} images in {faces.name} are missing. Unpack the set again."
        )
    images = AlignedImages(ImageFiles(root, names), numbers[:, :10].reshape(-1, 5, 2))
    return images, Templates(template_ids, media_ids, detector_scores=numbers[:, 10])


def read_template_pairs(path: Path, template_ids: np.ndarray) -> TemplatePairs:
    """The list's pairs, as positions in the ascending `template_ids`."""
    table = Table(path, lambda fields: sum(map(is_number, fields)) >= 2)
    if not table.sample:
        raise InputError(f"{path} holds no pairs. Write `template template label` on each line.")
    rows = _read_plain_pairs(table)
    if rows is None:
        values = array("i")
        for row in table:
            values.extend(_pair(table, row))
        rows = np.frombuffer(values, dtype=np.int32).reshape(-1, 3)
    same = rows[:, 2] == 1
    with about(path):
        check_both_kinds(same)
    first, second = (_positions(rows[:, side], template_ids, path) for side in (0, 1))
    return TemplatePairs(first, second, same)


def _read_plain_pairs(table: Table) -> np.ndarray | None:
    """None leaves the file, and the finding of its fault, to `_pair`."""
    rows = read_plain_integers(
        table.path,
        np.int32,
        delimiter=None if table.separator == " " else table.separator,
        skiprows=table.sample[0].line - 1,
        encoding="utf-8-sig" if table.encoding == "utf_8" else table.encoding,
    )
    fits = (
        rows is not None and rows.shape[1] == 3 and -1 <= rows[:, 2].min() <= rows[:, 2].max() <= 1
    )
    return rows if fits else None


def _pair(table: Table, row: Row) -> list[int]:
    if len(row.fields) == 3:
        label = _WORD_LABELS.get(row.fields[2].lower(), whole_number(row.fields[2]))
        if label is not None and abs(label) <= 1:
            return [*_ids(table, row, row.fields[:2]), label]
    raise table.error(row, "expected two template ids, then 1 for one person or 0 for two.")


def _ids(table: Table, row: Row, fields: Sequence[str]) -> list[int]:
    ids = [value for value in map(whole_number, fields) if value is not None]
    if len(ids) < len(fields) or max(map(abs, ids)) > _LARGEST_ID:
        raise table.error(row, f"an id must be a whole number up to {_LARGEST_ID}.")
    return ids


def _positions(ids: np.ndarray, known: np.ndarray, path: Path, kind: str = "pair") -> np.ndarray:
    positions = np.empty(len(ids), dtype=np.int32)
    for start in range(0, len(ids), _PAIRS_AT_ONCE):
        part = ids[start : start + _PAIRS_AT_ONCE]
        found = known.searchsorted(part).clip(max=len(known) - 1)
        if (unknown := known[found] != part).any():
            raise InputError(
                f"{path}: {kind} {start + unknown.argmax() + 1} names template "
                f"{part[unknown.argmax()]}, which has no image in {_FACES}. "
                "Use meta files of one release."
            )
        positions[start : start + len(part)] = found
    return positions


def _meta_file(folder: Path, ending: str) -> Path:
    found = [path for path in sorted(folder.glob(f"meta/*{ending}")) if path.name[0] != "."]
    if len(found) != 1:
        raise InputError(
            f"{folder / 'meta'} must hold one file whose name ends in {ending}, but holds "
            f"{len(found)}. Keep each set's meta files in a folder of its own."
        )
    return found[0]


def _split_row(table: Table, row: Row, numbers: int) -> tuple[str, list[str]]:
    """An image's name, which may hold spaces, and the `numbers` fields after it."""
    name, rest = row.fields[:-numbers], row.fields[-numbers:]
    is_one_name = len(name) == 1 or (name and table.separator == " " and not is_number(name[-1]))
    if not is_one_name or not all(map(is_number, rest)):
        raise table.error(row, f"expected an image, then {numbers} numbers.")
    return portable_path(" ".join(name)), rest


def _open_image_table(path: Path) -> Table:
    table = Table(path, lambda fields: sum(map(is_number, fields[1:])) >= 2)
    if not table.sample:
        raise InputError(f"{path} names no images. Unpack the set again.")
    return table


def _read_faces(path: Path) -> tuple[list[str], np.ndarray, np.ndarray]:
    table = _open_image_table(path)
    names, ids = [], array("i")
    for row in table:
        name, fields = _split_row(table, row, 2)
        names.append(name)
        ids.extend(_ids(table, row, fields))
    template_ids, media_ids = np.frombuffer(ids, dtype=np.int32).reshape(-1, 2).T
    return names, template_ids, media_ids


def _read_landmarks(path: Path, names: Sequence[str]) -> np.ndarray:
    """(N, 11): five points and the detector's score."""
    table = _open_image_table(path)
    numbers, count = array("d"), 0
    for count, row in enumerate(table, start=1):
        name, fields = _split_row(table, row, 11)
        if count > len(names) or name != names[count - 1]:
            there = repr(names[count - 1]) if count <= len(names) else "no more images"
            raise table.error(row, f"rows must be in the order of {_FACES}, which has {there}.")
        numbers.extend(float(field.replace(",", ".")) for field in fields)
        if not 0 <= numbers[-1] < np.inf:
            raise table.error(row, "the detector's score must be finite and not negative.")
    if count < len(names):
        raise InputError(
            f"{path} has {count:,} rows, but {_FACES} has {len(names):,}. Unpack the set again."
        )
    return np.frombuffer(numbers).reshape(-1, 11)
