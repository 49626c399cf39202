"""A checkpoint's files: safetensors, a list of class names, and a manifest with their checksums.

manifest.json                      format version, sizes, checksums, settings and scalars
model.safetensors, model.json      the backbone, as in a run's model/
trainer.safetensors                the backbone's optimizer state, and other named objects' tensors
classes.jsonl                      each class's name, as one JSON string a line
centers-START-STOP.safetensors     those global rows of the centres and their optimizer state
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from recognition.distributed import Shard
from recognition.errors import InputError
from recognition.files import flush_to_disk, sha256_of

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TRAINER_FILE = "trainer.safetensors"
CLASSES_FILE = "classes.jsonl"
BLOCK_BYTES = 64 * 2**20
_DTYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}

FileRecords = dict[str, dict[str, Any]]  # by file name: its size and checksum


class DamagedCheckpoint(InputError):
    """A file is missing, or is not what the manifest says."""


def record_file(path: Path) -> FileRecords:
    flush_to_disk(path)
    return {path.name: {"bytes": path.stat().st_size, "sha256": sha256_of(path)}}


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> FileRecords:
    """As safetensors, straight from the tensors' memory.

    The library copies them twice while it holds the GIL, which would stall training meanwhile.
    """
    header, size = {}, 0
    parts: list[bytes | memoryview] = []
    # The widest first, so that each is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        span = [size, size := size + tensor.nbytes]
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        parts.append(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256()
    with path.open("wb") as file:
        parts.insert(0, len(text).to_bytes(8, "little") + text)
        for part in parts:
            file.write(part)
            digest.update(part)
    flush_to_disk(path)
    return {path.name: {"bytes": 8 + len(text) + size, "sha256": digest.hexdigest()}}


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


def write_class_names(path: Path, names: Iterable[str]) -> None:
    with path.open("w", encoding="ascii") as file:
        file.writelines(f"{json.dumps(name)}\n" for name in names)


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

    def verify(self, name: str) -> Path:
        path = self._existing(name)
        self._compare(path, sha256_of(path))
        return path

    def tensors(self, name: str) -> dict[str, Tensor]:
        path = self._existing(name)
        data = path.read_bytes()
        self._compare(path, hashlib.sha256(data).hexdigest())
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
                    own = target[start - first_row : stop - first_row]
                    own.copy_(block.pop(key)[start - rows.start : stop - rows.start])

    def _existing(self, name: str) -> Path:
        path, size = self.folder / name, self.manifest["files"][name]["bytes"]
        if not path.is_file():
            raise DamagedCheckpoint(f"{path} is missing")
        if path.stat().st_size != size:
            raise DamagedCheckpoint(f"{path} has {path.stat().st_size:,} bytes, not {size:,}")
        return path

    def _compare(self, path: Path, digest: str) -> None:
        if digest != self.manifest["files"][path.name]["sha256"]:
            raise DamagedCheckpoint(f"{path} does not match its checksum")


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
