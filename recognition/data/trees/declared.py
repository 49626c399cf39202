"""Labels that files in a tree declare: a table of them, or a small file beside each image."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from recognition.data.index.cache import Watch
from recognition.data.text.columns import (
    COMPARED_ROWS,
    ListOptions,
    chosen_column,
    identity_candidates,
    identity_column,
)
from recognition.data.text.image_lists import ImageList, label_of
from recognition.data.text.matching import match_names
from recognition.data.text.paths import portable_path
from recognition.data.trees.paths import HUB_TABLES, LABEL_FILES, TABLES
from recognition.data.trees.tree import Tree
from recognition.errors import InputError

BESIDE = "files"  # the choice of the files beside the images
_MOST_TRIED_TABLES = 16
_TRIED_JSON_FILES = 100
_HUB_PATH = "file_name"


@dataclass(frozen=True)
class Declared:
    labels: Sequence[str | None]  # of each image of the tree
    choice: str  # the value of --labels-from that takes them
    origin: str  # in words


class Declarations:
    def __init__(self, tree: Tree, options: ListOptions, watch: Watch) -> None:
        self._tree, self._options, self._watch = tree, options, watch
        self._texts = {path: number for number, path in enumerate(tree.texts)}

    def beside_images(self) -> Declared | None:
        """Those in KEY.cls or KEY.json, as WebDataset has them."""
        suffixes = (".json",) if self._options.label_column else LABEL_FILES
        if not any(path.endswith(suffixes) for path in self._texts):
            return None
        files = [self._file_beside(path, suffixes) for path in self._tree.images]
        wanted = self._tree.in_stored_order("texts", {file for file in files if file is not None})
        if not wanted:
            return None
        records = [file for file in wanted if self._tree.texts[file].endswith(".json")]
        key = self._identity_key([self._content(file) for file in records[:_TRIED_JSON_FILES]])
        if (
            key is None
            and len(records) == len(wanted)
            and isinstance(self._content(wanted[0]), dict)
        ):
            return None
        labels = {}
        for file in wanted:
            content = self._content(file)
            value = content.get(key) if isinstance(content, dict) else content
            labels[file] = label_of(value, self._tree.source / self._tree.texts[file])
        origin = f"the file beside each image, such as {self._tree.texts[wanted[0]]}"
        return Declared([None if f is None else labels[f] for f in files], BESIDE, origin)

    def in_hub_tables(self) -> Declared | None:
        """Those in the metadata.csv or metadata.jsonl of the Hub's imagefolder."""
        tables = [path for path in self._texts if PurePosixPath(path).name.lower() in HUB_TABLES]
        entries = [entry for table in tables for entry in self._entries(table, needs_header=True)]
        return self._matched(entries, tables[0]) if entries else None

    def in_table(self, table: str) -> Declared:
        found = [path for path in self._texts if f"/{path}".endswith(f"/{table}")]
        if not found:
            raise InputError(
                f"{self._tree.source} has no table {table!r} to take labels from. Give the path of "
                f"a table in it, a depth of folders such as 1, or the word 'parent' or '{BESIDE}'."
            )
        return self._matched([entry for path in found for entry in self._entries(path)], found[0])

    def in_other_tables(self, depth: int) -> Iterator[Declared]:
        """Those in any table, at most `depth` folders down, that labels most of the images."""
        tables = (path for path in self._texts if path.lower().endswith(TABLES))
        shallow = (path for path in tables if path.count("/") <= depth)
        for table in islice(shallow, _MOST_TRIED_TABLES):
            with suppress(InputError):  # It is a licence, or a list of pairs or of landmarks.
                found = self._matched(list(self._entries(table)), table)
                given = [label for label in found.labels if label is not None]
                if 2 * len(given) >= len(found.labels) and 1 < len(set(given)) < len(given):
                    yield found

    def _file_beside(self, image: str, suffixes: Sequence[str]) -> int | None:
        # WebDataset's key ends at the first dot, but real file names hold dots too.
        folder, slash, name = image.rpartition("/")
        keys = (image.rpartition(".")[0], folder + slash + name.partition(".")[0])
        paths = (key + suffix for key in keys for suffix in suffixes)
        return next((self._texts[path] for path in paths if path in self._texts), None)

    def _content(self, file: int) -> Any:
        path, content = self._tree.texts[file], self._tree.text(file, self._watch)
        try:
            return json.loads(content) if path.endswith(".json") else content.decode("utf-8-sig")
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self._tree.source / path} cannot be read: {error}.") from error

    def _identity_key(self, records: Sequence[Any]) -> str | None:
        records = [record for record in records if isinstance(record, dict)]
        if not records:
            return None
        header = list(dict.fromkeys([_HUB_PATH, *records[0]]))
        if choice := self._options.label_column:
            return header[chosen_column(header, len(header), choice, self._tree.source)]

        def values(column: int) -> list[object]:
            return [record.get(header[column]) for record in records[:COMPARED_ROWS]]

        column = identity_column(header, 0, values, self._tree.source)
        return None if column is None else header[column]

    def _entries(self, table: str, needs_header: bool = False) -> Iterator[tuple[str, str]]:
        """Each row's path in the tree, and its label."""
        path, content = self._tree.source / table, self._tree.text(self._texts[table], self._watch)
        if table.lower().endswith(".jsonl"):
            entries = self._json_entries(path, content)
        else:
            listed = ImageList(path, self._options, warns=False, content=content)
            is_headed = self._options.label_column or identity_candidates(listed.table.header)
            entries = listed.entries() if is_headed or not needs_header else iter(())
        folder, slash, _ = table.rpartition("/")
        return ((folder + slash + name, label) for name, label in entries)

    def _json_entries(self, path: Path, content: bytes) -> Iterator[tuple[str, str]]:
        rows = {}
        for number, line in enumerate(content.splitlines(), 1):
            try:
                if line.strip():
                    row = json.loads(line)
                    rows[number] = portable_path(row[self._options.path_column or _HUB_PATH]), row
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                raise InputError(
                    f'{path}, line {number}: expected {{"{_HUB_PATH}": ..., "label": ...}}.'
                ) from None
        if key := self._identity_key([row for _, row in rows.values()]):
            for number, (name, row) in rows.items():
                yield name, label_of(row.get(key), f"{path}, line {number}")

    def _matched(self, entries: Sequence[tuple[str, str]], table: str) -> Declared:
        source, images = self._tree.source / table, self._tree.images
        labels: dict[str, str] = {}
        for name, label in entries:
            if labels.setdefault(name, label) != label:
                raise InputError(f"{source} gives {name} two labels. Keep one of its rows.")
        names = list(labels)
        rows = match_names(images, names, source)
        if names and rows.max() < 0:  # The paths start in a folder beside the table.
            folder = table[: table.rfind("/") + 1]
            rows = match_names(images, [name.removeprefix(folder) for name in names], source)
        if rows.max() < 0:
            raise InputError(
                f"{source} labels none of the images beside it, such as {images[0]}. Give each "
                "row the path of an image and a label."
            )
        found = [labels[names[row]] if row >= 0 else None for row in rows.tolist()]
        return Declared(found, table, f"the table {table}")
