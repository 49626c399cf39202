"""Callbacks, and the run as they see it.

A checkpoint holds each callback's state as it was after `on_step`, and a resumed run goes on with
the next step. So no step is told twice, and none is missed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from recognition.backbones import Backbone
from recognition.data import FaceDataset, TrainingBatches
from recognition.distributed import rank, world_size
from recognition.errors import InputError
from recognition.head import PartialFC
from recognition.runs.checkpoints import Checkpoints
from recognition.runs.logs import Log
from recognition.training.state import RunState
from recognition.training.step.results import StepResult


class Callback:
    """Every method is optional, and is called on all ranks."""

    def on_start(self, run: "Run") -> None:
        """Before the first step, and also after a resume."""

    def before_step(self, run: "Run") -> None:
        """The step after `run.step` is about to begin."""

    def on_step(self, run: "Run") -> None:
        """`run.step` steps are done."""

    def on_verified(self, run: "Run") -> None:
        """`run.metrics` has the figures of the verification sets."""

    def on_end(self, run: "Run") -> None:
        """The last step is saved. A run that a signal stops does not get here."""

    def state_dict(self) -> Mapping[str, Any]:
        """What checkpoints keep: tensors, arrays, numbers, texts, and containers of those."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """It is called before `on_start`, if the checkpoint has a state for this callback."""


@dataclass
class Line:
    """What is logged of the latest step. Checkpoints hold it, so a resumed run can write it."""

    values: dict[str, float] = field(default_factory=dict)
    verified: dict[str, float] | None = None  # all that is logged once verification has begun

    def state_dict(self) -> dict[str, Any]:
        return {"values": self.values, "verified": self.verified}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.values, self.verified = state["values"], state["verified"]

    def clear(self) -> None:
        self.values, self.verified = {}, None


@dataclass(kw_only=True)
class Run:
    """The properties, `embed`, `log` and `stop` are public. The fields serve our own callbacks."""

    state: RunState
    batches: TrainingBatches
    checkpoints: Checkpoints
    logs: Log
    line: Line
    tell: Callable[[str], None]  # calls that hook of every callback
    results: Sequence[StepResult] = ()  # those read since the last `on_step`; a GPU's lag by one
    is_interrupted: bool = False  # it is about to save and stop, so there is no time to spare
    will_save: bool = False  # after this step's callbacks
    is_stopping: bool = False

    @property
    def step(self) -> int:
        return self.state.step

    @property
    def total_steps(self) -> int:
        return self.state.trainer.schedule.total_steps

    @property
    def is_finished(self) -> bool:
        return self.step == self.total_steps

    @property
    def backbone(self) -> Backbone:
        return self.state.trainer.backbone

    @property
    def head(self) -> PartialFC | None:
        return self.state.trainer.head

    @property
    def dataset(self) -> FaceDataset:
        return self.batches.dataset

    @property
    def device(self) -> torch.device:
        return self.state.trainer.device

    @property
    def rank(self) -> int:
        return rank()

    @property
    def world_size(self) -> int:
        return world_size()

    @property
    def metrics(self) -> dict[str, float]:
        """All that has been logged of this step."""
        return self.line.values | (self.line.verified or {})

    def embed(self, images: Tensor) -> Tensor:
        """Embeddings of uint8 images (N, 3, H, W), which leave no trace on training."""
        was_training = self.backbone.training
        with torch.no_grad():
            embeddings = self.state.trainer.embed(images.to(self.device), self.backbone.eval())
        self.backbone.train(was_training)
        return embeddings

    def log(self, values: Mapping[str, Any]) -> None:
        """To metrics.jsonl, W&B and TensorBoard. If ranks log one key, the lowest rank's counts."""
        place = self.line.values if self.line.verified is None else self.line.verified
        for key, value in values.items():
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            if not isinstance(key, str) or key == "step" or not isinstance(number, Real):
                raise InputError(
                    f"run.log was given {key!r}: {value!r}. Give a name other than 'step', and "
                    "one number."
                )
            place[key] = number if isinstance(number, int) else float(number)

    def stop(self) -> None:
        """All ranks save and stop after this step, even if only one asks."""
        self.is_stopping = True

    def is_due(self, *intervals: int) -> bool:
        """Everything is also due at the last step, and an interval of 0 means only then.

        Nothing is due at a step where a signal stops the run. To make up for that step, ask again
        in `on_start`.
        """
        is_multiple = any(every and self.step % every == 0 for every in intervals)
        return not self.is_interrupted and (self.is_finished or is_multiple)
