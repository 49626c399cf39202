"""One loader process against torchvision's ImageFolder, on the same 112×112 JPEG files."""

import io
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

from recognition.benchmark.measure import interleaved, median_ratio
from recognition.data import Batch, normalize_images, open_dataset
from recognition.data.images import decode_image
from recognition.data.tools.pack import pack
from recognition.train import compose_config
from recognition.training.build import build_batches

_BATCH, _BATCHES_A_ROUND = 128, 10
_CPU, _BATCHED = torch.device("cpu"), "augmentation.batched=true"
_BASELINE = "ImageFolder with flip, ToTensor and Normalize"


@dataclass(frozen=True)
class LoaderResult:
    loader: str
    images_per_second: float
    speed_ratio: float


def measure_loader(folder: Path | None, repeats: int) -> Iterator[list[LoaderResult]]:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        folder = folder or _draw_folder(Path(scratch, "drawn"), 2048)
        pack(open_dataset(folder), Path(scratch, "packed"))
        streams = _contenders(folder, Path(scratch, "packed"))
        works = {name: partial(_take_a_round, stream) for name, stream in streams.items()}
        times = interleaved(works, repeats, _CPU)
    images, baseline = _BATCHES_A_ROUND * _BATCH, times[_BASELINE]
    yield [
        LoaderResult(name, images / statistics.median(own), median_ratio(baseline, own))
        for name, own in times.items()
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


def _contenders(folder: Path, packed: Path) -> dict[str, Iterator[object]]:
    """Each yields batches without end."""
    flip, normalize = transforms.RandomHorizontalFlip(), transforms.Normalize([0.5] * 3, [0.5] * 3)
    steps = transforms.Compose([flip, transforms.ToTensor(), normalize])
    image_folder = datasets.ImageFolder(folder, steps)
    stock = torch.utils.data.DataLoader(image_folder, _BATCH, shuffle=True, drop_last=True)
    records = open_dataset(packed)
    payloads = itertools.cycle([records.encoded(index) for index in range(len(records))])

    def batches(source: Path, preset: str, *more: str) -> Iterator[Batch]:
        config = compose_config([f"augmentation={preset}", f"train.batch_size={_BATCH}", *more])
        return build_batches(config, open_dataset(source), _CPU).starting_at(0)

    def ours(source: Path, *settings: str) -> Iterator[torch.Tensor]:
        return (batch.on(_CPU).images for batch in batches(source, *settings))

    def decoding(decode: Callable[[bytes], object]) -> Iterator[None]:
        while True:
            for payload in itertools.islice(payloads, _BATCH):
                decode(payload)
            yield

    return {
        _BASELINE: itertools.chain.from_iterable(itertools.repeat(stock)),
        "RecordIO, flip": ours(packed, "flip"),
        "RecordIO, flip, also normalised": map(normalize_images, ours(packed, "flip")),
        "RecordIO, adaface": ours(packed, "adaface"),
        "RecordIO, jitter": ours(packed, "jitter"),
        "RecordIO, batched jitter, the loader's part": batches(packed, "jitter", _BATCHED),
        "RecordIO, batched jitter, all of it": ours(packed, "jitter", _BATCHED),
        "RecordIO, batched adaface, all of it": ours(packed, "adaface", _BATCHED),
        "RecordIO, flip, 1 ms a read": _on_slow_storage(ours(packed, "flip")),
        "folders, flip": ours(folder, "flip"),
        "decoding alone, as we do it": decoding(lambda data: decode_image(data, "")),
        "decoding alone, Image.open": decoding(lambda data: Image.open(io.BytesIO(data)).load()),
    }
