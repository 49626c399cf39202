"""Copy a training set or a .bin with its faces at low resolution, as a new domain to fine-tune on.

python scripts/studies/degrade_faces.py SOURCE DEST
"""

import argparse
import io
from pathlib import Path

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "dest"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    if arguments.source.suffix == ".bin":
        images, pairs, same = read_bin(arguments.source)
        pictures = (Image.open(io.BytesIO(image)).convert("RGB") for image in images)
        degraded = [encoded(low_resolution(picture), "PNG") for picture in pictures]
        arguments.dest.write_bytes(format_bin(degraded, pairs, same))
        return
    dataset = open_dataset(arguments.source)
    for index, label in enumerate(dataset.labels.tolist()):
        folder = arguments.dest / f"{label:05}"
        folder.mkdir(parents=True, exist_ok=True)
        low_resolution(dataset.picture(index)).save(folder / f"{index}.png")


if __name__ == "__main__":
    main()
