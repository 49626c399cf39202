"""WebDataset tar shards."""

import gzip
import itertools
import json
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from recognition.data.formats.shards import Sample, Shards
from recognition.data.images import check_image_bytes, is_image_name
from recognition.data.text.columns import identity_candidates
from recognition.errors import InputError

_LABEL_MEMBERS = ("cls", "cls.txt", "label", "identity", "id", "json", "txt")
_MAX_LABEL_BYTES = 2**20
_TAR_ERRORS = (tarfile.TarError, EOFError, OSError, zlib.error)
_HEADER_ERRORS = (ValueError, LookupError, OverflowError, MemoryError, RecursionError)


def _open_tar(shard: Path) -> IO[bytes] | gzip.GzipFile:
    return shard.open("rb") if shard.suffix.lower() == ".tar" else gzip.open(shard)


class TarShards(Shards):
    """A sample is `key.jpg` with `key.cls` or `key.json`; or `identity/name.jpg` alone."""

    format = "WebDataset tar"
    _open: tuple[tuple[int, Path], IO[bytes] | gzip.GzipFile] | None = None

    def _samples(self, shard: Path) -> Iterator[Sample]:
        return tar_samples(shard, self._options.label_column)

    def encoded(self, index: int) -> bytes:
        shard, offset, size = self._locate(index)
        check_image_bytes(size, self.describe(index))
        try:
            # Forked processes must not share a file position.
            if self._open is None or self._open[0] != (os.getpid(), shard):
                self._open = (os.getpid(), shard), _open_tar(shard)
            self._open[1].seek(offset)
            return self._open[1].read(size)
        except _TAR_ERRORS as error:
            raise InputError(f"{self.describe(index)} cannot be read: {error}.") from error


def tar_samples(shard: Path, field: str | None = None) -> Iterator[Sample]:
    """`field` is the key of the label in each sample's JSON."""
    images, texts = _tar_members(shard)
    kinds = ("json",) if field else _LABEL_MEMBERS
    folders: dict[str, str] = {}
    for name, place in images:
        # WebDataset's key ends at the first dot, but real file names hold dots too.
        folder, slash, file = name.rpartition("/")
        keys = (name.rpartition(".")[0], folder + slash + file.partition(".")[0])
        members = (f"{key}.{kind}" for key in keys for kind in kinds)
        member = next((member for member in members if member in texts), None)
        if member is not None:
            label = _member_label(texts[member], member, shard, field)
        elif field:
            label = None
        elif folder and not any(text.endswith(".cls") for text in itertools.islice(texts, 8)):
            label = folder.rpartition("/")[2]
            if folders.setdefault(label, folder) != folder:
                raise InputError(
                    f"{shard}: it is unclear whether {folders[label]} and {folder} are one person. "
                    "Unpack the archive, and name the folder that holds the identities."
                )
        else:
            raise InputError(
                f"{shard}: {name} at offset {place[0]} has no label. Add {keys[0]}.cls."
            )
        yield name, label, place


def _tar_members(shard: Path) -> tuple[list[tuple[str, tuple[int, int]]], dict[str, bytes]]:
    """The images with their offsets and sizes, and the contents of what may be labels."""
    images, texts, offset = [], {}, 0
    try:
        with _open_tar(shard) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                offset, name = member.offset, member.name.removeprefix("./")
                if member.size < 0 or archive.offset <= offset:
                    raise tarfile.ReadError("a member has an impossible size")
                if member.isdir() or "/." in f"/{name}" or name.startswith("__MACOSX/"):
                    continue
                if is_image_name(name):
                    stored = archive.getmember(member.linkname) if member.islnk() else member
                    if not stored.isreg() or stored.issparse():
                        raise InputError(
                            f"{shard}: {name} at offset {offset} is not a regular file. "
                            "Make the archive with tar --dereference."
                        )
                    images.append((name, (stored.offset_data, stored.size)))
                elif name.endswith(_LABEL_MEMBERS) and member.size <= _MAX_LABEL_BYTES:
                    file.seek(member.offset_data)
                    texts[name] = file.read(member.size)
            # tarfile takes a damaged or missing header for the end of the archive.
            offset = archive.offset
            file.seek(offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except InputError:
        raise
    except (*_TAR_ERRORS, *_HEADER_ERRORS) as error:
        raise InputError(
            f"{shard} is truncated or damaged at or after offset {offset}: {error}. Copy it again."
        ) from error
    return images, texts


def _member_label(content: bytes, member: str, shard: Path, field: str | None) -> Any:
    try:
        if not member.endswith(".json"):
            return content.decode("utf-8-sig")
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{shard}: {member} cannot be read: {error}.") from error
    if not isinstance(fields, dict):
        return fields
    names = list(fields)
    keys = [field] if field else [names[column] for column in identity_candidates(names)]
    return fields.get(keys[0]) if keys else None
