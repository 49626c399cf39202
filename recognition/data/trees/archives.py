"""The members of zips and tars: listing them once, and then reading any of them in place."""

import bz2
import gzip
import lzma
import os
import struct
import tarfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from stat import S_ISLNK
from typing import Any, NamedTuple

from recognition.data.images import is_image_name
from recognition.errors import InputError

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".tgz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_READ_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError, zlib.error, lzma.LZMAError)
_HEADER_ERRORS = (
    *(ValueError, LookupError, OverflowError, MemoryError, RecursionError),
    *(NotImplementedError, struct.error),
)
_ZIP_IS_ENCRYPTED, _ZIP_IS_UTF8 = 0x1, 0x800
_ZIP_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of a name and an extra
_USUAL_ZIP_HEADER_BYTES = 256
_MOST_KEPT_OPEN = 256  # A process may often have only 1,024 files open.
IN_TAR = -1


class Place(NamedTuple):
    """Where a member lies. In a tar, `offset` is that of its bytes; in a zip, of its header."""

    archive: int
    offset: int
    size: int
    stored_size: int
    method: int = IN_TAR  # or the zip's compression
    checksum: int = 0


def is_compressed(archive: Path) -> bool:
    return archive.suffix.lower() in _OPENERS


def members_of(archive: Path, number: int) -> Iterator[tuple[str, Place]]:
    """Each file's path and place. `number` is the archive's among those of its set."""
    lister = _zip_members if archive.suffix.lower() == ".zip" else _tar_members
    offset = 0
    try:
        for path, place in lister(archive, number):
            offset = place.offset
            yield "/".join(part for part in path.split("/") if part not in ("", ".")), place
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{archive} cannot be read: {error.strerror}.") from error
    except (*_READ_ERRORS, *_HEADER_ERRORS) as error:
        raise InputError(
            f"{archive} is truncated or damaged at or after offset {offset}: {error}. Copy it "
            "again. If it came in several pieces, join them first."
        ) from error


def _zip_members(archive: Path, number: int) -> Iterator[tuple[str, Place]]:
    with zipfile.ZipFile(archive) as file:
        members = file.infolist()
    for member in members:
        name = member.filename
        if not member.flag_bits & _ZIP_IS_UTF8:  # As unzip would name it: macOS sets no flag.
            name = name.encode("cp437").decode("utf-8", "surrogateescape")
        name = name.replace("\\", "/")
        if name.endswith("/"):
            continue
        if is_image_name(name) and (obstacle := _obstacle_in_zip(member)):
            raise InputError(f"{archive}: {name} {obstacle}. Unpack it, and name the folder.")
        place = Place(
            archive=number,
            offset=member.header_offset,
            size=member.file_size,
            stored_size=member.compress_size,
            method=member.compress_type,
            checksum=member.CRC,
        )
        yield name, place


def _obstacle_in_zip(member: zipfile.ZipInfo) -> str | None:
    if member.flag_bits & _ZIP_IS_ENCRYPTED:
        return "has a password"
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return "is compressed by another method than deflate"
    return "is a link" if S_ISLNK(member.external_attr >> 16) else None


def _open_tar(archive: Path) -> Any:
    return _OPENERS.get(archive.suffix.lower(), open)(archive, "rb")


def _tar_members(archive: Path, number: int) -> Iterator[tuple[str, Place]]:
    with _open_tar(archive) as file, tarfile.open(fileobj=file, mode="r:") as tar:
        for member in tar:
            if member.size < 0 or tar.offset <= member.offset:
                raise tarfile.ReadError("a member has an impossible size")
            stored = tar.getmember(member.linkname) if member.islnk() else member
            if stored.isreg() and not stored.issparse():
                yield member.name, Place(number, stored.offset_data, stored.size, stored.size)
            elif is_image_name(member.name) and not member.isdir():
                raise InputError(
                    f"{archive}: {member.name} at offset {member.offset} is not a regular file. "
                    "Make the archive with tar --dereference."
                )
        # tarfile takes a damaged or missing header for the end of the archive.
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end mark")


class Archives:
    """Reads members by their places. Compressed tars are quick only if they are read in order."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self._is_compressed = list(map(is_compressed, paths))
        self._descriptors: dict[int, int] = {}
        self._stream: tuple[tuple[int, int], Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.paths,)

    def read(self, place: Place) -> bytes:
        """Raises ValueError, whose text is the cause, if the member cannot be read."""
        try:
            if place.method == IN_TAR:
                content = self._bytes_at(place.archive, place.offset, place.size)
            else:
                content = self._unzipped(place)
        except (*_READ_ERRORS, struct.error) as error:
            raise ValueError(str(error)) from error
        if len(content) != place.size:
            raise ValueError("the archive is truncated")
        return content

    def _unzipped(self, place: Place) -> bytes:
        stored_size = min(place.stored_size, 2 * place.size + 1024)  # whatever a header claims
        block = self._bytes_at(place.archive, place.offset, _USUAL_ZIP_HEADER_BYTES + stored_size)
        signature, name_bytes, extra_bytes = _ZIP_HEADER.unpack_from(block)
        start = _ZIP_HEADER.size + name_bytes + extra_bytes
        if start <= _USUAL_ZIP_HEADER_BYTES:
            content = block[start : start + stored_size]
        else:
            content = self._bytes_at(place.archive, place.offset + start, stored_size)
        if place.method == zipfile.ZIP_DEFLATED:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(content, place.size + 1)
        if signature != b"PK\3\4" or zlib.crc32(content) != place.checksum:
            raise ValueError("its checksum is wrong, so the archive is damaged")
        return content

    def _bytes_at(self, archive: int, offset: int, size: int) -> bytes:
        if self._is_compressed[archive]:
            # Forked processes must not share a position in a file.
            if self._stream is None or self._stream[0] != (os.getpid(), archive):
                self._stream = (os.getpid(), archive), _open_tar(self.paths[archive])
            self._stream[1].seek(offset)
            return self._stream[1].read(size)
        if archive in self._descriptors:
            return os.pread(self._descriptors[archive], size, offset)
        descriptor = os.open(self.paths[archive], os.O_RDONLY)
        if len(self._descriptors) < _MOST_KEPT_OPEN:
            weakref.finalize(self, os.close, descriptor)
            self._descriptors[archive] = descriptor
            return os.pread(descriptor, size, offset)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
