"""Runs from a bucket to a bucket that are killed, disturbed or contested, for bucket.py."""

import random
import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from recognition.cli.main import main as command
from scripts.checks.bucket_jobs import Job
from scripts.checks.bucket_server import checked_steps, servers

MODEL = "model/model.safetensors"
STEPS_PER_KILL = 18
SETTINGS = [
    *("data.workers=0", "data.aligned=true", "backbone.image_size=32", "backbone.width=4"),
    *("backbone.blocks=[1]", "head.sample_rate=0.5", "optimizer=lamb", "train.batch_size=24"),
    *("train.device=cpu", "train.compile=false", "checkpoint.every_steps=6", "wandb.mode=disabled"),
]


class Bench:
    """A set and its runs, both in a bucket and on the disk. Jobs go through the proxy."""

    def __init__(self, folder: Path, bucket: Any, proxy: Any) -> None:
        self.folder, self.bucket, self.proxy = folder, bucket, proxy
        self._set = folder / "set"
        _write_noise(folder / "images")
        command(["data", "pack", str(folder / "images"), str(self._set), "--workers=0"])
        bucket.upload(self._set, "set")

    def start(self, run: str, *more: str, hosts: int = 2, place: str = "hosts") -> Job:
        self.proxy.requests.clear()
        urls = [f"data.root={self.bucket.url}/set", f"output_dir={self.bucket.url}/{run}"]
        return Job(self.folder / place, [*SETTINGS, *urls, *more], self.proxy.port, hosts)

    def train_locally(self, run: str, *more: str, hosts: int = 2) -> None:
        paths = [f"data.root={self._set}", f"output_dir={self.folder / run}"]
        Job(self.folder / "hosts", [*SETTINGS, *paths, *more], hosts=hosts).finish()

    def compare_models(self, run: str) -> None:
        checked_steps(self.bucket, run)
        if self.bucket.get(f"{run}/{MODEL}") != (self.folder / run / MODEL).read_bytes():
            sys.exit(f"The model of {run} differs from the local run's.")

    def has_seen(self, method: str, ending: str) -> bool:
        """Of the latest job's requests."""
        paths = (path for own, path in list(self.proxy.requests) if own == method)
        return any(path.endswith(ending) and "?" not in path for path in paths)


