"""What staging and saving cost, for bucket.py. Each is timed in turns with its yardstick."""

import filecmp
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import recognition
from scripts.checks.bucket_jobs import Job
from scripts.checks.bucket_server import checked_steps, program

SET_BYTES, LINK_BYTES_A_SECOND = 2 * 10**9, 50e6
# The package's import, which a trainer has behind it, is not timed. That of boto3 is.
STAGE = """
import re, sys, time
from pathlib import Path
from recognition.storage import local_path
began = time.perf_counter()
copy = local_path(sys.argv[1])
seconds = time.perf_counter() - began
print(seconds, re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1], copy)
"""
SAVED_STEP = 6
SAVING = [
    *("data=synthetic", "data.synthetic_classes=1000000", "data.synthetic_images=1000"),
    *("data.workers=0", "backbone.image_size=32", "backbone.width=4", "backbone.blocks=[1]"),
    *("head.sample_rate=0.1", "optimizer=sgd", "train.batch_size=32", "train.device=cpu"),
    *("train.compile=false", "train.max_steps=100000", "log.every_steps=100000"),
    *(f"checkpoint.keep_every_steps={10 * SAVED_STEP}", "wandb.mode=disabled"),
]


def check_staging(folder: Path, bucket: Any, rounds: int) -> None:
    source, target, draw = folder / "train.rec", folder / "copy", np.random.default_rng(0)
    with source.open("wb") as file:
        for _ in range(100):
            file.write(draw.bytes(SET_BYTES // 100))
    bucket.client.upload_file(str(source), bucket.name, "large/train.rec")
    rclone = [
        *(program("rclone"), "copy", f":s3:{bucket.name}/large", str(target), "--config=/dev/null"),
        *("--s3-provider=SeaweedFS", f"--s3-endpoint={os.environ['AWS_ENDPOINT_URL']}"),
        f"--s3-access-key-id={os.environ['AWS_ACCESS_KEY_ID']}",
        f"--s3-secret-access-key={os.environ['AWS_SECRET_ACCESS_KEY']}",
    ]
    ours = [sys.executable, "-c", STAGE, f"{bucket.url}/large"]
    ratios = []
    for _ in range(rounds):
        os.sync()
        began = time.perf_counter()
        subprocess.run(rclone, check=True)
        yardstick = time.perf_counter() - began
        shutil.rmtree(target)
        environment = os.environ | {"XDG_CACHE_HOME": str(target)}
        seconds, peak, copy = subprocess.check_output(ours, env=environment, text=True).split()
        if not filecmp.cmp(source, Path(copy, source.name), shallow=False):
            sys.exit("The staged copy differs from its source.")
        shutil.rmtree(target)
        ratios.append(float(seconds) / yardstick)
        memory = f"{int(peak) / 1024:.0f} MiB"
        print(f"rclone {yardstick:.1f} s, ours {float(seconds):.1f} s in {memory}", flush=True)
    print(f"Staging takes {median(ratios):.2f} times as long as rclone, as the median.")


class OneSave(recognition.Callback):
    """Saves once, and times the steps before, during and after that. Then it ends the process."""

    def __init__(self) -> None:
        self._marks: list[float] = []
        self._stored_at = 0

    def on_step(self, run: Any) -> None:
        self._marks.append(time.perf_counter())
        run.will_save = run.step == 3 * SAVED_STEP
        if not self._stored_at and run.logs.folder.saved_step.exists():
            self._stored_at = run.step
        if self._stored_at and run.step == self._stored_at + 2 * SAVED_STEP:
            steps, first = np.diff(self._marks), 3 * SAVED_STEP - 1
            during = steps[first : self._stored_at]
            usual = np.median([*steps[SAVED_STEP:first], *steps[self._stored_at :]])
            figures = {
                "stored after": during.sum(),
                "longest step": during.max(),
                "usual step": usual,
                "lost": during.sum() - usual * len(during),
            }
            print(f"timed: {json.dumps(figures)}", flush=True)
            os._exit(0)


def _held_link() -> Callable[[int], None]:
    """All uploads share it."""
    link = threading.Lock()

    def carry(size: int) -> None:
        with link:
            time.sleep(size / LINK_BYTES_A_SECOND)

    return carry


def check_saving(folder: Path, bucket: Any, proxy: Any, rounds: int, more: list[str]) -> None:
    proxy.before_upload = _held_link()
    settings = [*SAVING, f"callbacks.timer.type={__name__}.OneSave", *more]
    for number in range(rounds):
        places = {"local": folder / "hosts" / "run", "bucket": f"{bucket.url}/saved-{number}"}
        for name, place in places.items():
            job = Job(folder / "hosts", [*settings, f"output_dir={place}"], proxy.port, hosts=1)
            figures = json.loads(job.finish().partition("timed: ")[2].splitlines()[0])
            words = ", ".join(f"{key} {seconds:.2f} s" for key, seconds in figures.items())
            print(f"{name}: {words}", flush=True)
        if not checked_steps(bucket, f"saved-{number}"):
            sys.exit("The checkpoint is not in the bucket.")
    proxy.before_upload = lambda size: None
