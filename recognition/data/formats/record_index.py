"""Building the index of a .rec file: the key, offset and class of every image.

A record is an image if it has a payload. Header and identity records are never trusted, because
their float32 counts are rounded above 2²⁴.
"""

import itertools
import mmap
from array import array
from pathlib import Path

import numpy as np

from recognition.data.formats import records
from recognition.data.index.cache import Index
from recognition.data.text.columns import find_column
from recognition.data.text.tables import Table, is_number, read_plain_integers, whole_number
from recognition.errors import InputError
from recognition.terminal import progress

_CHUNK_RECORDS = 16_384
_HEADER_WORDS = 9  # the part's header, the record's header, and the first of several labels


def build_record_index(rec: Path, idx: Path | None) -> Index:
    """Arrays `keys`, `offsets` and `labels` in key order, and each class's `raw_labels`."""
    if rec.stat().st_size == 0:
        raise InputError(f"{rec} is empty (0 bytes). Copy or pack it again.")
    with rec.open("rb") as file:
        scanner = _Scanner(rec, idx, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    if idx is None:
        offsets = scanner.walk()
        keys = np.arange(len(offsets), dtype=np.uint64)
    else:
        keys, offsets = read_idx(idx)
    # Narrowed at once and not copied again: at this size, new memory takes much of the time.
    keys = keys.astype(np.uint32 if keys.max() < 2**32 else np.uint64)
    offsets = np.ascontiguousarray(offsets)
    raw_labels, is_image, listed_bytes = scanner.read_headers(offsets)

    notes = []
    if listed_bytes < scanner.size:
        notes.append(
            f"{idx} lists only {listed_bytes:,} of the {scanner.size:,} bytes of {rec.name}, and "
            "the rest is not used. If that is not meant, delete the index."
        )
    chosen: np.ndarray | slice
    if np.all(keys[1:] > keys[:-1]):
        first = int(is_image.argmax())
        run = slice(first, first + np.count_nonzero(is_image))
        chosen = run if is_image[run].all() else is_image
    else:
        order = np.argsort(keys, kind="stable")
        ordered = keys[order]
        last_of_key = np.append(ordered[1:] != ordered[:-1], True)
        if not last_of_key.all():
            notes.append(
                f"{idx} repeats keys, such as {ordered[~last_of_key][0]}. As in MXNet the last "
                "line of a key counts. To use every record, delete the index."
            )
        chosen = order[last_of_key & is_image[order]]
    keys, offsets, raw_labels = keys[chosen], offsets[chosen], raw_labels[chosen]
    if len(keys) == 0:
        raise InputError(f"{rec} holds no images: no record from offset 0 on has a payload.")
    distinct, labels = _number_labels(raw_labels)
    arrays = {"keys": keys, "offsets": offsets, "labels": labels, "raw_labels": distinct}
    return Index(arrays, notes)


def _number_labels(raw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like np.unique with its inverse, in linear time where an identity's images are adjacent."""
    starts = np.flatnonzero(np.append(True, raw[1:] != raw[:-1]))
    distinct, classes = np.unique(raw[starts], return_inverse=True)
    return distinct, np.repeat(classes.astype(np.int32), np.diff(starts, append=len(raw)))


def read_idx(idx: Path) -> tuple[np.ndarray, np.ndarray]:
    """Keys and offsets in the order of the file, as uint64."""
    pairs = read_plain_integers(idx, np.uint64, delimiter="\t", encoding="ascii")
    if pairs is not None and pairs.shape[1] == 2:
        return pairs[:, 0], pairs[:, 1]
    table, values = _idx_table(idx), array("Q")
    key, offset = (find_column(table.header, name) for name in ("key", "offset"))
    for row in table:
        numbers = list(map(whole_number, row.fields))
        if key is not None and offset is not None:
            numbers = numbers[key : key + 1] + numbers[offset : offset + 1]
        elif offset == 0:
            numbers.reverse()
        pair = [number for number in numbers if number is not None and 0 <= number < 2**64]
        if not len(numbers) == len(pair) == 2:
            raise table.error(
                row, "expected a key and an offset. Delete the index and it will be rebuilt."
            )
        values.extend(pair)
    if not values:
        raise InputError(f"{idx} lists no records. Delete it and it will be rebuilt.")
    pairs = np.frombuffer(values, np.uint64).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]


def _idx_table(idx: Path) -> Table:
    return Table(idx, lambda fields: bool(fields) and is_number(fields[0]))


class _Scanner:
    def __init__(self, rec: Path, idx: Path | None, data: mmap.mmap) -> None:
        self._rec, self._idx, self._data = rec, idx, data
        self.size = len(data)
        if data[:4] != records.MAGIC_BYTES or self.size < 4 * _HEADER_WORDS:
            self._record_at(0)  # Blame the right file, before the index can seem foreign.

    def _record_at(self, offset: int) -> records.Record:
        return records.read_record(lambda n, at: self._data[at : at + n], offset, self._rec)

    def walk(self) -> np.ndarray:
        """The offset of every record."""
        offsets, position, released = array("Q"), 0, 0
        with progress(f"Walking {self._rec.name}", self.size, "B") as bar:
            while position < self.size:
                offsets.append(position)
                position = self._record_at(position).end
                if position - released > 2**26:
                    self._data.madvise(mmap.MADV_DONTNEED)
                    bar.update(position - released)
                    released = position
        return np.frombuffer(offsets, np.uint64)

    def read_headers(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Each record's label, whether it has a payload, and the bytes that all of them take."""
        labels = np.empty(len(offsets), np.float32)
        is_image = np.empty(len(offsets), bool)
        # In file order, so that a disk reads forward.
        order = None if np.all(offsets[1:] >= offsets[:-1]) else np.argsort(offsets, kind="stable")
        total = 0
        with progress(f"Indexing {self._rec.name}", len(offsets), " records") as bar:
            for start in range(0, len(offsets), _CHUNK_RECORDS):
                stop = min(start + _CHUNK_RECORDS, len(offsets))
                entries = np.arange(start, stop) if order is None else order[start:stop]
                labels[entries], is_image[entries], size = self._chunk(offsets[entries], entries)
                total += size
                # Or the whole file would count as this process's memory.
                self._data.madvise(mmap.MADV_DONTNEED)
                bar.update(stop - start)
        return labels, is_image, total

    def _chunk(
        self, offsets: np.ndarray, entries: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, int]:
        words = np.frombuffer(self._data, "<u4", self.size // 4)
        starts = np.minimum(offsets, self.size).astype(np.int64)
        headers = words.take(starts[:, None] // 4 + np.arange(_HEADER_WORDS), mode="clip")
        lengths = headers[:, 1].astype(np.int64)  # past the limit if the record has several parts
        payloads = lengths - records.RECORD_HEADER.size - 4 * headers[:, 2].astype(np.int64)
        labels = np.where(headers[:, 2] > 0, headers[:, 8], headers[:, 3]).view(np.float32)
        sizes = records.PART_HEADER.size + lengths + -lengths % 4
        plain = (headers[:, 0] == records.MAGIC) & (starts % 4 == 0) & (payloads >= 0)
        plain &= (lengths <= records.MAX_RECORD_BYTES) & (starts + sizes <= self.size)
        for i in np.flatnonzero(~plain).tolist():
            offset = int(offsets[i])
            self._check_start(offset, int(entries[i]))
            record = self._record_at(offset)
            labels[i], payloads[i] = record.label, len(record.payload)
            sizes[i] = record.end - offset
        return labels, payloads > 0, int(sizes.sum())

    def _check_start(self, offset: int, entry: int) -> None:
        if self._idx is None:
            return
        header = self._data[offset : offset + records.PART_HEADER.size]
        if len(header) < records.PART_HEADER.size:
            problem = (
                f"is at or past the end of {self._rec.name} ({self.size:,} bytes). That file is "
                "truncated, or the index belongs to another. Copy both again."
            )
        else:
            magic, word = records.PART_HEADER.unpack(header)
            kind = word >> records.LENGTH_BITS
            if magic == records.MAGIC and offset % 4 == 0 and kind <= records.FIRST:
                return
            problem = (
                f"is not the start of a record in {self._rec.name}. The index may belong to "
                "another file, or the record is damaged. Delete the index and it will be rebuilt."
            )
        row = next(itertools.islice(_idx_table(self._idx), entry, None), None)
        raise InputError(
            f"{self._idx}, line {row.line if row else entry + 1}: offset {offset} {problem}"
        )