def _write_noise(folder: Path) -> None:
    """It does not compress, so the packed set is fetched in three ranges."""
    draw = np.random.default_rng(0)
    for number in range(1200):
        (person := folder / f"{number % 100:03}").mkdir(parents=True, exist_ok=True)
        pixels = draw.integers(256, size=(112, 112, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(person / f"{number}.png", compress_level=0)


def check_kills(bench: Bench, kills: int) -> None:
    chance, length = random.Random(0), f"train.max_steps={STEPS_PER_KILL * kills + 60}"
    met: Counter[str] = Counter()
    for kill in range(kills):
        moment = chance.choices(["staging", "loading", "training", "uploading"], [2, 1, 2, 4])[0]
        with bench.start("killed", length) as job:
            _wait_for(moment, job, bench)
            time.sleep(chance.uniform(0, 0.3 if moment == "training" else 0.02))
            job.send(signal.SIGKILL, [chance.randrange(2)])
            time.sleep(chance.uniform(0, 0.02))  # The other host outlives it a little.
        if "damaged" in job.printed:
            sys.exit(f"A kill damaged a checkpoint:\n{job.printed}")
        steps = checked_steps(bench.bucket, "killed")
        begun = {int(name[5:13]) for name in bench.bucket.names("killed/checkpoints/")}
        met["staging"] += len(list(job.folder.rglob("set/train.rec"))) < 2
        met["uploading"] += moment != "staging" and max(begun, default=0) > max(steps, default=0)
        print(f"kill {kill + 1}, aimed at {moment}: steps {steps} are saved", flush=True)
    bench.start("killed", length).finish()
    bench.train_locally("killed", length)
    bench.compare_models("killed")
    print(
        f"Identical after {kills} kills. {met['staging']} left a host's copy of the set "
        f"unfinished, and {met['uploading']} a checkpoint."
    )


def _wait_for(moment: str, job: Job, bench: Bench) -> None:
    job.wait_for(lambda: bench.has_seen("GET", "train.rec"))
    if moment != "staging":
        job.wait_for(lambda: "Expected memory" in job.printed)
    if moment in ("training", "uploading"):
        job.wait_for(lambda: bench.has_seen("PUT", ".saved-step"))
    if moment == "uploading":
        bench.proxy.requests.clear()
        job.wait_for(lambda: bench.has_seen("PUT", ".safetensors"))


def check_resizing(bench: Bench) -> None:
    for hosts, stop in ((2, 15), (1, 30), (3, 45)):
        more = ("train.max_steps=45", f"train.stop_after_steps={stop}")
        printed = bench.start("resized", *more, hosts=hosts).finish()
        if stop > 15 and f"Resuming from step {stop - 15}." not in printed:
            sys.exit(f"The run did not resume:\n{printed}")
        bench.train_locally("resized", *more, hosts=hosts)
    bench.compare_models("resized")
    print("Resumed on 1 and on 3 hosts, it is identical to a local run resumed likewise.")


def check_flaky_store(bench: Bench) -> None:
    """A stall outlasts the client's patience with a silent connection."""
    more, proxy = ("train.max_steps=120", "checkpoint.keep=100"), bench.proxy
    # A step takes a second, or the run would be over before its first save is.
    keys = {"type": "tests.training.plugins.Slow", "part": "backbone", "rank": 0, "seconds": 1}
    slowly = [f"callbacks.slow.{key}={value}" for key, value in keys.items()]
    proxy.fail_at_random(0.2)
    proxy.stall_seconds, draw = 20, proxy.fault
    faults: Counter[str | None] = Counter()

    def counted(method: str, path: str) -> str | None:
        faults[fault := draw(method, path)] += 1
        return fault

    proxy.fault = counted
    with bench.start("flaky", *more, *slowly) as job:
        job.wait_for(lambda: "step 50/" in job.printed)
        job.send(signal.SIGTERM)
        job.status()
    reported = re.search(r"saved step (\d+)", job.printed)
    if not reported or int(reported[1]) not in checked_steps(bench.bucket, "flaky"):
        sys.exit(f"The step of the stop is not in the bucket:\n{job.printed}")
    printed = job.printed + bench.start("flaky", *more, *slowly).finish()
    proxy.fault = lambda *_: None
    skipped = set(map(int, re.findall(r"Step (\d+) is not saved", printed)))
    stored = checked_steps(bench.bucket, "flaky")
    if missing := set(range(6, 121, 6)) - skipped - set(stored):
        sys.exit(f"Steps {missing} are missing without a word:\n{printed}")
    bench.train_locally("flaky", *more)
    bench.compare_models("flaky")
    print(
        f"Identical after {faults.total() - faults[None]} faults in {faults.total()} requests: "
        f"{dict(faults)}. Steps {stored} are whole, and {sorted(skipped)} were said to be skipped."
    )


def check_two_jobs(bench: Bench) -> None:
    endless = "train.max_steps=100000"
    with (
        bench.start("contested", endless, hosts=1, place="first") as first,
        bench.start("contested", endless, hosts=1, place="second") as second,
    ):
        servers.wait_until(lambda: not (first.ranks[0].is_alive() and second.ranks[0].is_alive()))
        refused = [job for job in (first, second) if "already running" in job.printed]
        trained = [job for job in (first, second) if "Expected memory" in job.printed]
    if (len(refused), len(trained)) != (1, 1) or refused == trained:
        sys.exit(f"Not exactly one job was refused:\n{first.printed}\n{second.printed}")
    print("Of two jobs started together, one trained and the other was refused.")


def check_paused_job(bench: Bench) -> None:
    length = "train.max_steps=120"
    with bench.start("paused", length, place="first") as paused:
        _wait_for("uploading", paused, bench)
        paused.send(signal.SIGSTOP)
        bench.start("paused", length, place="second").finish()
        before = bench.bucket.contents("paused/")
        paused.send(signal.SIGCONT)
        status = paused.status()
    after = bench.bucket.contents("paused/")
    if not status or "has taken over" not in paused.printed:
        sys.exit(f"The paused job did not notice:\n{paused.printed}")
    if changed := [name for name in before if after.get(name) != before[name]]:
        sys.exit(f"The paused job changed {changed}.")
    bench.train_locally("paused", length)
    bench.compare_models("paused")
    print(
        f"A job paused in an upload woke after a takeover, and changed none of {len(before)} "
        f"files. It added {sorted(after.keys() - before.keys()) or 'none'}."
    )
