"""A job from start to end: open the data, claim the folder, resume, train and save the model."""

import copy
import logging
import os
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from recognition.config import LONGEST_WAIT, Config, as_yaml, settings_that_must_match
from recognition.data import FaceDataset
from recognition.data.formats.demo import is_demo
from recognition.data.tools.overlap import overlaps
from recognition.distributed import (
    choose_device,
    failing_together,
    gather_json,
    process_group,
    rank,
    world_size,
)
from recognition.errors import InputError
from recognition.evaluation import open_verification_sets
from recognition.evaluation.report.runs import Best
from recognition.files import atomic_path
from recognition.inference.detection.unaligned import warn_if_unaligned
from recognition.models import Facts, OpenedModel, save_model
from recognition.optim import Schedule
from recognition.training import parts
from recognition.training.build import (
    build_batches,
    build_step_settings,
    build_teacher,
    build_trainer,
)
from recognition.training.checkpoint.background import BackgroundWriter
from recognition.training.checkpoint.content import content_digest
from recognition.training.checkpoint.state import RunState
from recognition.training.checkpoint.store import Checkpoints, saved_settings
from recognition.training.logs.console import printing_messages
from recognition.training.logs.log import Log, replay
from recognition.training.logs.wandb import Tracker, is_under_agent, resolve_mode
from recognition.training.loop import Intervals, Loop, Progress
from recognition.training.memory import spare_host_memory
from recognition.training.run_folder import RunFolder, default_output_dir
from recognition.training.start.backbone import open_start, spec_for_start, with_typed_keys
from recognition.training.start.known_classes import DATA_FINGERPRINT
from recognition.training.start.teaching import Teaching, open_teaching
from recognition.training.step.adapters import without_adapters
from recognition.training.stopping import catching_stop_signals
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Inputs:
    dataset: FaceDataset
    verification: Verification
    teaching: Teaching | None


def train(config: Config) -> int:
    """Start or resume the run. Returns the exit status: 0, or 128 + the signal that stopped it."""
    config.check_can_train()
    device = choose_device(config.train.device, for_training=True)
    timeout = min(config.train.timeout_seconds, LONGEST_WAIT)
    with process_group(device, timeout), printing_messages(rank() == 0):
        with failing_together():
            parts.build_margin(config.margin)
            build_step_settings(config, device)
        inputs = _as_first_listed(config, _open_inputs(config))
        # Named before init_from is read, so that a run is found again without that model.
        settings = _agreed_settings(config, inputs)
        run = _folder_for(config, settings)
        with run.claimed():
            config, start = _with_start(config, run)
            settings = _agreed_settings(config, inputs) if config.init_from else settings
            with closing(BackgroundWriter(spare_host_memory, timeout)) as writer:
                keep, background = config.checkpoint.keep, config.checkpoint.background
                content = _content_of(config, inputs)
                checkpoints = Checkpoints(
                    run, settings, keep, content, writer if background else None
                )
                stop_signal = _continue(config, device, inputs, start, run, checkpoints)
    return 128 + stop_signal if stop_signal else 0


def _content_of(config: Config, inputs: _Inputs) -> str | None:
    """Only rank 0 compares it, and writes it."""
    sets = [inputs.dataset] if config.data.root is not None else []
    sets += [inputs.teaching.images] if inputs.teaching and inputs.teaching.images else []
    return content_digest(sets) if rank() == 0 else None


def _folder_for(config: Config, settings: dict[str, Any]) -> RunFolder:
    return RunFolder(Path(config.output_dir or default_output_dir(config.name, settings)))


def _as_first_listed(config: Config, inputs: _Inputs) -> _Inputs:
    """A run that began when HEIC and TIFF files were passed over goes on without them."""
    if not any(gather_json(inputs.dataset.has_later_types)):
        return inputs
    dataset = inputs.dataset
    with suppress(InputError):  # Without them, there may be no set at all.
        dataset = parts.build_dataset(config.data, config.backbone["image_size"], later_types=False)
    earlier = replace(inputs, dataset=dataset)
    saved = saved_settings(_folder_for(config, _agreed_settings(config, earlier))) or {}
    return earlier if saved.get(DATA_FINGERPRINT) == dataset.fingerprint else inputs


