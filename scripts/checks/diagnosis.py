"""Set `recognition plan` against real runs, and see what slow, sick and healthy runs say.

python -m scripts.checks.diagnosis FOLDER [--only CHECK...]

It needs Linux, the test extra, and 3 GiB of memory.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import wraps
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import recognition
from recognition.training.callbacks.incidents import Incidents
from recognition.training.callbacks.progress import Progress
from recognition.training.callbacks.ranks import RankWatch
from recognition.training.callbacks.stalls import StallWatch
from recognition.training.step.stopwatch import Stopwatch
from scripts.checks.bucket_jobs import Job

ON_A_CPU = ["train.device=cpu", "train.compile=false", "wandb.mode=disabled"]
PLANNED = {
    "a wide batch": ["backbone=small", "data.synthetic_classes=1000", "train.batch_size=256"],
    "a large network": [
        *("backbone=iresnet50", "data.synthetic_classes=10000", "train.batch_size=8"),
        "optimizer=adamw",
    ],
    "a large head": [
        *("backbone=shallow", "backbone.embedding_dim=512", "data.synthetic_classes=300000"),
        *("head.sample_rate=0.1", "train.batch_size=32"),
    ],
    "pace=fast": [
        *("backbone=iresnet18", "data.synthetic_classes=10000", "train.batch_size=16"),
        "pace=fast",
    ],
    "recomputing": [
        *("backbone=iresnet18", "data.synthetic_classes=10000", "train.batch_size=32"),
        "backbone.activation_checkpointing=true",
    ],
}
LARGE_PLAN = [
    *("experiment=webface42m_r100", "--ranks=64", "--gpu-memory=80"),
    *("--images=42000000", "--identities=2000000"),
]
# The demo's real photographs, and a network that takes milliseconds over them.
TINY = [
    *ON_A_CPU,
    *("backbone.image_size=32", "backbone.width=8", "train.batch_size=48", "eval.sets=[]"),
]
CORRUPT_STEP, CORRUPT_RANK = 150, 1


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def cost_of(module: str, *arguments: str) -> Cost:
    began = time.perf_counter()
    command = [sys.executable, "-m", module, *arguments]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    seconds = time.perf_counter() - began
    return Cost(seconds, usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss)


def check_plans(folder: Path) -> None:
    for name, own in PLANNED.items():
        overrides = [*ON_A_CPU, "data=synthetic", "train.max_steps=4", *own]
        run, report = folder / "planned", folder / "plan.json"
        cost_of("recognition", "plan", *overrides, f"--json={report}", "--overwrite")
        plan = json.loads(report.read_text())
        peak = cost_of("recognition.train", *overrides, f"output_dir={run}").peak_bytes
        stored = sum(file.stat().st_size for file in run.glob("checkpoints/step-*/*"))
        shutil.rmtree(run)
        memory, size = plan["memory_bytes"] / peak - 1, plan["checkpoint_bytes"] / stored - 1
        print(
            f"{name}: the peak is {peak / 2**20:,.0f} MiB, and the plan's {memory:+.1%}. The "
            f"checkpoint is {stored / 2**20:,.1f} MiB, and the plan's {size:+.2%}."
        )


def check_planning_cost(_: Path) -> None:
    cost = cost_of("recognition", "plan", *LARGE_PLAN)
    print(
        f"Planning 64 ranks takes {cost.seconds:.1f} s, of which {cost.cpu_seconds:.1f} s on a "
        f"core, and {cost.peak_bytes / 2**20:,.0f} MiB."
    )


def train(folder: Path, *more: str, network: list[str] = TINY) -> tuple[str, list[dict[str, Any]]]:
    """On three processes. Returns what they printed, and the incidents."""
    run = folder / "hosts" / "run"
    printed = Job(folder / "hosts", [*network, f"output_dir={run}", *more], hosts=3).finish()
    incidents = run / "incidents.jsonl"
    lines = incidents.read_text().splitlines() if incidents.exists() else []
    return printed, list(map(json.loads, lines))


def check_slow_ranks(folder: Path) -> None:
    for part, name, rank in (("data", "data loader", 2), ("backbone", "backbone", 1)):
        keys = {"type": "tests.training.plugins.Slow", "part": part, "rank": rank, "seconds": 0.2}
        slowing = (f"callbacks.slow.{key}={value}" for key, value in keys.items())
        printed, _ = train(folder, "train.max_steps=100", *slowing)
        named = re.findall(r"Rank (\d+) on .* steadily slower.* Its (.*) takes", printed)
        if named != [(str(rank), name)]:
            sys.exit(f"Rank {rank}'s {name} was slowed, but:\n{printed}")
        print(f"Rank {rank}'s {name} was slowed, and was named once.")


def check_healthy_runs(folder: Path) -> None:
    margins = ("arcface", "cosface", "adaface", "curricularface", "elasticface")
    recipes = list(product(margins, ("sgd", "adamw"), ("flip", "jitter")))
    for seed, (margin, optimizer, augmentation) in enumerate(recipes):
        recipe = f"margin={margin}", f"optimizer={optimizer}", f"augmentation={augmentation}"
        printed, incidents = train(folder, "train.max_steps=200", f"seed={seed}", *recipe)
        if incidents or re.search("steadily slower|stopped learning", printed):
            sys.exit(f"A healthy run with {recipe} complained:\n{printed}")
        print(f"seed={seed}", *recipe, "said nothing.", flush=True)
    print(f"{len(recipes)} healthy runs named nobody, and recorded no incident.")


class Corrupter(recognition.Callback):
    """Turns one rank's images of one step into noise, and says which they are."""

    def on_start(self, run: Any) -> None:
        launch = run.state.trainer.launch

        def corrupted(batch: Any, *more: Any) -> None:
            if (run.step + 1, run.rank) == (CORRUPT_STEP, CORRUPT_RANK):
                batch.images.random_(256)
                names = list(map(run.dataset.origin, batch.indices.tolist()))
                print(f"corrupted: {json.dumps(names)}", flush=True)
            launch(batch, *more)

        run.state.trainer.launch = corrupted


