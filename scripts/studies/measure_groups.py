"""How many faces of composed group photographs the detector finds, and in what time.

python scripts/studies/measure_groups.py PHOTOS DETECTOR [--size 4000 3000]

PHOTOS has LFW's originals, in which a face is central and about 100 of 250 pixels wide.
"""

import argparse
import io
import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from recognition import FaceDetector
from recognition.data import Photo

PICTURES, FACES, SMALLEST, FACE_SHARE = 6, 22, 40, 0.4


def composed(photos: list[Path], size: list[int], seed: int) -> tuple[bytes, np.ndarray]:
    """A JPEG, and for each photograph in it its left, top and side."""
    generator, scene = np.random.default_rng(seed), Image.new("RGB", (size[0], size[1]), "grey")
    squares: list[tuple[int, int, int]] = []
    for _ in range(20 * FACES):
        # Most faces are small, and the largest takes a fifth of the height.
        growth = (size[1] / 5 / SMALLEST) ** generator.random() ** 2
        side = round(SMALLEST * growth / FACE_SHARE)
        left, top = (int(generator.integers(length - side)) for length in size)
        is_free = all(
            left > x + other or x > left + side or top > y + other or y > top + side
            for x, y, other in squares
        )
        if is_free and len(squares) < FACES:
            photo = Image.open(photos[generator.integers(len(photos))])
            scene.paste(photo.resize((side, side), Image.Resampling.LANCZOS), (left, top))
            squares.append((left, top, side))
    scene.save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue(), np.array(squares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("detector")
    parser.add_argument("--size", type=int, nargs=2, default=[4000, 3000])
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    detector, photos = FaceDetector(arguments.detector), sorted(arguments.photos.rglob("*.jpg"))
    found, total, ours, one_pass = 0, 0, 0.0, 0.0
    for seed in range(PICTURES):
        content, squares = composed(photos, arguments.size, seed)
        start = time.process_time()
        noses = np.array([face.landmarks[2] for face in detector(Photo(content, "group"))])
        ours += time.process_time() - start
        picture, start = Photo(content, "group").picture(), time.process_time()
        detector.find(picture)
        one_pass += time.process_time() - start
        for *corner, side in squares:
            found += np.linalg.norm(noses - np.add(corner, side / 2), axis=1).min() < side / 6
        total += len(squares)
    print(
        f"{found} of {total} faces, in {ours / one_pass:.2f} times the time of one full-size pass"
    )


if __name__ == "__main__":
    main()