def _warn_about_settings(config: Config, schedule: Schedule) -> None:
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


def _warn_about_data(config: Config, inputs: _Inputs) -> None:
    sets = inputs.verification.sets
    with failing_together():
        if rank() == 0 and config.data.root is not None:
            warn_if_unaligned([inputs.dataset, *(own.images for own in sets.values())])
            for warning in overlaps(inputs.dataset, sets):
                logger.warning(warning)


def _with_start(config: Config, run: RunFolder) -> tuple[Config, OpenedModel | None]:
    """The config with the backbone of `init_from`, and that model if the run is new."""
    if not config.init_from:
        return config, None
    chosen, start, saved = copy.copy(config), None, saved_settings(run)
    with failing_together():
        if saved is None:
            start = open_start(config.init_from)
            chosen.backbone = spec_for_start(config.backbone, config.typed_keys, start)
        else:
            names = [key for key in saved if key.startswith("backbone.")]
            spec = {key.removeprefix("backbone."): saved[key] for key in names}
            chosen.backbone = with_typed_keys(spec, config.backbone, config.typed_keys)
    return chosen, start


def _continue(
    config: Config,
    device: torch.device,
    inputs: _Inputs,
    start: OpenedModel | None,
    run: RunFolder,
    checkpoints: Checkpoints,
) -> int:
    dataset, verification, teaching = inputs.dataset, inputs.verification, inputs.teaching
    schedule = parts.build_schedule(config.schedule, config.train, len(dataset))
    total, best = schedule.total_steps, Best(verification.best_metric, bool(config.init_from))
    saved_step, stop_after = checkpoints.newest_step(), config.train.stop_after_steps
    if saved_step is None:
        run.check_unused(config.checkpoint.every_steps)
        _warn_about_settings(config, schedule)
        _warn_about_data(config, inputs)
    elif run.has_whole_model():
        logger.info(
            f"This run has already finished, and its model is {run.model}. "
            "To train again, choose another output_dir."
        )
        if is_under_agent() and rank() == 0:  # A sweep has drawn these settings again.
            replay(run, _start_tracker(config, run, 0, dataset), best)
        return 0
    identities = f" of {dataset.num_classes:,} identities" if config.head.weight else ""
    logger.info(
        f"Run {run.path}: {config.backbone['name']} on {len(dataset):,} images{identities}, "
        f"{total:,} steps of {config.train.batch_size:,}, {world_size()} {device.type} process(es)."
    )
    is_new, progress = saved_step is None, Progress()
    teacher = build_teacher(config, teaching, device) if teaching else None
    trainer = build_trainer(config, dataset, device, is_new=is_new, start=start, teacher=teacher)
    objects: dict[str, Any] = {"progress": progress} | ({"teacher": teacher} if teacher else {})
    state = RunState(trainer, config.backbone, **objects)
    if not is_new:
        checkpoints.resume(state)
    elif teacher and teaching:
        teacher.find_projection(teaching.images or dataset, config.seed)
    run.describe(as_yaml(config), dataset.class_names)

    def start_tracker() -> Tracker:
        tracker = _start_tracker(config, run, trainer.steps_done, dataset)
        # Adapters are merged into the saved model.
        counts = [
            own.numel() for key, own in trainer.backbone.named_parameters() if "lora_" not in key
        ]
        tracker.summarize({"model/parameters": sum(counts)})
        return tracker

    intervals = Intervals(
        total,
        log=config.log.every_steps,
        verification=config.eval.every_steps,
        checkpoint=config.checkpoint.every_steps,
        stop_after=stop_after,
        checkpoint_seconds=config.checkpoint.every_minutes and 60 * config.checkpoint.every_minutes,
        batch_seconds=config.train.timeout_seconds / 2,
    )
    batches = build_batches(config, dataset, device, teaching)
    with (
        catching_stop_signals() as stop,
        Log(run, trainer.steps_done, total, start_tracker, best, verification.rocs) as log,
    ):
        loop = Loop(trainer, batches, verification, checkpoints, state, log, intervals, progress)
        loop.log_faces, loop.starts_trained = config.wandb.log_faces, bool(config.init_from)
        if stop_signal := loop.run(stop):
            log.stop_signal = stop_signal
            return stop_signal
        if trainer.steps_done < total:
            logger.info(
                f"Stopped at step {trainer.steps_done:,} by train.stop_after_steps. Raise or "
                "remove it to go on."
            )
            return 0
        with failing_together():
            if rank() == 0:
                with atomic_path(run.model) as partial:
                    partial.mkdir()
                    facts = Facts(verification.thresholds())
                    save_model(partial, without_adapters(trainer.backbone), config.backbone, facts)
        if config.wandb.log_model:
            log.send_model()
    if loop.collapse:
        logger.warning(f"{loop.collapse} It is of no use as it is, but was saved: {run.model}")
    else:
        logger.info(f"Finished. The model is {run.model}")
    _warn_of_losses(progress, verification, run)
    return 0


