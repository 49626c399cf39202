"""Kill a two-process run with SIGKILL again and again, and compare it with one never killed.

python scripts/checks/kill_and_resume.py FOLDER [--kills 50] [--seed 0]
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from recognition.run_layout import RunLayout

STEPS_PER_KILL = 12
SETTINGS = [
    *("data=synthetic", "data.synthetic_classes=20000", "data.synthetic_images=500"),
    *("data.workers=1", "augmentation=jitter", "backbone.image_size=32", "backbone.width=4"),
    *("head.sample_rate=0.1", "optimizer=lamb", "margin=adaface", "train.batch_size=32"),
    *("train.device=cpu", "checkpoint.every_steps=3", "log.every_steps=2", "wandb.mode=disabled"),
]


class Run(RunLayout):
    def __init__(self, folder: Path, steps: int) -> None:
        folder.mkdir(parents=True)
        super().__init__(folder)
        self.steps, self.log = steps, folder / "job.log"

    def start(self) -> "subprocess.Popen[bytes]":
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        launcher += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "recognition.train"]
        own = [f"output_dir={self.path}", f"train.max_steps={self.steps}"]
        with self.log.open("w") as log:
            return subprocess.Popen([*launcher, *SETTINGS, *own], stdout=log, stderr=log)

    def finish(self) -> dict[str, object]:
        """The checksums of the last checkpoint and the model, and the logged losses."""
        if self.start().wait():
            sys.exit(f"The run failed:\n{self.log.read_text()}")
        manifest = self.checkpoint(self.steps) / "manifest.json"
        lines = map(json.loads, self.metrics.read_text().splitlines())
        return {
            "checkpoint": json.loads(manifest.read_text())["files"],
            "model": (self.model / "model.safetensors").read_bytes(),
            "losses": [(line["step"], line["train/loss"]) for line in lines],
        }

    def saved_step(self) -> int:
        return max(self.saved_checkpoints(), default=0)

    def is_saving(self) -> bool:
        return any(self.checkpoints.glob(".partial-*"))

    def kill_at_random(self, step: int, chance: random.Random) -> None:
        """Soon after `step` is saved, or one time in eight while the job loads its checkpoint."""
        saved, job = self.saved_step(), self.start()
        self._wait(job, lambda: "Expected memory" in self.log.read_text())
        if chance.random() > 1 / 8:
            self._wait(job, lambda: self.saved_step() > max(saved, step))
        time.sleep(chance.uniform(0, 0.2))
        launcher = psutil.Process(job.pid)
        processes = [*launcher.children(recursive=True), launcher]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
        if "damaged" in self.log.read_text():
            sys.exit(f"A kill damaged a checkpoint:\n{self.log.read_text()}")

    def _wait(self, job: "subprocess.Popen[bytes]", condition: Callable[[], bool]) -> None:
        while not condition():
            if job.poll() is not None:
                sys.exit(f"The run ended before it was killed:\n{self.log.read_text()}")
            time.sleep(0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the two runs")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if any(arguments.folder.glob("*")):
        parser.error(f"{arguments.folder} is not empty. Name a new folder.")
    chance, steps = random.Random(arguments.seed), STEPS_PER_KILL * arguments.kills + 60
    killed, in_saves = Run(arguments.folder / "killed", steps), 0
    for kill in range(arguments.kills):
        killed.kill_at_random(STEPS_PER_KILL * kill + chance.randrange(STEPS_PER_KILL), chance)
        in_saves += killed.is_saving()
        print(f"kill {kill + 1}: step {killed.saved_step()} is saved", flush=True)
    found, expected = killed.finish(), Run(arguments.folder / "whole", steps).finish()
    if different := [key for key in expected if found[key] != expected[key]]:
        sys.exit(f"The killed run differs in its {' and '.join(different)}.")
    print(f"After {arguments.kills} kills, {in_saves} of them in a save, the runs are identical.")


if __name__ == "__main__":
    main()
