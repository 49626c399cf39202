"""Warnings about a run that can go on, but will hardly give what its user wants."""

import logging

from recognition.config import Config
from recognition.data.tools.overlap import overlaps
from recognition.distributed import failing_together, rank
from recognition.inference.detection.unaligned import warn_if_unaligned
from recognition.optim import Schedule
from recognition.run_layout import RunLayout
from recognition.training.inputs import Inputs
from recognition.training.loop import Progress
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)


def warn_about_settings(config: Config, schedule: Schedule) -> None:
    if schedule.warmup_steps >= schedule.total_steps:
        logger.warning(
            f"The warm-up takes {schedule.warmup_steps:,} steps and the run only "
            f"{schedule.total_steps:,}, so the learning rate rises to the end and never decays. "
            "Lower schedule.warmup_epochs, or train for longer."
        )
    data = config.data
    if data.root is not None and (
        data.synthetic_classes is not None or "data.synthetic_images" in config.typed_keys
    ):
        logger.warning(
            f"This run trains on data.root={data.root}, so data.synthetic_classes and "
            "data.synthetic_images do nothing. For made-up images, give data=synthetic and no "
            "data.root."
        )


def warn_about_data(config: Config, inputs: Inputs) -> None:
    sets = inputs.verification.sets
    with failing_together():
        if rank() == 0 and config.data.root is not None:
            warn_if_unaligned([inputs.dataset, *(own.images for own in sets.values())])
            for warning in overlaps(inputs.dataset, sets):
                logger.warning(warning)


def warn_of_losses(progress: Progress, verification: Verification, run: RunLayout) -> None:
    for name, last in verification.accuracies().items():
        if last < (first := progress.first_accuracies.get(name, 0)) - 1e-9:
            best = progress.best_step
            logger.warning(
                f"The run ends worse than it began on {name}: its accuracy fell from {first:.2%} "
                f"to {last:.2%}. "
                + ("" if best is None else f"The best checkpoint is {run.checkpoint(best)}. ")
                + "A lower optimizer.lr forgets less, and so does a higher teacher.weight in "
                "experiment=finetune."
            )
