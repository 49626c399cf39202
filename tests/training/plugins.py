"""A user's classes, as the tests of the trainer's seams name them."""

import os
import time

import numpy as np
import torch
from torch import nn

import recognition


class Diary(recognition.Callback):
    """Its state has every kind of value, and differs between the ranks."""

    def __init__(self, stop_at=None):
        self.stop_at, self.steps, self.verified = stop_at, [], {}
        self.more = {"rank": None, "pair": (0, {1}), "norms": [], "sum": np.zeros(2)}

    def on_step(self, run):
        assert self.more["rank"] in (None, run.rank) or run.world_size != self.more["ranks"]
        self.steps.append(run.step)
        self.more |= {"rank": run.rank, "ranks": run.world_size, "sum": self.more["sum"] + run.step}
        self.more["norms"].append(run.head.centers.norm())
        if run.rank == run.world_size - 1:
            run.log({"mine/loss": (run.step - 5) ** 2, "mine/norms": sum(self.more["norms"])})
            if run.step == self.stop_at:
                run.stop()

    def on_verified(self, run):
        assert run.step not in self.verified
        self.verified[run.step] = run.metrics["eval/unseen/accuracy"]
        run.log({"mine/verifications": len(self.verified)})

    def on_end(self, run):
        assert self.steps == list(range(1, run.step + 1))
        assert self.more["pair"] == (0, {1})
        assert self.more["sum"].tolist() == [sum(self.steps)] * 2

    def state_dict(self):
        return {"steps": self.steps, "verified": self.verified, "more": self.more}

    def load_state_dict(self, state):
        vars(self).update(state)


class Backwards:
    def __init__(self, labels, batch_size, seed, stride=1):
        self.count, self.batch_size, self.stride = len(labels), batch_size, stride

    def __call__(self, step):
        return [
            -(step * self.batch_size + i) * self.stride % self.count for i in range(self.batch_size)
        ]


class Restless(Backwards):
    def __call__(self, step):
        self.stride += 1
        return super().__call__(step)


class Memory(nn.Module):
    """Each rank remembers its own samples, and pulls them toward their centres' mean."""

    def __init__(self):
        super().__init__()
        self.register_buffer("times_seen", torch.zeros(1000))

    def forward(self, images, embeddings, labels, indices, step, head):
        self.times_seen[indices] += 1
        pull = (embeddings - head.centers.mean(0)).square().mean(1)
        return (pull * self.times_seen[indices]).mean() / (1 + step)


class Counting(torch.optim.Optimizer):
    """It keeps a count in its groups and a list in its state, as some published ones do."""

    def __init__(self, params, lr, depth=2):
        super().__init__(params, {"lr": lr, "depth": depth, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                recent = self.state[weight].setdefault("recent", [])
                recent[:] = [*recent, weight.grad.clone()][-group["depth"] :]
                weight -= group["lr"] * sum(recent) / group["count"]


class Slow(recognition.Callback):
    def __init__(self, part, rank, seconds):
        self.part, self.rank, self.seconds = part, rank, seconds

    def on_start(self, run):
        if run.rank != self.rank:
            return
        if self.part == "backbone":
            run.backbone.register_forward_hook(lambda *_: time.sleep(self.seconds))
        elif self.part == "data":
            load = run.batches._load
            run.batches._load = lambda *given: time.sleep(self.seconds) or load(*given)

    def on_step(self, run):
        if self.part == "callbacks" and run.rank == self.rank:
            time.sleep(self.seconds)


class Corrupt(recognition.Callback):
    """Spoils one rank's embeddings at one step."""

    def __init__(self, step, rank, how):
        self.step, self.rank, self.how = step, rank, how

    def on_start(self, run):
        def spoil(module, inputs, embeddings):
            if (run.step + 1, run.rank) == (self.step, self.rank) and module.training:
                return embeddings * (torch.nan if self.how == "void" else -1)
            return None

        run.backbone.register_forward_hook(spoil)


class Die(recognition.Callback):
    """A SIGKILL of the last rank, if the file `switch` exists."""

    def __init__(self, step, switch):
        self.step, self.switch = step, switch

    def on_step(self, run):
        if (run.step, run.rank) == (self.step, run.world_size - 1) and os.access(
            self.switch, os.F_OK
        ):
            os.kill(os.getpid(), 9)
