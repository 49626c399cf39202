"""Kill a two-process run with SIGKILL again and again, and compare it with one never killed.

python scripts/checks/kill_and_resume.py FOLDER [--kills 200] [--seed 0]
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from recognition import train
from recognition.runs.folder import RunLayout

# The ranks are forked from a server that has these, which spares each start ten seconds.
PRELOADED = ["recognition.training.run", "hydra", "torch._dynamo"]
STEPS_PER_KILL = 12
SETTINGS = [
    *("data=synthetic", "data.synthetic_classes=20000", "data.synthetic_images=500"),
    *("data.workers=1", "augmentation=jitter", "backbone.image_size=32", "backbone.width=4"),
    *("head.sample_rate=0.1", "optimizer=lamb", "margin=adaface", "train.batch_size=32"),
    *("train.device=cpu", "checkpoint.every_steps=6", "log.every_steps=2", "wandb.mode=disabled"),
]


def be_rank(rank: int, port: int, overrides: list[str], log: Path) -> None:
    os.setsid()  # So that one signal reaches its loader worker too.
    with log.open("a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": port}
    os.environ.update({key: str(own) for key, own in place.items()}, MASTER_ADDR="127.0.0.1")
    sys.exit(train.main(overrides))


class Run(RunLayout):
    def __init__(self, folder: Path, steps: int) -> None:
        folder.mkdir(parents=True)
        super().__init__(folder)
        self.steps, self.log = steps, folder / "job.log"

    def start(self) -> list[BaseProcess]:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.log.write_text("")
        own = [*SETTINGS, f"output_dir={self.path}", f"train.max_steps={self.steps}"]
        server = multiprocessing.get_context("forkserver")
        server.set_forkserver_preload(PRELOADED)
        ranks: list[BaseProcess] = [
            server.Process(target=be_rank, args=(rank, port, own, self.log)) for rank in range(2)
        ]
        for process in ranks:
            process.start()
        return ranks

    def finish(self) -> dict[str, object]:
        """The checksums of the last checkpoint and the model, and the logged losses."""
        for process in self.start():
            process.join()
            if process.exitcode:
                sys.exit(f"The run failed:\n{self.log.read_text()}")
        manifest = self.checkpoint(self.steps) / "manifest.json"
        lines = map(json.loads, self.metrics.read_text().splitlines())
        return {
            "checkpoint": json.loads(manifest.read_text())["files"],
            "model": (self.model / "model.safetensors").read_bytes(),
            "losses": [(line["step"], line["train/loss"]) for line in lines],
        }

    def newest_step(self) -> int:
        return max(self.saved_checkpoints(), default=0)

    def is_saving(self) -> bool:
        """In the background: the run's one direct save is its last."""
        is_background = "Saves go on in the background" in self.log.read_text()
        return is_background and any(self.checkpoints.glob(".partial-step-*"))

    def kill_at_random(self, step: int, chance: random.Random) -> None:
        """While the job loads its checkpoint, soon after `step` is saved, or as a save begins."""
        saved, ranks = self.newest_step(), self.start()
        self._wait(ranks, lambda: "Expected memory" in self.log.read_text())
        moment = chance.choices(["loading", "training", "saving"], [1, 4, 3])[0]
        if moment != "loading":
            self._wait(ranks, lambda: self.newest_step() > max(saved, step))
        if moment == "saving":
            self._wait(ranks, self.is_saving)
        time.sleep(chance.uniform(0, 0.03 if moment == "saving" else 0.2))
        for process in ranks:
            with suppress(ProcessLookupError):
                assert process.pid
                os.killpg(process.pid, signal.SIGKILL)
        for process in ranks:
            process.join()
        if "damaged" in self.log.read_text():
            sys.exit(f"A kill damaged a checkpoint:\n{self.log.read_text()}")

    def _wait(self, ranks: list[BaseProcess], condition: Callable[[], bool]) -> None:
        while not condition():
            if not all(process.is_alive() for process in ranks):
                sys.exit(f"The run ended before it was killed:\n{self.log.read_text()}")
            time.sleep(0.005)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the two runs")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if any(arguments.folder.glob("*")):
        parser.error(f"{arguments.folder} is not empty. Name a new folder.")
    os.environ["OMP_NUM_THREADS"] = "1"
    chance, steps = random.Random(arguments.seed), STEPS_PER_KILL * arguments.kills + 120
    killed, in_saves = Run(arguments.folder / "killed", steps), 0
    for kill in range(arguments.kills):
        if killed.newest_step() > steps - 60:
            sys.exit(f"The run was too quick for {arguments.kills} kills. Raise STEPS_PER_KILL.")
        killed.kill_at_random(STEPS_PER_KILL * kill + chance.randrange(STEPS_PER_KILL), chance)
        in_saves += killed.is_saving()
        print(f"kill {kill + 1}: step {killed.newest_step()} is saved", flush=True)
    found, expected = killed.finish(), Run(arguments.folder / "whole", steps).finish()
    if different := [key for key in expected if found[key] != expected[key]]:
        sys.exit(f"The killed run differs in its {' and '.join(different)}.")
    print(f"Identical after {arguments.kills} kills, {in_saves} of them in a background save.")


if __name__ == "__main__":
    main()
