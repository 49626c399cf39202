"""`continue_from`: a new run that takes the whole state of another, and may change its settings."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from recognition.config import SCHEMAS, Config, TrainConfig, section_of
from recognition.data import FaceDataset
from recognition.data.formats.built_in import is_demo
from recognition.distributed import failing_together, gather_json
from recognition.errors import InputError, about, is_out_of_memory
from recognition.runs.arcface_torch import RANK_FILES, ArcfaceCheckpoint, rank_files_in
from recognition.runs.checkpoint_files import CheckpointReader, changes, listed
from recognition.runs.folder import Parent, checkpoint_of
from recognition.training.build import build_schedule
from recognition.training.start.centers import start_centers
from recognition.training.start.known_people import DATA_FINGERPRINT
from recognition.training.start.models import TEACHER_DIGEST
from recognition.training.start.numbering import true_numbering
from recognition.training.state import RunState, Source

logger = logging.getLogger(__name__)
_SHAPES = ("optimizer.name", "head.sub_centers", "adapter.name")
# Each part of the state starts afresh if this key changes.
_DEPENDS_ON = {
    "centers": DATA_FINGERPRINT,
    "pairs": DATA_FINGERPRINT,
    "margin": "margin.type",
    "loss": "loss.type",
    "teacher": TEACHER_DIGEST,
}


def open_source(config: Config, dataset: FaceDataset, settings: Mapping[str, Any]) -> Source:
    """All ranks take the checkpoint that rank 0 finds, as its run may still be saving."""
    assert config.continue_from
    path = Path(config.continue_from).expanduser().resolve()
    found = gather_json(str(checkpoint_of(path) or ""))[0]
    with failing_together(), about("continue_from"):
        if found:
            return CheckpointReader(Path(found))
        if files := rank_files_in(path):
            return ArcfaceCheckpoint(files[0].parent, dataset, settings, config.train.accumulate)
        raise InputError(
            f"{path} holds no checkpoint. Name a run, one of its checkpoints, or a folder with "
            f"arcface_torch's {RANK_FILES}. For weights alone, use init_from."
        )


def parent_of(source: Source, config: Config, settings: Mapping[str, Any]) -> Parent:
    """The epoch and the rate go on from where they were."""
    step, saved, images = source.manifest["step"], source.manifest["settings"], "data (images)"
    changed = changes({**saved, "continue_from": config.continue_from}, settings)
    _check_changes(changed, config)
    if isinstance(source, ArcfaceCheckpoint):
        epochs, earlier, group = Fraction(source.first.epoch), None, source.first.group
        peak = group.get("initial_lr") if "optimizer.lr" in config.typed_keys else None
        factor = group["lr"] / (peak or config.optimizer.lr / source.rate_factor or 1)
    else:
        before, section = Parent.of(source.manifest), section_of(saved, "schedule")
        length = {key: saved[f"train.{key}"] for key in ("batch_size", "epochs", "max_steps")}
        kind = SCHEMAS["schedule", f"base_{section['name']}"](**section)
        earlier = build_schedule(kind, TrainConfig(**length), saved[images], before)
        epochs = Fraction((step + before.data_shift) * length["batch_size"], saved[images])
        factor = earlier(step)
    shift = math.ceil(epochs * settings[images] / config.train.batch_size) - step
    parent = Parent(str(source.folder), step, shift, None, changed)
    schedule = build_schedule(config.schedule, config.train, settings[images], parent)
    if schedule.total_steps <= step:
        raise InputError(
            f"continue_from: {source.folder} is at step {step:,}, where this run would be over. "
            "Raise train.epochs or train.max_steps, which count from the start of that run."
        )
    if earlier and schedule == replace(earlier, joint=None):
        return parent._replace(joint=earlier.joint)
    if (
        changed.keys() & {"schedule.milestones", "schedule.gamma"}
        and "schedule.name" not in changed
    ):
        return parent  # These ask for a jump.
    return parent._replace(joint=(step, factor))


def _check_changes(changed: Mapping[str, Any], config: Config) -> None:
    fixed = {key: changed[key] for key in _SHAPES if key in changed}
    if 0 in changed.get("head.weight", ()):
        fixed["head.weight"] = changed["head.weight"]
    if is_demo(config.data.root) and DATA_FINGERPRINT in changed and not config.data.exclude:
        fixed["data.root"] = ["another set", "the demo"]
    if fixed:
        raise InputError(
            f"continue_from cannot keep the state with these changes:\n{listed(fixed)}\nRepeat "
            "that run's settings, or start anew with init_from."
        )


def take_over(
    state: RunState, source: Source, parent: Parent, config: Config, dataset: FaceDataset
) -> None:
    trainer = state.trainer
    fresh = [part for part, key in _DEPENDS_ON.items() if key in parent.changes]
    fresh += [] if config.head.pair_weight else ["pairs"]
    with failing_together(), about("continue_from"):
        try:
            if isinstance(source, ArcfaceCheckpoint):
                trainer.backbone.load_state_dict(source.first.weights)
                source.row_of_class = true_numbering(source, trainer.backbone, dataset)
            state.read(source, fresh)
        except (RuntimeError, KeyError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{source.folder} holds other tensors than the command asks for. Repeat that "
                f"run's backbone and adapter. {' '.join(str(error).split())[:300]}"
            ) from error
    if "centers" in fresh and trainer.head and trainer.center_optimizer:
        by_faces, moments = config.head.init == "mean_embedding", trainer.center_optimizer.row_state
        kept = source.folder if config.head.keep_centers else None
        start_centers(
            trainer.head,
            trainer.backbone,
            dataset,
            kept,
            by_faces,
            moments=moments,
            must_keep=True,
        )
    if isinstance(source, ArcfaceCheckpoint):
        logger.info(f"{source.folder} is taken to have had gradient_acc={source.gradient_acc}.")
    logger.info(
        f"Continuing {source.folder} from step {parent.step:,}, at a rate of "
        f"{config.optimizer.lr * trainer.schedule(parent.step):.3g}. Changes:\n"
        f"{listed(parent.changes) or '  none'}"
    )
