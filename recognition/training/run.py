"""A job from start to end: open the data, claim the folder, resume, train and save the model."""

import copy
import logging
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from recognition.config import LONGEST_WAIT, Config, as_yaml
from recognition.data import FaceDataset
from recognition.distributed import (
    choose_device,
    failing_together,
    gather_json,
    process_group,
    rank,
    world_size,
)
from recognition.errors import InputError
from recognition.evaluation.report.runs import Best
from recognition.files import atomic_path
from recognition.models import Facts, OpenedModel, save_model
from recognition.models.description import joined_licences
from recognition.training import advice, parts
from recognition.training.build import (
    build_batches,
    build_step_settings,
    build_teacher,
    build_trainer,
)
from recognition.training.checkpoint.background import BackgroundWriter
from recognition.training.checkpoint.state import RunState
from recognition.training.checkpoint.store import Checkpoints, saved_settings
from recognition.training.collapse import SETTLING_STEPS
from recognition.training.inputs import Inputs, agreed_settings, content_of, open_inputs
from recognition.training.logs.console import printing_messages
from recognition.training.logs.log import Log, replay
from recognition.training.logs.wandb import Tracker, is_under_agent, resolve_mode
from recognition.training.loop import Intervals, Loop, Progress
from recognition.training.memory import spare_host_memory
from recognition.training.run_folder import RunFolder, default_output_dir
from recognition.training.start.backbone import open_start, spec_for_start, with_typed_keys
from recognition.training.start.known_classes import DATA_FINGERPRINT
from recognition.training.step.adapters import without_adapters
from recognition.training.stopping import catching_stop_signals

logger = logging.getLogger(__name__)


def train(config: Config) -> int:
    """Start or resume the run. Returns the exit status: 0, or 128 + the signal that stopped it."""
    config.check_can_train()
    device = choose_device(config.train.device, for_training=True)
    timeout = min(config.train.timeout_seconds, LONGEST_WAIT)
    with process_group(device, timeout), printing_messages(rank() == 0):
        with failing_together():
            parts.build_margin(config.margin)
            build_step_settings(config, device)
        inputs = _as_first_listed(config, open_inputs(config))
        # Named before init_from is read, so that a run is found again without that model.
        settings = agreed_settings(config, inputs)
        run = _folder_for(config, settings)
        with run.claimed():
            config, start = _with_start(config, run)
            settings = agreed_settings(config, inputs) if config.init_from else settings
            with closing(BackgroundWriter(spare_host_memory, timeout)) as writer:
                keep, background = config.checkpoint.keep, config.checkpoint.background
                content = content_of(config, inputs)
                checkpoints = Checkpoints(
                    run, settings, keep, content, writer if background else None
                )
                stop_signal = _continue(config, device, inputs, start, run, checkpoints)
    return 128 + stop_signal if stop_signal else 0


def _folder_for(config: Config, settings: dict[str, Any]) -> RunFolder:
    return RunFolder(Path(config.output_dir or default_output_dir(config.name, settings)))


def _as_first_listed(config: Config, inputs: Inputs) -> Inputs:
    """A run that began when HEIC and TIFF files were passed over goes on without them."""
    if not any(gather_json(inputs.dataset.has_later_types)):
        return inputs
    dataset = inputs.dataset
    with suppress(InputError):  # Without them, there may be no set at all.
        dataset = parts.build_dataset(config.data, config.backbone["image_size"], later_types=False)
    earlier = replace(inputs, dataset=dataset)
    saved = saved_settings(_folder_for(config, agreed_settings(config, earlier))) or {}
    return earlier if saved.get(DATA_FINGERPRINT) == dataset.fingerprint else inputs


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
    inputs: Inputs,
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
        advice.warn_about_settings(config, schedule)
        advice.check_data(config, inputs)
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
    sources = filter(None, [start, teaching.model if teaching else None])
    state.licence = joined_licences(*(own.facts.licence for own in sources))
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
        advice.warn_of_losses(progress, verification, run)
        with failing_together():
            if loop.collapse and (config.init_from or total >= SETTLING_STEPS):
                raise InputError(
                    f"{loop.collapse} It is of no use, so {run.model} is not written. Its "
                    f"checkpoint is {run.checkpoint(total)}."
                )
            if rank() == 0:
                with atomic_path(run.model) as partial:
                    partial.mkdir()
                    facts = Facts(verification.thresholds(), state.licence)
                    save_model(partial, without_adapters(trainer.backbone), config.backbone, facts)
        if config.wandb.log_model:
            log.send_model()
    trial = "\nSo short a run is only a trial: it tells no faces apart yet." * bool(loop.collapse)
    logger.info(f"Finished. The model is {run.model}{trial}")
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
