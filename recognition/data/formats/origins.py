"""The names that a packed set's images had before they were packed.

The file has one JSON value a line: a header, and then each image's name, in the order of the keys.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

from recognition.data.index.cache import Index, Watch, cached_index
from recognition.data.index.names import NamePacker, PackedNames

ORIGINS_FILE = "sources.jsonl"
ORIGINS_VERSION = 1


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
