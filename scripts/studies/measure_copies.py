"""How many copies the index for large sets misses, of those that an exact search finds.

python -m scripts.studies.measure_copies SET [SET ...] [--padding 500000]

The copies are planted among the sets' own faces. The padding makes the search larger: it is random
thumbnails with the mean and covariance of the real ones.
"""

import argparse
import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageOps

from recognition.data import open_dataset
from recognition.inference.copies import are_copies, copy_groups, thumbnail_of, thumbnails
from scripts.studies.degrade_faces import encoded

COPIES_OF_A_KIND = 1000  # So few queries are searched exactly.


def saved_again(picture: Image.Image, quality: int) -> Image.Image:
    return Image.open(io.BytesIO(encoded(picture.convert("RGB"), "JPEG", quality=quality)))


KINDS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "identical": lambda picture: picture,
    "JPEG of quality 40": lambda picture: saved_again(picture, 40),
    "JPEG of quality 10": lambda picture: saved_again(picture, 10),
    "half the size": lambda picture: saved_again(picture.reduce(2), 70),
    "mirrored": lambda picture: saved_again(ImageOps.mirror(picture), 70),
}


def padding_like(rows: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    levels = generator.multivariate_normal(rows.mean(axis=0), np.cov(rows.T), count)
    return levels.clip(0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+")
    parser.add_argument("--padding", type=int, default=500_000)
    arguments = parser.parse_args()
    faces, generator = open_dataset(arguments.sets), np.random.default_rng(0)
    real = thumbnails(faces)
    originals = generator.choice(len(faces), (len(KINDS), COPIES_OF_A_KIND), replace=False)
    copies = np.array(
        [
            [thumbnail_of(change(faces.picture(index))) for index in chosen.tolist()]
            for change, chosen in zip(KINDS.values(), originals, strict=True)
        ]
    )
    everything = np.vstack([real, *copies, padding_like(real, arguments.padding, generator)])
    groups = copy_groups(everything)
    groups_of_copies = groups[len(real) : len(real) + originals.size].reshape(originals.shape)
    is_grouped = groups_of_copies == groups[originals]

    print(f"Of {COPIES_OF_A_KIND:,} copies of each kind, among {len(everything):,} pictures:")
    for kind, planted, is_found in zip(KINDS, copies, is_grouped, strict=True):
        is_found_exactly = are_copies(planted, real)
        missed = np.count_nonzero(is_found_exactly & ~is_found)
        print(f"{kind}: an exact search finds {is_found_exactly.sum()}; the index misses {missed}")


if __name__ == "__main__":
    main()
