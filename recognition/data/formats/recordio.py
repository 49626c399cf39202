"""Data sets in InsightFace's RecordIO layout, read without MXNet.

sources.jsonl has one JSON value a line: a header, and then each image's name before it was packed.
"""

import json
import logging
import os
import weakref
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from recognition.data.dataset import FaceDataset, ImageSet, find_names
from recognition.data.formats.record_index import build_record_index
from recognition.data.formats.records import MAX_EXACT_LABEL, read_record, whole_payload
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import LazyNames, NamePacker, PackedNames
from recognition.data.text.tables import whole_number
from recognition.errors import InputError

logger = logging.getLogger(__name__)
# Written by `recognition data pack`: the name that each raw label stands for.
IDENTITIES_FILE = "identities.json"
IDENTITIES_VERSION = 1
ORIGINS_FILE = "sources.jsonl"
ORIGINS_VERSION = 1


def find_rec(path: Path) -> Path | None:
    """The .rec file that a folder, a .rec or an .idx stands for."""
    if not path.is_dir():
        if path.suffix.lower() == ".idx":
            return path.with_suffix(".REC" if path.suffix.isupper() else ".rec")
        return path if path.suffix.lower() == ".rec" else None
    if (path / "train.rec").is_file():
        return path / "train.rec"
    found = sorted(file for file in path.glob("[!.]*.[rR][eE][cC]") if file.is_file())
    if len(found) > 1:
        names = ", ".join(file.name for file in found[:5])
        raise InputError(f"{path} holds several .rec files ({names}). Name the one to read.")
    return found[0] if found else None


def companions_of(rec: Path) -> list[Path]:
    """All the files that may belong to one set."""
    index = rec.with_suffix(".IDX" if rec.suffix.isupper() else ".idx")
    return [rec, index, rec.with_name(IDENTITIES_FILE), rec.with_name(ORIGINS_FILE)]


class RecordImages(ImageSet):
    """The images of a .rec file in key order, whatever their labels are."""

    format = "RecordIO"

    def __init__(self, folder: Path | str) -> None:
        path = Path(folder).expanduser().absolute()
        rec = find_rec(path)
        if rec is None or not rec.is_file():
            raise InputError(f"{rec or path / 'train.rec'} does not exist. Check the path.")
        # The file itself may be a link into a store of blobs, away from its index.
        self._rec = rec.parent.resolve() / rec.name
        self.source = str(self._rec)
        try:
            self._index = cached_index("recordio", self._rec, self._build_index)
            self._descriptor = os.open(self._rec, os.O_RDONLY)
        except OSError as error:
            raise InputError(
                f"{error.filename or rec} cannot be read: {error.strerror}."
            ) from error
        weakref.finalize(self, os.close, self._descriptor)
        self._keys, self._offsets = self._index.arrays["keys"], self._index.arrays["offsets"]

    def _build_index(self, watch: Watch) -> Index:
        idx = self._rec.with_suffix(".IDX" if self._rec.suffix.isupper() else ".idx")
        watch.add(self._rec)
        watch.add(idx)
        return build_record_index(self._rec, idx if idx.is_file() else None)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned DataLoader worker maps the cached index instead of receiving a copy.
        return type(self), (self._rec,)

    def __len__(self) -> int:
        return len(self._keys)

    def image_name(self, index: int) -> str:
        return str(self._keys[index])

    @cached_property
    def _origins(self) -> Sequence[str]:
        return read_origins(self._rec, len(self))

    def origin(self, index: int) -> str:
        return self._origins[index] if self._origins else self.image_name(index)

    def describe(self, index: int) -> str:
        return f"{self.source}, key {self._keys.item(index)} at offset {self._offsets.item(index)}"

    def encoded(self, index: int) -> bytes:
        offset, *following = self._offsets[index:][:2].tolist()
        # Records mostly lie in key order, and then one read gets all of this one.
        span = following[0] - offset if following else 0

        def read(size: int, start: int) -> bytes:
            if start + size <= offset + len(ahead):
                return ahead[start - offset : start - offset + size]
            return os.pread(self._descriptor, size, start)

        try:
            ahead = os.pread(self._descriptor, span if 0 < span < 2**18 else 2**14, offset)
            return whole_payload(ahead) or read_record(read, offset, self._rec).payload
        except OSError as error:
            raise InputError(f"{self.describe(index)} cannot be read: {error.strerror}.") from error

    def find_images(self, names: Collection[str]) -> dict[str, list[int]]:
        files = {name for name in names if whole_number(name) is None}
        found = find_names(self._origins, files) if files else {}
        for name in names:
            key = whole_number(name)
            if key is not None and 0 <= key <= int(self._keys[-1]):
                position = int(self._keys.searchsorted(self._keys.dtype.type(key)))
                if int(self._keys[position]) == key:
                    found[name] = [position]
        return found


