"""MXNet's RecordIO container: reading and writing one record.

A record is one or more parts: u32 magic, u32 (continuation << 29 | length), the bytes, and zeros
up to a multiple of 4. It starts with u32 flag, f32 label, u64 id, u64 id2; then come `flag` more
f32 labels, then the payload.
"""

import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from recognition.data.images import MAX_IMAGE_BYTES
from recognition.errors import InputError

MAGIC = 0xCED7230A
MAGIC_BYTES = struct.pack("<I", MAGIC)
LENGTH_BITS = 29
LENGTH_MASK = 2**LENGTH_BITS - 1
PART_HEADER = struct.Struct("<II")
RECORD_HEADER = struct.Struct("<IfQQ")
_UP_TO_FLAG = struct.Struct("<III")
WHOLE, FIRST, MIDDLE, LAST = range(4)
MAX_RECORD_BYTES = MAX_IMAGE_BYTES
MAX_EXACT_LABEL = 2**24  # float32 rounds whole numbers above this


class Record(NamedTuple):
    label: float  # the first, if there are several
    payload: bytes
    end: int  # the offset of the next record


def read_record(read: Callable[[int, int], bytes], offset: int, path: Path) -> Record:
    """The record at `offset`, where `read(size, offset)` reads from the file `path`."""
    pieces: list[bytes] = []
    position, size = offset, 0
    while True:
        header = read(PART_HEADER.size, position)
        if len(header) < PART_HEADER.size:
            raise truncated(path, offset)
        magic, word = PART_HEADER.unpack(header)
        kind, length = word >> LENGTH_BITS, word & LENGTH_MASK
        if magic != MAGIC:
            raise InputError(
                f"{path}: wrong magic number at offset {position}. The file is damaged, or is not "
                "RecordIO. Copy or pack it again."
            )
        if kind not in ((MIDDLE, LAST) if pieces else (WHOLE, FIRST)):
            raise _damaged(path, offset, "has its parts out of order")
        size += length + (len(MAGIC_BYTES) if pieces else 0)
        if size > MAX_RECORD_BYTES:
            raise _damaged(path, offset, f"is larger than the limit of {MAX_RECORD_BYTES:,} bytes")
        pieces.append(read(length, position + PART_HEADER.size))
        if len(pieces[-1]) < length:
            raise truncated(path, offset)
        position += PART_HEADER.size + length + -length % 4
        if kind in (WHOLE, LAST):
            break
    data = MAGIC_BYTES.join(pieces)
    if len(data) < RECORD_HEADER.size:
        raise _damaged(path, offset, "is too short to hold a label")
    flag, label, _, _ = RECORD_HEADER.unpack_from(data)
    start = RECORD_HEADER.size + 4 * flag
    if start > len(data):
        raise _damaged(path, offset, f"is too short for its {flag} labels")
    if flag:
        (label,) = struct.unpack_from("<f", data, RECORD_HEADER.size)
    return Record(label, data[start:], position)


def whole_payload(data: bytes) -> bytes | None:
    """The usual case of `read_record`, faster: `data` starts with a sound record of one part."""
    if len(data) < _UP_TO_FLAG.size:
        return None
    magic, word, flag = _UP_TO_FLAG.unpack_from(data)
    # In a record of several parts, the word is far larger than any length.
    start, end = PART_HEADER.size + RECORD_HEADER.size + 4 * flag, PART_HEADER.size + word
    return data[start:end] if magic == MAGIC and start <= end <= len(data) else None


def truncated(path: Path, offset: int) -> InputError:
    return InputError(
        f"{path} ends inside the record at offset {offset}: the file is truncated. "
        "Copy or download it again."
    )


def _damaged(path: Path, offset: int, problem: str) -> InputError:
    return InputError(f"{path}: the record at offset {offset} {problem}. Copy or pack it again.")


def format_record(label: float | Sequence[float], record_id: int, payload: bytes = b"") -> bytes:
    """The bytes that MXNet writes for this record."""
    if isinstance(label, Sequence):
        header = RECORD_HEADER.pack(len(label), 0, record_id, 0)
        header += struct.pack(f"<{len(label)}f", *label)
    else:
        header = RECORD_HEADER.pack(0, label, record_id, 0)
    data = header + payload
    pieces, start, found = [], 0, data.find(MAGIC_BYTES)
    while found >= 0:
        if found % 4 == 0:
            pieces.append(data[start:found])
            start = found + 4
        found = data.find(MAGIC_BYTES, found + 1)
    pieces.append(data[start:])
    kinds = [FIRST, *[MIDDLE] * (len(pieces) - 2), LAST] if len(pieces) > 1 else [WHOLE]
    return b"".join(
        PART_HEADER.pack(MAGIC, kind << LENGTH_BITS | len(piece)) + piece + bytes(-len(piece) % 4)
        for kind, piece in zip(kinds, pieces, strict=True)
    )