def _start_tracker(config: Config, run: RunFolder, step: int, dataset: FaceDataset) -> Tracker:
    tracker = Tracker(
        run.path,
        asdict(config),
        mode=resolve_mode(config.wandb.mode),
        first_step=step,
        project=config.wandb.project,
        entity=config.wandb.entity,
    )
    identities = {"data/identities": dataset.num_classes} if config.head.weight else {}
    tracker.summarize({"data/images": len(dataset), **identities})
    return tracker


def _warn_of_losses(progress: Progress, verification: Verification, run: RunFolder) -> None:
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


def _open_inputs(config: Config) -> _Inputs:
    # A host's first process builds the index, and the others then find it in the cache.
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    for turn in (True, False):
        with failing_together():
            if is_first == turn:
                size, labelled = config.backbone["image_size"], config.head.weight > 0
                dataset = parts.build_dataset(config.data, size, labelled)
                teaching = open_teaching(config.teacher)
    sets = config.eval.sets
    if sets is None:
        sets = ["demo:test"] if is_demo(config.data.root) else []
    with failing_together():
        try:
            pair_sets = open_verification_sets(sets)
        except InputError as error:
            raise InputError(f"eval.sets: {error}") from error
    verification = Verification(pair_sets, config.eval.batch_size, config.checkpoint.best_metric)
    return _Inputs(dataset, verification, teaching)


def _agreed_settings(config: Config, inputs: _Inputs) -> dict[str, Any]:
    """What a checkpoint must match, once all ranks are known to have the same."""
    dataset = inputs.dataset
    settings = settings_that_must_match(config) | {
        "data (images)": len(dataset),
        "data (identities)": dataset.num_classes,
        DATA_FINGERPRINT: dataset.fingerprint,
        **(inputs.teaching.fingerprints() if inputs.teaching else {}),
    }
    # These may change between attempts, but they decide which collectives a rank calls.
    in_step = {
        "train.accumulate": config.train.accumulate,
        "train.stop_after_steps": config.train.stop_after_steps,
        "eval.every_steps": config.eval.every_steps,
        "eval.sets (count)": len(config.eval.sets or []),
        "checkpoint.every_steps": config.checkpoint.every_steps,
        "log.every_steps": config.log.every_steps,
    }
    first, *others = gather_json(settings | in_step)
    for number, other in enumerate(others, start=1):
        for key in first:
            if other.get(key) != first[key]:
                raise InputError(
                    f"{key} is {first[key]} on rank 0 but {other.get(key)} on rank {number}. "
                    "Give every host the same command and the same data."
                )
    return settings
