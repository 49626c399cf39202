"""One loader process against torchvision's ImageFolder, on the same 112×112 JPEG files.

    python scripts/benchmark_data_loader.py [FOLDER_OF_IDENTITIES]

Without a folder it draws images whose files are about as large as those of real faces.
"""

import argparse
import io
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from omegaconf import OmegaConf
from PIL import Image
from torchvision import datasets, transforms

from recognition.data import Augmentation, TrainingBatches, normalize_images, open_dataset
from recognition.data.images import decode_image
from recognition.data.tools.pack import pack

BATCH = 128
PRESETS = Path(__file__).parents[2] / "configs" / "augmentation"
BASELINE = "ImageFolder with flip, ToTensor and Normalize"


def draw_folder(root: Path, count: int) -> Path:
    generator = np.random.default_rng(0)
    for index in range(count):
        (root / str(index // 8)).mkdir(parents=True, exist_ok=True)
        cells = Image.fromarray(generator.integers(0, 256, (14, 14, 3), np.uint8))
        cells.resize((112, 112)).save(root / str(index // 8) / f"{index}.jpg", quality=85)
    return root


def contenders(folder: Path, packed: Path) -> dict[str, Iterator[object]]:
    """Each yields batches without end."""
    steps = [
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.5] * 3),
    ]
    image_folder = datasets.ImageFolder(folder, transforms.Compose(steps))
    stock = torch.utils.data.DataLoader(image_folder, BATCH, shuffle=True, drop_last=True)
    records = open_dataset(packed)
    payloads = itertools.cycle([records.encoded(index) for index in range(len(records))])

    def ours(source: Path, preset: str) -> Iterator[torch.Tensor]:
        values = OmegaConf.load(PRESETS / f"{preset}.yaml")
        augmentation = Augmentation(**{str(k): values[k] for k in values if k != "defaults"})  # type: ignore[index]
        batches = TrainingBatches(
            open_dataset(source),
            batch_size=BATCH,
            image_size=112,
            augmentation=augmentation,
            seed=0,
        )
        return (batch.images for batch in batches.starting_at(0))

    def decoding(decode: Callable[[bytes], object]) -> Iterator[None]:
        while True:
            for payload in itertools.islice(payloads, BATCH):
                decode(payload)
            yield

    return {
        BASELINE: itertools.chain.from_iterable(itertools.repeat(stock)),
        "RecordIO, flip": ours(packed, "flip"),
        "RecordIO, flip, normalised in the same process": map(
            normalize_images, ours(packed, "flip")
        ),
        "RecordIO, adaface": ours(packed, "adaface"),
        "RecordIO, jitter": ours(packed, "jitter"),
        "folders, flip": ours(folder, "flip"),
        "decoding alone, as we do it": decoding(lambda data: decode_image(data, "")),
        "decoding alone, Image.open": decoding(lambda data: Image.open(io.BytesIO(data)).load()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--batches", type=int, default=10, help="in each round")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        folder = args.folder or draw_folder(Path(scratch, "drawn"), 2048)
        pack(open_dataset(folder), Path(scratch, "packed"))
        streams = contenders(folder, Path(scratch, "packed"))
        rates: dict[str, list[float]] = {name: [] for name in streams}
        # In turns, so that a slow moment of the machine hits all alike.
        for _, (name, stream) in itertools.product(range(args.rounds), streams.items()):
            start = time.perf_counter()
            for _ in range(args.batches):
                next(stream)
            rates[name].append(args.batches * BATCH / (time.perf_counter() - start))
    for name, values in rates.items():
        ratio = statistics.median(a / b for a, b in zip(values, rates[BASELINE], strict=True))
        print(f"{name:<50}{statistics.median(values):>8,.0f} images/s{ratio:>7.2f}×")


if __name__ == "__main__":
    main()