def check_corrupt_batch(folder: Path) -> None:
    corrupter = "callbacks.own.type=scripts.checks.diagnosis.Corrupter"
    printed, incidents = train(folder, "train.max_steps=200", corrupter)
    planted = json.loads(printed.partition("corrupted: ")[2].splitlines()[0])
    found = [(own["step"], own["rank"], set(own["images"]) <= set(planted)) for own in incidents]
    if found != [(CORRUPT_STEP, CORRUPT_RANK, True)]:
        sys.exit(f"The corrupt batch was recorded as {incidents}:\n{printed}")
    print(f"The corrupt batch was recorded with its step, rank and images: {incidents[0]}")


class Overhead(recognition.Callback):
    """Times the watchers within the run, by the CPU time of its main thread."""

    def on_start(self, run: Any) -> None:
        self._spent, self._began = 0.0, time.thread_time()
        for watcher in (Progress, RankWatch, Incidents, StallWatch):
            self._time(watcher, "on_step")
        for method in ("begin", "collect"):
            self._time(Stopwatch, method)

    def _time(self, owner: type, name: str) -> None:
        @wraps(method := getattr(owner, name))
        def timed(*arguments: Any) -> Any:
            began = time.thread_time()
            result = method(*arguments)
            self._spent += time.thread_time() - began
            return result

        setattr(owner, name, timed)

    def on_end(self, run: Any) -> None:
        step, spent = (time.thread_time() - self._began) / run.step, self._spent / run.step
        print(
            f"Watching takes {1000 * spent:.2f} ms of a step of {1000 * step:.0f} ms on rank "
            f"{run.rank}, or {spent / step:.2%}.",
            flush=True,
        )


def check_overhead(folder: Path) -> None:
    timer = "callbacks.own.type=scripts.checks.diagnosis.Overhead"
    for name, network in {"The tiny network": TINY, "The demo": ON_A_CPU}.items():
        printed, _ = train(folder, "train.max_steps=100", "eval.sets=[]", timer, network=network)
        print(f"{name}:", *re.findall("Watching takes.*", printed), sep="\n")


CHECKS: dict[str, Callable[[Path], None]] = {
    "plans": check_plans,
    "planning": check_planning_cost,
    "slow": check_slow_ranks,
    "healthy": check_healthy_runs,
    "corrupt": check_corrupt_batch,
    "overhead": check_overhead,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    arguments = parser.parse_args()
    if any(arguments.folder.glob("*")):
        parser.error(f"{arguments.folder} is not empty. Name a new folder.")
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in arguments.only:
        CHECKS[name](arguments.folder.resolve())


if __name__ == "__main__":
    main()
