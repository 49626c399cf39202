"""What is checked before a new run begins, and said of one that has gone badly."""

import logging
from contextlib import closing

from recognition.config import Config
from recognition.data import ImageSet
from recognition.data.images import may_be_photograph
from recognition.data.loading.scan import scan
from recognition.data.views import shared_names
from recognition.distributed import failing_together, rank
from recognition.errors import InputError
from recognition.evaluation.seen import sample_of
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


def check_data(config: Config, inputs: Inputs) -> None:
    with failing_together():
        if rank() == 0 and config.data.root is not None:
            if config.data.same_names is None and (names := shared_names(inputs.dataset)):
                raise InputError(
                    f"data.root: {len(names):,} name(s), such as {min(names)!r}, stand in several "
                    "sets. If each is one person, set data.same_names=join. If they are different "
                    "people, set data.same_names=apart."
                )
            sets = [inputs.dataset, *(own.images for own in inputs.verification.sets.values())]
            sets += [inputs.teaching.images] if inputs.teaching and inputs.teaching.images else []
            for images in [] if config.data.aligned else sets:
                _check_sizes(sample_of(images), config, inputs)
            warn_if_unaligned(sets)


def _check_sizes(images: ImageSet, config: Config, inputs: Inputs) -> None:
    """A trained model expects the template. One that starts from nothing only learns less well."""
    teacher = inputs.teaching.model.network.image_size if inputs.teaching else 0
    wanted = max(config.backbone["image_size"], teacher)
    with closing(scan(lambda i: images.photo(i).size, len(images), "Checking", None)) as sizes:
        for index, size in enumerate(sizes):
            if isinstance(size, tuple) and may_be_photograph(size, wanted):
                doubt = (
                    f"{images.describe(index)} is {size[0]}×{size[1]}, so it may be a whole "
                    "photograph and not an aligned face. `recognition data align` aligns "
                    "photographs. If they are aligned already, set data.aligned=true."
                )
                if config.init_from or inputs.teaching:
                    raise InputError(doubt)
                logger.warning(doubt)
                return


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
