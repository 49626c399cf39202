"""One loader process against torchvision's ImageFolder, and opening a long RecordIO file."""

import io
import itertools
import os
import shutil
import statistics
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import numpy as np
import psutil
import torch
from PIL import Image
from torchvision import datasets, transforms

from recognition.benchmark.measure import (
    Row,
    in_new_process,
    interleaved,
    median_ratio,
    process_peak_bytes,
    timed,
)
from recognition.curation.pack import pack
from recognition.data import (
    Augmentation,
    RecordIODataset,
    TrainingBatches,
    normalize_images,
    open_dataset,
)
from recognition.data.formats.records import MAGIC, format_record
from recognition.data.images import decode_image
from recognition.data.index.cache import cache_folder
from recognition.errors import check_range
from recognition.jobs.composition import compose_config
from recognition.training.batches import build_batches

_BATCH, _BATCHES_A_ROUND = 128, 10
_CPU = torch.device("cpu")
_BASELINE = "ImageFolder with flip, ToTensor and Normalize"
_DECODING, _RECORDIO = "decoding alone", "RecordIO, flip"
_IMAGES_PER_IDENTITY = 20
_TARS = 8
# The steps, of 1,024 samples each, after which a worker's private memory is read.
_STEPS = {40: "worker_mib_early", 400: "worker_mib_late"}
_RECORD = np.dtype("<u4, <u4, <u4, <f4, <u8, <u8, <u8")


def measure_loader(folder: Path | None, repeats: int) -> Iterator[list[Row]]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        folder = folder or _draw_folder(Path(scratch, "drawn"), 2048)
        pack(open_dataset(folder), Path(scratch, "packed"))
        streams = _contenders(folder, Path(scratch, "packed"))
        works = {name: partial(_take_a_round, stream) for name, stream in streams.items()}
        times = interleaved(works, repeats, _CPU)
    yield [
        {
            "loader": name,
            "images_per_second": _BATCHES_A_ROUND * _BATCH / statistics.median(seconds),
            "speed_ratio": median_ratio(times[_BASELINE], seconds),
            "share_of_recordio": median_ratio(times[_RECORDIO], seconds),
            "share_of_decoding": median_ratio(times[_DECODING], seconds),
        }
        for name, seconds in times.items()
    ]


def _take_a_round(stream: Iterator[object]) -> None:
    for _ in range(_BATCHES_A_ROUND):
        next(stream)


def _on_slow_storage(stream: Iterator[object]) -> Iterator[object]:
    pread = os.pread

    def slow_pread(descriptor: int, size: int, offset: int) -> bytes:
        time.sleep(1e-3)
        return pread(descriptor, size, offset)

    while True:
        with mock.patch.object(os, "pread", slow_pread):
            batch = next(stream)
        yield batch


