"""Opening RecordIO of WebFace42M's length, and of a tenth of it: time, memory and exactness.

    python scripts/benchmark_data_index.py [--records N] [--scratch FOLDER]

Records carry their own number in place of a JPEG, so the largest set takes about 3.5 GB of disk.
The memory figures need Linux.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from recognition.data import Augmentation, RecordIODataset, TrainingBatches
from recognition.data.formats import records
from recognition.data.index.cache import cache_folder

IMAGES_PER_IDENTITY = 20
WORKERS = 4
FIRST_OPENS = 3
RECORD = np.dtype("<u4, <u4, <u4, <f4, <u8, <u8, <u8")


class NumberedRecords(RecordIODataset):
    def picture(self, index: int) -> Image.Image:
        if int.from_bytes(self.encoded(index), "little") != index:
            raise AssertionError(f"record {index} was misread")
        return Image.new("RGB", (1, 1))


def write_set(folder: Path, count: int) -> None:
    """Key 0 is InsightFace's header, whose counts float32 rounds."""
    folder.mkdir()
    header = records.format_record((count + 1, count + 1), 0)
    with (folder / "train.rec").open("wb") as rec, (folder / "train.idx").open("w") as idx:
        rec.write(header)
        idx.write("0\t0\n")
        for start in range(0, count, 2**20):
            numbers = np.arange(start, min(count, start + 2**20))
            block = np.zeros(len(numbers), RECORD)
            block["f0"], block["f1"] = records.MAGIC, RECORD.itemsize - 8
            block["f3"], block["f6"] = numbers // IMAGES_PER_IDENTITY, numbers
            rec.write(block.tobytes())
            offsets = len(header) + numbers * RECORD.itemsize
            idx.write("".join(map("{}\t{}\n".format, (numbers + 1).tolist(), offsets.tolist())))
        for file in (rec, idx):  # Or writing would still go on while the first open is timed.
            file.flush()
            os.fsync(file.fileno())


def first_open(folder: Path) -> tuple[float, float, float]:
    """Seconds on the clock, CPU seconds outside the kernel, and peak GiB."""
    shutil.rmtree(cache_folder(), ignore_errors=True)
    start, user_start = time.perf_counter(), os.times().user
    RecordIODataset(folder)
    seconds, user = time.perf_counter() - start, os.times().user - user_start
    return seconds, user, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def cached_open(folder: Path, count: int) -> str:
    process = psutil.Process()
    before = process.memory_info().rss
    start = time.perf_counter()
    dataset = NumberedRecords(folder)
    _ = dataset.fingerprint
    seconds = time.perf_counter() - start
    for values in dataset._index.arrays.values():
        values.max()  # Touch every page.
    resident = (process.memory_info().rss - before) / count

    private = []
    batches = TrainingBatches(
        dataset, batch_size=1024, image_size=1, augmentation=Augmentation(), seed=0, workers=WORKERS
    )
    with closing(batches.starting_at(0)) as stream:
        for step, _ in zip(range(1, 401), stream, strict=False):
            if step in (40, 400):
                private.append(max(c.memory_full_info().uss for c in process.children()) / 2**20)
    if len(dataset) != count or (dataset.labels != np.arange(count) // IMAGES_PER_IDENTITY).any():
        raise AssertionError("the labels were misread")
    return (
        f"  cached open  {seconds:.3f} s, {resident:.1f} bytes a record resident once all is read\n"
        f"  a worker     {private[0]:.1f} MiB of its own after 40,960 samples, {private[1]:.1f} "
        f"after 409,600 (largest of {WORKERS})\n"
        "  every label, and the payload of every sample, was exact"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=42_474_557)
    parser.add_argument("--scratch", type=Path)
    args = parser.parse_args()
    times = []
    for count in (args.records // 10, args.records):
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            folder = Path(scratch, "set")
            write_set(folder, count)
            # Each measurement gets a new process.
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
                runs = [pool.submit(first_open, folder).result() for _ in range(FIRST_OPENS)]
                seconds, user, peak = min(runs)
                stored = sum(file.stat().st_size for file in cache_folder().rglob("*.npy"))
                print(f"{count:,} records")
                print(
                    f"  first open   {seconds:.2f} s, {user:.2f} s of user CPU, peak {peak:.2f} GiB"
                )
                print(f"               the best of {', '.join(f'{run[0]:.2f}' for run in runs)} s")
                print(f"  index        {stored / count:.1f} bytes a record")
                print(pool.submit(cached_open, folder, count).result(), flush=True)
            times.append((seconds, user))
    clock, cpu = np.divide(times[1], times[0])
    print(f"Ten times the records: {clock:.1f}× the time to open first, {cpu:.1f}× the user CPU.")


if __name__ == "__main__":
    main()
