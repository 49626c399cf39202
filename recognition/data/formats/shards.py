"""What tar and Parquet shards share. Both are best read in order."""

import bisect
import os
import re
from abc import abstractmethod
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from recognition.data.dataset import FaceDataset
from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import LabelCollector, NamePacker, PackedNames, label_doubt
from recognition.data.text.columns import ListOptions
from recognition.data.text.image_lists import label_text
from recognition.errors import InputError
from recognition.terminal import progress

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_HUB_SHARD = re.compile(r"(.+)-[0-9]{5}-of-[0-9]{5}.*\.parquet")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val|valid|validation|dev|eval)(?:ing)?(?![a-z])")
# An image's name, its label, and two numbers that locate it in its shard.
Sample = tuple[str, Any, tuple[int, int]]


def find_shards(path: Path) -> list[Path]:
    """The shard that `path` is, or those in it or in its `data` folder."""
    suffixes = (*_TAR_SUFFIXES, ".parquet")
    if not path.is_dir():
        return [path] if path.name.lower().endswith(suffixes) else []
    shards, folders = [], 0
    for folder in (path, path / "data"):
        if folder.is_dir():
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.name.startswith("."):
                        folders += entry.is_dir() and entry.name != "data"
                        if entry.name.lower().endswith(suffixes) and entry.is_file():
                            shards.append(Path(entry.path))
    # An archive often lies beside the folders of identities that came out of it.
    return [] if folders > 1 else sorted(shards)


def splits_of(shards: list[Path]) -> list[str]:
    """The splits that the shards' names speak of."""
    matches = (
        _HUB_SHARD.match(shard.name) or _SPLIT.search(shard.name.lower()) for shard in shards
    )
    return sorted({match[1] for match in matches if match})


class Shards(FaceDataset):
    applies_exif = True  # They hold the original files.

    def __init__(self, source: Path, shards: list[Path], options: ListOptions) -> None:
        self.source = str(source)
        self._shards, self._options = shards, options

        def build(watch: Watch) -> Index:
            for path in {source, *(shard.parent for shard in shards if shard != source), *shards}:
                watch.add(path)
            return self._build_index()

        self._index = cached_index("shards", source, build, f"reader 3, {options}")
        self.labels = self._index.arrays["labels"]
        self.class_names = PackedNames(self._index.arrays, "classes")
        self._names = PackedNames(self._index.arrays, "images")
        self._ends = self._index.arrays["shard_ends"].tolist()

    def _build_index(self) -> Index:
        names, labels, places, ends = NamePacker(), LabelCollector(), array("q"), []
        with progress("Indexing shards", len(self._shards), " shards") as bar:
            for shard in self._shards:
                for name, label, place in self._samples(shard):
                    names.append(name)
                    labels.append(label_of(label, f"{shard}, image {name}"))
                    places.extend(place)
                ends.append(len(names))
                bar.update()
        if not names:
            raise InputError(f"{self.source} holds no images. Check the path.")
        arrays = {"places": np.array(places).reshape(-1, 2), "shard_ends": np.array(ends)}
        arrays |= names.arrays("images") | labels.arrays()
        return Index(arrays, label_doubt(arrays, self.source))

    @abstractmethod
    def _samples(self, shard: Path) -> Iterator[Sample]: ...

    def _locate(self, index: int) -> tuple[Path, int, int]:
        first, second = self._index.arrays["places"][index].tolist()
        return self._shards[bisect.bisect_right(self._ends, index)], first, second

    def image_name(self, index: int) -> str:
        return self._names[index]

    def describe(self, index: int) -> str:
        return f"{self._locate(index)[0]}, image {self._names[index]}"

    def _layout_digest(self) -> str:
        return self._index.digest


def label_of(value: Any, where: str) -> str:
    try:
        if value is None:
            raise ValueError("the label is missing")
        if isinstance(value, float) and abs(value) > 2**24:
            raise ValueError(f"the label {value} is a float so large that it may have been rounded")
        if not isinstance(value, int | float | str):
            raise ValueError("the label is not a number or a name")
        return label_text(str(value).strip())
    except ValueError as error:
        raise InputError(f"{where}: {error}.") from None