def _draw_folder(root: Path, count: int) -> Path:
    """Images whose files are about as large as those of real faces."""
    generator = np.random.default_rng(0)
    for index in range(count):
        (root / str(index // 8)).mkdir(parents=True, exist_ok=True)
        cells = Image.fromarray(generator.integers(0, 256, (14, 14, 3), np.uint8))
        cells.resize((112, 112)).save(root / str(index // 8) / f"{index}.jpg", quality=85)
    return root


def _write_archives(place: Path, members: Sequence[tuple[str, bytes]]) -> dict[str, Path]:
    archives = {"zip, stored": place / "stored.zip", "zip, deflated": place / "deflated.zip"}
    for path, method in zip(archives.values(), (ZIP_STORED, ZIP_DEFLATED), strict=True):
        with ZipFile(path, "w", method) as archive:
            for name, content in members:
                archive.writestr(name, content)
    (place / "tars").mkdir()
    for number in range(_TARS):
        with tarfile.open(place / "tars" / f"{number}.tar", "w") as tar:
            for name, content in members[number::_TARS]:
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return archives | {"tars": place / "tars"}


def measure_archives(count: int) -> Iterator[list[Row]]:
    """How long archives of that many members take to open, at first and afterwards."""
    check_range("--members", count, at_least=2 * _IMAGES_PER_IDENTITY)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        members = [(f"set/{n // _IMAGES_PER_IDENTITY:07}/{n}.jpg", b"x") for n in range(count)]
        for kind, path in _write_archives(Path(scratch), members).items():
            (first, peak), (second, _) = (in_new_process(_open, path) for _ in range(2))
            row = {"archive": kind, "first_open_seconds": first, "first_open_peak_gib": peak}
            yield [row | {"cached_open_seconds": second}]


def _open(source: Path) -> tuple[float, float]:
    return timed(lambda: open_dataset(source).fingerprint)[1], process_peak_bytes() / 2**30


def _contenders(folder: Path, packed: Path) -> dict[str, Iterator[object]]:
    """Each yields batches without end."""
    flip, normalize = transforms.RandomHorizontalFlip(), transforms.Normalize([0.5] * 3, [0.5] * 3)
    steps = transforms.Compose([flip, transforms.ToTensor(), normalize])
    image_folder = datasets.ImageFolder(folder, steps)
    stock = torch.utils.data.DataLoader(image_folder, _BATCH, shuffle=True, drop_last=True)
    records, loose = open_dataset(packed), open_dataset(folder)
    members = [(loose.image_name(index), loose.encoded(index)) for index in range(len(loose))]
    archives = _write_archives(packed.parent, members)
    payloads = itertools.cycle([records.encoded(index) for index in range(len(records))])

    def loader(source: Path, preset: str) -> TrainingBatches:
        config = compose_config([f"augmentation={preset}", f"train.batch_size={_BATCH}"])
        return build_batches(config, open_dataset(source), _CPU)

    def ours(source: Path, preset: str) -> Iterator[torch.Tensor]:
        return (batch.on(_CPU).images for batch in loader(source, preset).starting_at(0))

    def worker(preset: str) -> Iterator[object]:
        """Without the planning of the batch's changes, which the trainer's process does."""
        load = partial(loader(packed, preset)._load, pixels=np.empty((_BATCH, 3, 112, 112), "u1"))
        return map(load, itertools.count())

    def decoding() -> Iterator[None]:
        while True:
            for payload in itertools.islice(payloads, _BATCH):
                decode_image(payload, "")
            yield

    return {
        _BASELINE: itertools.chain.from_iterable(itertools.repeat(stock)),
        _RECORDIO: ours(packed, "flip"),
        "RecordIO, flip, also normalised": map(normalize_images, ours(packed, "flip")),
        "RecordIO, adaface": ours(packed, "adaface"),
        "RecordIO, jitter": ours(packed, "jitter"),
        "RecordIO, jitter, the loader's part": loader(packed, "jitter").starting_at(0),
        "RecordIO, jitter, a worker's part": worker("jitter"),
        "RecordIO, flip, 1 ms a read": _on_slow_storage(ours(packed, "flip")),
        "folders, flip": ours(folder, "flip"),
        **{f"{kind}, flip": ours(path, "flip") for kind, path in archives.items()},
        _DECODING: decoding(),
    }


def measure_index(records: int, repeats: int) -> Iterator[list[Row]]:
    check_range("--records", records, at_least=10)
    for count in (records // 10, records):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            _write_set(folder := Path(scratch, "set"), count)
            seconds, peak = min(in_new_process(_first_open, folder) for _ in range(repeats))
            row = {"records": count, "first_open_seconds": seconds, "first_open_peak_gib": peak}
            yield [row | in_new_process(_cached_open, folder, count)]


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
    return timed(RecordIODataset, folder)[1], process_peak_bytes() / 2**30


def _cached_open(folder: Path, count: int) -> Row:
    process = psutil.Process()
    before = process.memory_info().rss
    dataset, seconds = timed(_NumberedRecords, folder)
    seconds += timed(lambda: dataset.fingerprint)[1]
    for values in dataset._index.arrays.values():
        values.max()  # Touch every page.
    resident = (process.memory_info().rss - before) / count
    row = {"cached_open_seconds": seconds, "resident_bytes_a_record": resident}

    batches = TrainingBatches(
        dataset, batch_size=1024, image_size=1, augmentation=Augmentation(), seed=0, workers=4
    )
    with closing(batches.starting_at(0)) as stream:
        for step, _ in zip(range(1, max(_STEPS) + 1), stream, strict=False):
            if step in _STEPS:
                private = max(worker.memory_full_info().uss for worker in process.children())
                row[_STEPS[step]] = private / 2**20
    if len(dataset) != count or (dataset.labels != np.arange(count) // _IMAGES_PER_IDENTITY).any():
        raise AssertionError("the labels were misread")
    return row
