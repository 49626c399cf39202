"""Change 5% of a set's labels at random, and count how many the audit's top 10% holds.

python scripts/studies/measure_audit.py MODEL FOLDER_OF_IDENTITIES [--seed 0]

Only people with five or more images take part. The model should not have been trained on them.
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

import numpy as np

from recognition.cli.main import main as recognition
from recognition.data import open_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dataset, chance = open_dataset(arguments.folder), np.random.default_rng(arguments.seed)
    (chosen,) = np.nonzero(np.bincount(dataset.labels)[dataset.labels] >= 5)
    paths = [str(arguments.folder.resolve() / dataset.image_name(i)) for i in chosen.tolist()]
    people, labels = np.unique(dataset.labels[chosen], return_inverse=True)
    changed = chance.choice(len(labels), round(0.05 * len(labels)), replace=False)
    labels[changed] += chance.integers(1, len(people), len(changed))

    with tempfile.TemporaryDirectory() as folder:
        noisy, out = Path(folder, "noisy.csv"), Path(folder, "audit")
        with noisy.open("w", newline="", encoding="utf-8") as file:
            rows = zip(paths, labels % len(people), strict=True)
            csv.writer(file).writerows([("path", "label"), *rows])
        top = f"--top={len(paths) // 10}"
        if status := recognition(
            ["data", "audit", arguments.model, str(noisy), top, f"--out={out}"]
        ):
            sys.exit(status)
        with (out / "mislabelled.csv").open(encoding="utf-8-sig") as file:
            ranked = [row["image"] for row in csv.DictReader(file)][: len(paths) // 10]
    found = len({paths[index] for index in changed} & set(ranked))
    print(
        f"\n{len(paths):,} images of {len(people)} people: the top {len(ranked)} hold {found} of "
        f"the {len(changed)} changed labels ({found / len(changed):.0%})."
    )


if __name__ == "__main__":
    main()
