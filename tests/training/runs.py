"""Tiny runs on drawn faces: in this process, on the pool's ranks, or under torchrun."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from recognition import InputError
from recognition.jobs.composition import compose_config
from recognition.jobs.job import run_job as train

ROOT = Path(__file__).parents[2]
TINY_NET = [
    *("backbone.image_size=32", "backbone.width=4", "backbone.blocks=[1]"),
    *("backbone.embedding_dim=16", "train.device=cpu", "wandb.mode=disabled"),
]


def settings(faces, output_dir, *overrides):
    """An epoch of the `faces` fixture is 5.75 of these steps."""
    return [
        *TINY_NET,
        *(f"data.root={faces}", f"output_dir={output_dir}", "train.batch_size=16"),
        *("train.max_steps=12", "log.every_steps=2", *overrides),
    ]


def run(overrides):
    assert train(compose_config(overrides)) == 0


def refusal(overrides):
    try:
        run(overrides)
    except InputError as error:
        return str(error)
    raise AssertionError("The run was not refused.")


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def untimed(lines):
    return [
        {key: value for key, value in line.items() if not re.search("second|time|slowest", key)}
        for line in lines
    ]


def checkpoint_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def checkpoint(folder, step):
    return folder / "checkpoints" / f"step-{step:08d}"


def saved_tensors(folder):
    """Everything in a checkpoint, read without the trainer's code."""
    tensors = load_file(folder / "model.safetensors") | load_file(folder / "trainer.safetensors")
    blocks = [load_file(path) for path in sorted(folder.glob("centers-*"))]
    keys = blocks[0] if blocks else ()
    return tensors | {f"rows/{key}": torch.cat([own[key] for own in blocks]) for key in keys}


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@contextmanager
def torchrun(overrides, log, *options, script="train.py"):
    """Two ranks. Whatever is left of the job is killed afterwards."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with log.open("w") as output:
        job = subprocess.Popen(
            [*command, "--local-addr=127.0.0.1", *options, script, *overrides],
            cwd=ROOT,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
        )
    try:
        yield job
    finally:
        if job.poll() is None:
            for process in psutil.Process(job.pid).children(recursive=True):
                process.kill()
            job.kill()
        job.wait()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "It did not happen."
        time.sleep(0.02)
