"""Stop early on a metric of your own, which also chooses `best`.

torchrun --standalone --nproc-per-node=2 examples/early_stopping.py output_dir=runs/early
"""

import math
import sys

import torch
from torch.nn import functional

import recognition


class EarlyStopping(recognition.Callback):
    """Measures how far a face's embedding moves when the face is made darker."""

    def __init__(self, every_steps=10, patience=3):
        self.every_steps, self.patience = every_steps, patience
        self.lowest, self.tries_without_gain = math.inf, 0

    def on_start(self, run):
        chosen = range(0, len(run.dataset), 1 + len(run.dataset) // 32)
        self.faces = torch.stack([run.dataset.image(index, size=112) for index in chosen])
        self.stop_if_out_of_patience(run)  # The same command does not go on after a stop.

    def on_step(self, run):
        if run.step % self.every_steps:
            return
        cosines = functional.cosine_similarity(run.embed(self.faces), run.embed(self.faces // 2))
        error = float(1 - cosines.mean())
        run.log({"mine/darkness_error": error})
        self.tries_without_gain = 0 if error < self.lowest else self.tries_without_gain + 1
        self.lowest = min(self.lowest, error)
        self.stop_if_out_of_patience(run)

    def stop_if_out_of_patience(self, run):
        # Each rank has BatchNorm statistics of its own. The model that is saved is rank 0's.
        if run.rank == 0 and self.tries_without_gain >= self.patience:
            run.stop()

    def state_dict(self):
        return {"lowest": self.lowest, "tries_without_gain": self.tries_without_gain}

    def load_state_dict(self, state):
        self.lowest, self.tries_without_gain = state["lowest"], state["tries_without_gain"]


if __name__ == "__main__":
    metric = "checkpoint.best_metric=mine/darkness_error"
    recognition.fit(metric, *sys.argv[1:], callbacks=[EarlyStopping()])
