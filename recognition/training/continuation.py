"""`continue_from`: a new run that takes the whole state of another, and may change its settings."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch

from recognition.aliases import as_named
from recognition.config import SCHEDULES, Config, PaceConfig, TrainConfig, section_of
from recognition.data import FaceDataset
from recognition.data.formats.built_in import is_demo
from recognition.distributed import failing_together, gather_json, rank
from recognition.errors import InputError, about, is_out_of_memory
from recognition.files import atomic_path
from recognition.models import open_model, save_model
from recognition.models.folder import best_model_in
from recognition.models.remote import model_path
from recognition.runs.arcface_torch import RANK_FILES, ArcfaceCheckpoint, rank_files_in
from recognition.runs.best import BestSoFar, Metric
from recognition.runs.checkpoint_files import CheckpointReader, changes, listed
from recognition.runs.checkpoints import point_best_at
from recognition.runs.fingerprints import DATA_FINGERPRINT
from recognition.runs.folder import Parent, RunFolder, RunLayout, checkpoint_of
from recognition.storage import fetched
from recognition.training.build import build_schedule
from recognition.training.start.baseline import Baseline
from recognition.training.start.centers import start_centers
from recognition.training.start.numbering import true_numbering
from recognition.training.state import RunState, Source
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)
_SHAPES = ("optimizer.name", "optimizer.type", "head.sub_centers", "adapter.name", "pace.name")
# Each part of the state starts afresh if this key changes. The loss's terms name their own.
_DEPENDS_ON = {"centers": DATA_FINGERPRINT, "margin": "margin.type", "sampler": "head.sampler.type"}
# These judge a run by its own steps.
_NEVER_TAKEN = ("best", "incidents", "stalls")


def open_source(config: Config, dataset: FaceDataset, settings: Mapping[str, Any]) -> Source:
    """All ranks take the checkpoint that rank 0 finds, as its run may still be saving."""
    assert config.continue_from
    with failing_together(), about("continue_from"):
        path = model_path(config.continue_from).resolve()
    found = gather_json(as_named(checkpoint_of(path) or ""))[0]
    with failing_together(), about("continue_from"):
        if found:
            return CheckpointReader(model_path(found))
        fetched(path.parent if path.match(RANK_FILES) else path)
        if files := rank_files_in(path):
            if config.pace.is_fast:
                raise InputError("pace=fast cannot go on from arcface_torch's run. Leave it out.")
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
        peak = group.get("initial_lr") if config.states("optimizer.lr") else None
        factor = group["lr"] / (peak or config.optimizer.lr / source.rate_factor or 1)
    else:
        before, section = Parent.of(source.manifest), section_of(saved, "schedule")
        length = {key: saved[f"train.{key}"] for key in ("batch_size", "epochs", "max_steps")}
        kind = SCHEDULES[section["name"]](**section)
        pace = PaceConfig(**section_of(saved, "pace"))
        earlier = build_schedule(kind, TrainConfig(**length), saved[images], before, pace)
        epochs = Fraction((step + before.data_shift) * length["batch_size"], saved[images])
        factor = earlier(step)
    shift = math.ceil(epochs * settings[images] / config.train.batch_size) - step
    parent = Parent(as_named(source.folder), step, shift, None, changed)
    schedule = build_schedule(config.schedule, config.train, settings[images], parent, config.pace)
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
    depends_on = _DEPENDS_ON | {term.state_name: term.depends_on for term in trainer.losses.terms}
    fresh = [*_NEVER_TAKEN, *(part for part, key in depends_on.items() if key in parent.changes)]
    if "loss.type" in parent.changes:  # Also if this run has no such term.
        fresh.append("loss")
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


def inherit_best(
    source: Source,
    folder: RunFolder,
    verification: Verification,
    baseline: Baseline,
    best: BestSoFar,
    config: Config,
    device: torch.device,
) -> None:
    """A continued fine-tune has still to beat the model that its parent would recommend."""
    earlier = best_model_in(RunLayout.around(source.folder).path)
    is_other = earlier is not None and earlier.resolve() != source.folder
    if not (gather_json(is_other)[0] and verification.sets):
        return
    with failing_together():
        model = open_model(RunLayout.around(source.folder).best)
    own = verification.fresh()
    values = own.run(model.network_on(device), device, with_large=False)
    baseline.add_missing(own.embeddings)
    best.step = 0
    if verification.best_metric in values:
        best.take(
            0, Metric.named(verification.best_metric, config.checkpoint.best_direction), values
        )
    with failing_together():
        if rank() == 0:
            assert model.spec is not None
            with atomic_path(folder.inherited) as made:
                made.mkdir()
                save_model(made, model.network, model.spec, model.facts)
            if problem := point_best_at(folder, folder.inherited, best, None):
                logger.warning(problem)
