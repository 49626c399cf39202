"""The time and the extra memory of saving and loading a checkpoint. It needs Linux.

torchrun --standalone --nproc-per-node=2 scripts/benchmark_checkpoint.py FOLDER [overrides]

It saves if FOLDER has no checkpoint. Run it again, on any number of processes, to load.
"""

import argparse
import time
from pathlib import Path

import torch

from recognition.benchmark.measure import PeakMemory
from recognition.distributed import gather_json, process_group, rank, world_size
from recognition.train import compose_config
from recognition.training.build import build_trainer
from recognition.training.checkpoint.store import Checkpoints
from recognition.training.failure import reporting_once
from recognition.training.parts import build_dataset
from recognition.training.run_folder import RunFolder

SETTINGS = ["data=synthetic", "data.synthetic_classes=1000000", "backbone.embedding_dim=512"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments, device = parser.parse_args(), torch.device("cpu")
    run = RunFolder(arguments.folder)
    with reporting_once(), process_group(device), run.claimed():
        config = compose_config([*SETTINGS, *arguments.overrides])
        dataset = build_dataset(config.data, config.backbone["image_size"])
        checkpoints = Checkpoints(run, {"overrides": arguments.overrides}, config.backbone, keep=1)
        saving = checkpoints.newest_step() is None
        if saving:
            run.check_unused()
            run.describe("", dataset.class_names)
        trainer = build_trainer(config, dataset, device)
        for state in trainer.center_optimizer.row_state.values():
            state.fill_(1)  # As late in a run, when every page has been touched.

        memory, start = PeakMemory(device), time.perf_counter()
        if saving:
            checkpoints.save(trainer, {})
        else:
            checkpoints.resume(trainer)
        seconds, added = time.perf_counter() - start, max(gather_json(memory.bytes()))
        if rank() == 0:
            print(
                f"{'Saved' if saving else 'Loaded'} {dataset.num_classes:,} classes on "
                f"{world_size()} process(es) in {seconds:.1f} s, adding at most "
                f"{added / 1e6:.0f} MB to a rank's memory."
            )


if __name__ == "__main__":
    main()
