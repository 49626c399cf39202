"""A checkpoint's files: safetensors, a list of class names, and a manifest with their checksums.

manifest.json                      format version, sizes, checksums, settings and scalars
model.safetensors, model.json      the backbone, as in a run's model/
trainer.safetensors                the backbone's optimizer state, and other named objects' tensors
classes.jsonl                      each class's name, as one JSON string a line
rank-N.safetensors                 that rank's own state of the user's classes, if they have any
centers-START-STOP.safetensors     those global rows of the centres and their optimizer state
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from recognition.distributed import Shard
from recognition.errors import InputError
from recognition.files import flush_to_disk, sha256_of
from recognition.models.description import Facts
from recognition.models.folder import DESCRIPTION_FILE, WEIGHTS_FILE, save_tensors, save_weights
from recognition.runs.migration import migrated_manifest
from recognition.storage import fetched, read_bytes

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TRAINER_FILE = "trainer.safetensors"
CLASSES_FILE = "classes.jsonl"
BLOCK_BYTES = 64 * 2**20
FileRecords = dict[str, dict[str, Any]]  # by file name: its size and checksum


class DamagedCheckpoint(InputError):
    """A file is missing, or is not what the manifest says."""


def record_file(path: Path) -> FileRecords:
    flush_to_disk(path)
    return {path.name: {"bytes": path.stat().st_size, "sha256": sha256_of(path)}}


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> FileRecords:
    save_tensors(path, tensors)
    return record_file(path)


def write_rows(folder: Path, first_row: int, tensors: Mapping[str, Tensor]) -> FileRecords:
    """Tensors of equal length, whose first row is the global `first_row`, in blocks."""
    (count,) = {len(tensor) for tensor in tensors.values()}
    per_block = max(1, BLOCK_BYTES // sum(tensor[0].nbytes for tensor in tensors.values()))
    records: FileRecords = {}
    for start in range(0, count, per_block):
        stop = min(start + per_block, count)
        path = folder / f"centers-{first_row + start:010d}-{first_row + stop:010d}.safetensors"
        records |= write_tensors(path, {name: rows[start:stop] for name, rows in tensors.items()})
    return records


def write_manifest(folder: Path, content: Mapping[str, Any]) -> None:
    manifest = {"format_version": FORMAT_VERSION, **content}
    text = json.dumps({**manifest, "sha256": _digest(manifest)}, indent=1)
    (folder / MANIFEST).write_text(text + "\n", encoding="ascii")
    flush_to_disk(folder / MANIFEST)
    flush_to_disk(folder)


class CheckpointReader:
    """Checks each file as it is read. Raises DamagedCheckpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
            version, digest = self.manifest["format_version"], self.manifest.pop("sha256", None)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{folder / MANIFEST} is missing or cut short") from error
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise InputError(
                f"{folder} has format version {version}, and this release reads up to version "
                f"{FORMAT_VERSION}. Upgrade the package."
            )
        if digest != _digest(self.manifest):
            raise DamagedCheckpoint(f"{folder / MANIFEST} does not match its checksum")
        self.manifest = migrated_manifest(self.manifest)

    def verify(self, name: str) -> Path:
        path = fetched(self.folder / name)
        if not path.is_file():
            raise DamagedCheckpoint(f"{path} is missing")
        self._compare(path, path.stat().st_size, sha256_of(path))
        return path

    def tensors(self, name: str) -> dict[str, Tensor]:
        path = self.folder / name
        try:
            data = read_bytes(path)
        except (FileNotFoundError, IsADirectoryError):
            raise DamagedCheckpoint(f"{path} is missing") from None
        self._compare(path, len(data), hashlib.sha256(data).hexdigest())
        return safetensors.torch.load(data)

    def class_names(self) -> Iterator[str]:
        with self.verify(CLASSES_FILE).open(encoding="ascii") as lines:
            yield from map(json.loads, lines)

    def blocks(self) -> Iterator[tuple[Shard, str]]:
        """The global rows and the name of each block, in order."""
        for name in sorted(self.manifest["files"]):
            if match := re.fullmatch(r"centers-([0-9]+)-([0-9]+)\.safetensors", name):
                yield Shard(int(match[1]), int(match[2])), name

    def read_rows(self, first_row: int, targets: Mapping[str, Tensor]) -> None:
        """Fill tensors whose first row is the global `first_row`, a block at a time."""
        (count,) = {len(target) for target in targets.values()}
        for rows, name in self.blocks():
            start, stop = max(rows.start, first_row), min(rows.stop, first_row + count)
            if start < stop:
                block = self.tensors(name)
                for key, target in targets.items():
                    part = target[start - first_row : stop - first_row]
                    part.copy_(block.pop(key)[start - rows.start : stop - rows.start])

    def _compare(self, path: Path, size: int, digest: str) -> None:
        expected = self.manifest["files"][path.name]
        if size != expected["bytes"]:
            raise DamagedCheckpoint(f"{path} has {size:,} bytes, not {expected['bytes']:,}")
        if digest != expected["sha256"]:
            raise DamagedCheckpoint(f"{path} does not match its checksum")


def changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The saved value and the new, by key."""
    now = json.loads(json.dumps(now))
    keys = [key for key in sorted({*saved, *now}) if saved.get(key) != now.get(key)]
    return {key: [saved.get(key), now.get(key)] for key in keys}


def listed(changed: Mapping[str, list[Any]]) -> str:
    shown = partial(json.dumps, ensure_ascii=False)
    return "\n".join(
        f"  {key}: {shown(saved)} in the checkpoint, {shown(now)} now"
        for key, (saved, now) in changed.items()
    )


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


@dataclass
class Snapshot:
    """A rank's part of a checkpoint. Nearly all but the centres is left to rank 0."""

    first_row: int
    rows: Mapping[str, Tensor]
    values: dict[str, Any]  # for the manifest
    model: tuple[dict[str, Tensor], Mapping[str, Any], Facts] | None = None  # with its spec
    tensors: dict[str, Tensor] = field(default_factory=dict)
    own_file: str = TRAINER_FILE  # for `tensors`

    def write(self, folder: Path, class_names: Path) -> FileRecords:
        records = write_rows(folder, self.first_row, self.rows) if self.rows else {}
        if self.tensors or self.model is not None:
            records |= write_tensors(folder / self.own_file, self.tensors)
        if self.model is None:
            return records
        if not all(tensor.isfinite().all() for tensor in self.model[0].values()):
            raise InputError(
                f"The backbone's weights are not finite at step {self.values['step']}, so they are "
                "not saved. Start a new run with continue_from=CHECKPOINT and a lower optimizer.lr."
            )
        save_weights(folder, *self.model)
        shutil.copyfile(class_names, folder / CLASSES_FILE)
        for name in (WEIGHTS_FILE, DESCRIPTION_FILE, CLASSES_FILE):
            records |= record_file(folder / name)
        return records
