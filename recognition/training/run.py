"""A job from start to end: open the data, claim the folder, resume, train and save the model."""

import logging
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from recognition.config import Config, as_yaml, settings_that_must_match
from recognition.data import FaceDataset
from recognition.data.formats.demo import is_demo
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
from recognition.files import atomic_path
from recognition.models import save_model
from recognition.training import parts
from recognition.training.build import build_batches, build_trainer
from recognition.training.checkpoint.state import RunState
from recognition.training.checkpoint.store import Checkpoints
from recognition.training.logs.console import printing_messages
from recognition.training.logs.log import Log
from recognition.training.logs.wandb import Tracker, resolve_mode
from recognition.training.loop import Intervals, Loop, Progress
from recognition.training.run_folder import RunFolder, default_output_dir
from recognition.training.stopping import catching_stop_signals
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)


def train(config: Config) -> int:
    """Start or resume the run. Returns the exit status: 0, or 128 + the signal that stopped it."""
    device = choose_device(config.train.device)
    with process_group(device, config.train.timeout_seconds), printing_messages(rank() == 0):
        with failing_together():
            parts.build_margin(config.margin)
            parts.build_step_settings(config.train, config.seed, device)
        dataset, verification = _open_data(config)
        settings = _agreed_settings(config, dataset)
        run = RunFolder(Path(config.output_dir or default_output_dir(config.name, settings)))
        with run.claimed():
            checkpoints = Checkpoints(run, settings, config.checkpoint.keep)
            stop_signal = _continue(config, device, dataset, verification, run, checkpoints)
    return 128 + stop_signal if stop_signal else 0


def _continue(
    config: Config,
    device: torch.device,
    dataset: FaceDataset,
    verification: Verification,
    run: RunFolder,
    checkpoints: Checkpoints,
) -> int:
    total = parts.build_schedule(config.schedule, config.train, len(dataset)).total_steps
    saved_step, stop_after = checkpoints.newest_step(), config.train.stop_after_steps
    if saved_step is None:
        run.check_unused()
    elif gather_json(run.model.is_dir())[0]:
        logger.info(
            f"This run has already finished, and its model is {run.model}. "
            "To train again, choose another output_dir."
        )
        return 0
    logger.info(
        f"Run {run.path}: {config.backbone['name']} on {len(dataset):,} images of "
        f"{dataset.num_classes:,} identities, {total:,} steps of {config.train.batch_size:,}, "
        f"{world_size()} {device.type} process(es)."
    )
    trainer = build_trainer(config, dataset, device, is_new=saved_step is None)
    progress = Progress()
    state = RunState(trainer, config.backbone, progress=progress)
    if saved_step is not None:
        checkpoints.resume(state)
    run.describe(as_yaml(config), dataset.class_names)

    def start_tracker() -> Tracker:
        mode, project, entity = config.wandb.mode, config.wandb.project, config.wandb.entity
        return Tracker(
            run.path, asdict(config), mode=resolve_mode(mode), project=project, entity=entity
        )

    intervals = Intervals(
        total,
        log=config.log.every_steps,
        verification=config.eval.every_steps,
        checkpoint=config.checkpoint.every_steps,
        stop_after=stop_after,
    )
    batches = build_batches(config, dataset, device)
    with catching_stop_signals() as stop, Log(run, trainer.steps_done, total, start_tracker) as log:
        loop = Loop(trainer, batches, verification, checkpoints, state, log, intervals, progress)
        loop.log_faces = config.wandb.log_faces
        if stop_signal := loop.run(stop):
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
                    save_model(partial, trainer.backbone, config.backbone)
    logger.info(f"Finished. The model is {run.model}")
    return 0


def _open_data(config: Config) -> tuple[FaceDataset, Verification]:
    # A host's first process builds the index, and the others then find it in the cache.
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    for turn in (True, False):
        with failing_together():
            if is_first == turn:
                dataset = parts.build_dataset(config.data, config.backbone["image_size"])
    sets = config.eval.sets
    if sets is None:
        sets = ["demo:test"] if is_demo(config.data.root) else []
    with failing_together():
        try:
            pair_sets = open_verification_sets(sets)
        except InputError as error:
            raise InputError(f"eval.sets: {error}") from error
    return dataset, Verification(pair_sets, config.eval.batch_size, config.checkpoint.best_metric)


def _agreed_settings(config: Config, dataset: FaceDataset) -> dict[str, Any]:
    """What a checkpoint must match, once all ranks are known to have the same."""
    settings = settings_that_must_match(config) | {
        "data (images)": len(dataset),
        "data (identities)": dataset.num_classes,
        "data (fingerprint of names, labels and content)": dataset.fingerprint,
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
