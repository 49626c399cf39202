"""Notices a model that gives all faces one embedding, and keeps it from being shipped."""

import logging
from contextlib import suppress

import torch
from torch.nn import functional

from recognition.config import Config
from recognition.distributed import failing_together
from recognition.errors import InputError
from recognition.training.callback import Callback, Run
from recognition.training.verification import SETTLING_STEPS

logger = logging.getLogger(__name__)
_COLLAPSED_COSINE = 0.99
_MOST_FACES = 32


class CollapseCheck(Callback):
    def __init__(self, config: Config) -> None:
        self._intervals = config.eval.every_steps, config.eval.large_every_steps
        self._began_trained = bool(config.init_from)

    def on_step(self, run: Run) -> None:
        is_due = run.rank == 0 and run.is_due(*self._intervals) and not run.is_finished
        if is_due and (collapse := collapse_of(run)):
            logger.warning(collapse)

    def on_end(self, run: Run) -> None:
        if not run.is_finished:
            return
        with failing_together():
            if run.rank > 0 or not (collapse := collapse_of(run)):
                return
            if self._began_trained or run.total_steps >= SETTLING_STEPS:
                folder = run.logs.folder
                raise InputError(
                    f"{collapse} It is of no use, so {folder.model} is not written. Its checkpoint "
                    f"is {folder.checkpoint(run.step)}."
                )
            logger.info("So short a run is only a trial: it tells no faces apart yet.")


def collapse_of(run: Run) -> str | None:
    """What to tell the user, if the model cannot tell some of the set's images apart."""
    count = max(2, min(_MOST_FACES, run.state.trainer.settings.micro_batch_sizes()[0][0]))
    dataset, faces = run.dataset, []
    for index in range(0, len(dataset), -(-len(dataset) // count)):
        with suppress(InputError):
            faces.append(dataset.image(index, run.backbone.image_size))
    if not faces or len(images := torch.stack(faces).unique(dim=0)) < 2:
        return None
    directions = functional.normalize(run.embed(images).cpu().double())
    cosine = 1 - float(functional.pdist(directions).square().mean()) / 2
    if cosine < _COLLAPSED_COSINE:
        return None
    return (
        f"At step {run.step:,} the model has collapsed: different faces get nearly the "
        f"same embedding, with a mean cosine of {cosine:.4f}. A lower optimizer.lr or "
        "optimizer.weight_decay may prevent that, or a longer run."
    )
