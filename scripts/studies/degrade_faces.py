"""Copy a training set or a .bin with its faces degraded, as a new domain to fine-tune on.

python scripts/studies/degrade_faces.py {low-resolution,dark} SOURCE DEST
"""

import argparse
import io
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from recognition.data import open_dataset
from recognition.data.pairs.bins import format_bin, read_bin


def encoded(picture: Image.Image, kind: str, **options: int) -> bytes:
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def low_resolution(picture: Image.Image) -> Image.Image:
    small = encoded(picture.resize((14, 14), Image.Resampling.BOX), "JPEG", quality=70)
    return Image.open(io.BytesIO(small)).resize(picture.size, Image.Resampling.BICUBIC)


def dark(picture: Image.Image) -> Image.Image:
    """Grey, at an eighth of the light, with a sensor's noise."""
    levels = np.asarray(picture.convert("L"))
    noise = np.random.default_rng(zlib.crc32(levels.tobytes())).normal(0, 5, levels.shape)
    return Image.fromarray((levels / 8 + noise).clip(0, 255).astype(np.uint8)).convert("RGB")


def main() -> None:
    domains = {"low-resolution": low_resolution, "dark": dark}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("domain", choices=domains)
    for name in ("source", "dest"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    degrade = domains[arguments.domain]
    if arguments.source.suffix == ".bin":
        images, pairs, same = read_bin(arguments.source)
        pictures = (Image.open(io.BytesIO(image)).convert("RGB") for image in images)
        degraded = [encoded(degrade(picture), "PNG") for picture in pictures]
        arguments.dest.write_bytes(format_bin(degraded, pairs, same))
        return
    dataset = open_dataset(arguments.source)
    for index, label in enumerate(dataset.labels.tolist()):
        folder = arguments.dest / f"{label:05}"
        folder.mkdir(parents=True, exist_ok=True)
        degrade(dataset.picture(index)).save(folder / f"{index}.png")


if __name__ == "__main__":
    main()