class RecordIODataset(RecordImages, FaceDataset):
    """`train.rec` in `folder`, with or without `train.idx`; or the path of any .rec file.

    Item i is (uint8 RGB CHW tensor, class), in key order. Classes number the distinct labels in
    ascending order.
    """

    def __init__(self, folder: Path | str) -> None:
        super().__init__(folder)
        self.labels = self._index.arrays["labels"]
        self._raw_labels = raw = self._index.arrays["raw_labels"]
        with np.errstate(invalid="ignore"):
            unusable = ~np.isfinite(raw) | (raw != np.floor(raw))
        if unusable.any():
            bad_class = unusable.argmax()
            raise InputError(
                f"{self.describe(int((self.labels == bad_class).argmax()))}: the label "
                f"{raw[bad_class]} is not a whole number. The first label must be the identity."
            )
        if max(-raw[0], raw[-1]) > MAX_EXACT_LABEL:
            logger.warning(
                f"{self._rec} has labels beyond {MAX_EXACT_LABEL:,}, which RecordIO rounds when it "
                "is written, so several people may share one. Pack it again from its source."
            )

    @property
    def num_classes(self) -> int:
        return len(self._raw_labels)

    @property
    def has_names(self) -> bool:
        """Whether we packed it, and kept what its labels stand for."""
        return self._rec.name == "train.rec" and self._rec.with_name(IDENTITIES_FILE).is_file()

    @cached_property
    def class_names(self) -> Sequence[str]:  # type: ignore[override]
        raw, file = self._raw_labels, self._rec.with_name(IDENTITIES_FILE)
        if not self.has_names:
            return LazyNames(len(raw), lambda label: str(int(raw[label])))
        try:
            content = json.loads(file.read_bytes())
            names = content["names"]
            if content["version"] != IDENTITIES_VERSION:
                raise ValueError(f"its version is {content['version']}, not {IDENTITIES_VERSION}")
            if content["rec_bytes"] != self._rec.stat().st_size or raw[0] < 0:
                raise ValueError("it was written for another train.rec")
            packer = NamePacker(names[int(label)] for label in raw.tolist())
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{file} cannot be used: {error}. Delete it, and raw labels will serve as names."
            ) from error
        return packer.names()

    def _layout_digest(self) -> str:
        return self._index.digest


def write_origins(rec: Path, names: Iterable[str]) -> None:
    header = {"version": ORIGINS_VERSION, "rec_bytes": rec.stat().st_size}
    with rec.with_name(ORIGINS_FILE).open("w", encoding="ascii") as file:
        file.write(json.dumps(header) + "\n")
        file.writelines(json.dumps(name) + "\n" for name in names)


def read_origins(rec: Path, count: int) -> Sequence[str]:
    """Empty if the set has none that fit it. They only explain, so that is no error."""
    path = rec.with_name(ORIGINS_FILE)
    if rec.name != "train.rec" or not path.is_file():
        return []

    def build(watch: Watch) -> Index:
        watch.add(path)
        watch.add(rec)
        try:
            with path.open("rb") as file:
                values = map(json.loads, file)
                header = next(values, None)
                names = NamePacker(values)
            expected = {"version": ORIGINS_VERSION, "rec_bytes": rec.stat().st_size}
            if header != expected or len(names) != count:
                raise ValueError("it was written for another train.rec, or by a later release")
        except (OSError, ValueError, AttributeError, RecursionError) as error:
            note = f"{path} cannot be used, so images go by their keys: {error}."
            return Index(NamePacker().arrays("names"), [note])
        return Index(names.arrays("names"))

    return PackedNames(cached_index("origins", path, build).arrays, "names")
