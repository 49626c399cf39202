"""Opening a long RecordIO file, whose records carry their own number in place of a JPEG."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from recognition.benchmark.measure import in_new_process, process_peak_bytes
from recognition.data import Augmentation, RecordIODataset, TrainingBatches
from recognition.data.formats.records import MAGIC, format_record
from recognition.data.index.cache import cache_folder
from recognition.errors import check_range

_IMAGES_PER_IDENTITY = 20
_STEPS = (40, 400)  # after which a worker's own memory is read; each has 1,024 samples
_RECORD = np.dtype("<u4, <u4, <u4, <f4, <u8, <u8, <u8")


@dataclass(frozen=True)
class IndexResult:
    records: int
    first_open_seconds: float  # the best of the repeats
    first_open_peak_gib: float
    cached_open_seconds: float
    resident_bytes_a_record: float  # once the whole index has been read
    worker_mib_early: float
    worker_mib_late: float


def measure_index(records: int, repeats: int) -> Iterator[list[IndexResult]]:
    check_range("--records", records, at_least=10)
    for count in (records // 10, records):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            _write_set(folder := Path(scratch, "set"), count)
            first = min(in_new_process(_first_open, folder) for _ in range(repeats))
            yield [IndexResult(count, *first, *in_new_process(_cached_open, folder, count))]


class _NumberedRecords(RecordIODataset):
    def picture(self, index: int) -> Image.Image:
        if int.from_bytes(self.encoded(index), "little") != index:
            raise AssertionError(f"record {index} was misread")
        return Image.new("RGB", (1, 1))


def _write_set(folder: Path, count: int) -> None:
    """Key 0 is InsightFace's header, whose counts float32 rounds."""
    folder.mkdir()
    header = format_record((count + 1, count + 1), 0)
    with (folder / "train.rec").open("wb") as rec, (folder / "train.idx").open("w") as idx:
        rec.write(header)
        idx.write("0\t0\n")
        for start in range(0, count, 2**20):
            numbers = np.arange(start, min(count, start + 2**20))
            block = np.zeros(len(numbers), _RECORD)
            block["f0"], block["f1"] = MAGIC, _RECORD.itemsize - 8
            block["f3"], block["f6"] = numbers // _IMAGES_PER_IDENTITY, numbers
            rec.write(block.tobytes())
            offsets = len(header) + numbers * _RECORD.itemsize
            idx.write("".join(map("{}\t{}\n".format, (numbers + 1).tolist(), offsets.tolist())))
        for file in (rec, idx):  # Or writing would still go on while the first open is timed.
            file.flush()
            os.fsync(file.fileno())


def _first_open(folder: Path) -> tuple[float, float]:
    shutil.rmtree(cache_folder(), ignore_errors=True)
    start = time.perf_counter()
    RecordIODataset(folder)
    return time.perf_counter() - start, process_peak_bytes() / 2**30


def _cached_open(folder: Path, count: int) -> tuple[float, ...]:
    process = psutil.Process()
    before = process.memory_info().rss
    start = time.perf_counter()
    dataset = _NumberedRecords(folder)
    _ = dataset.fingerprint
    seconds = time.perf_counter() - start
    for values in dataset._index.arrays.values():
        values.max()  # Touch every page.
    resident = (process.memory_info().rss - before) / count

    private = []
    batches = TrainingBatches(
        dataset, batch_size=1024, image_size=1, augmentation=Augmentation(), seed=0, workers=4
    )
    with closing(batches.starting_at(0)) as stream:
        for step, _ in zip(range(1, _STEPS[-1] + 1), stream, strict=False):
            if step in _STEPS:
                private.append(max(c.memory_full_info().uss for c in process.children()) / 2**20)
    if len(dataset) != count or (dataset.labels != np.arange(count) // _IMAGES_PER_IDENTITY).any():
        raise AssertionError("the labels were misread")
    return seconds, resident, *private
