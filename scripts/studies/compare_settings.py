"""Train with each optimizer, sample rate and margin, and print a table of the accuracies.

python scripts/studies/compare_settings.py TRAINING_SET VERIFICATION_SET FOLDER [overrides]

Each run takes one core. The same command again resumes, and skips the runs that have finished.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SEEDS = (0, 1)
OTHER_MARGINS = ("cosface", "sphereface", "adaface", "elasticface", "magface", "curricularface")
ROWS = [
    "optimizer=sgd",
    "optimizer=lamb",
    "optimizer=sgd train.batch_size=1024 optimizer.lr=0.1",
    "optimizer=lamb train.batch_size=1024 optimizer.lr=0.05",
    "head.sample_rate=0.2",
    "head.sample_rate=0.1",
    *(f"margin={name}" for name in OTHER_MARGINS),
]


def accuracy(row: str, seed: int, arguments: argparse.Namespace) -> float:
    folder = arguments.folder / f"{row.replace(' ', ',')},seed={seed}"
    if not (folder / "model").is_dir():
        command = [
            *(sys.executable, "-m", "recognition.train", f"data.root={arguments.training_set}"),
            *(f"eval.sets=[pairs={arguments.verification_set}]", "train.epochs=10"),
            *("wandb.mode=disabled", f"output_dir={folder}", f"seed={seed}"),
            *(*row.split(), *arguments.overrides),
        ]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        if subprocess.run(command, env=environment, stdout=subprocess.DEVNULL).returncode:
            sys.exit(f"The run in {folder} failed.")
    last = (folder / "metrics.jsonl").read_text().splitlines()[-1]
    return 100 * json.loads(last)["eval/pairs/accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("training_set", "verification_set", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time (default: 2)")
    arguments = parser.parse_intermixed_args()
    print("| overrides | seed 0 | seed 1 | mean |\n|---|---|---|---|")
    with ThreadPoolExecutor(arguments.jobs) as pool:
        runs = [(row, seed, arguments) for row in ROWS for seed in SEEDS]
        results = pool.map(lambda run: accuracy(*run), runs)
        for row in ROWS:
            scores = [next(results) for _ in SEEDS]
            shown = " | ".join(f"{score:.1f}" for score in scores)
            print(f"| `{row}` | {shown} | {statistics.mean(scores):.1f} |", flush=True)


if __name__ == "__main__":
    main()
