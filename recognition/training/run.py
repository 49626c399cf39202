"""The story of a run: open its inputs, claim its folder, start or resume, train, and save."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from recognition.config import LONGEST_WAIT, Config, as_yaml
from recognition.distributed import (
    choose_device,
    failing_together,
    gather_json,
    process_group,
    rank,
    world_size,
)
from recognition.errors import InputError, import_extra
from recognition.files import atomic_path
from recognition.models import OpenedModel, open_model, save_model
from recognition.models.description import Facts, Origin, made_from
from recognition.models.recommended import better_than_last, find_model_folder
from recognition.runs.checkpoints import (
    BackgroundWriter,
    Checkpoints,
    newest_manifest,
    point_best_at,
)
from recognition.runs.folder import Parent, RunFolder, RunLayout
from recognition.runs.logs import Log, printing_messages, replay
from recognition.runs.migration import (
    EARLIER_DEFAULTS,
)
from recognition.runs.results import Best, merit
from recognition.runs.wandb import Tracker, is_under_agent, resolve_mode
from recognition.training.build import (
    build_batches,
    build_margin,
    build_schedule,
    build_step_settings,
    build_teacher,
    build_trainer,
)
from recognition.training.continuation import open_source, parent_of, take_over
from recognition.training.finding import as_begun_with, folder_for, with_gradient
from recognition.training.inputs import (
    Inputs,
    agreed_settings,
    check_data,
    check_ranks_agree,
    check_settings_fit,
    content_of,
    open_inputs,
    warn_about_settings,
)
from recognition.training.loop import Loop, Progress
from recognition.training.memory import spare_host_memory
from recognition.training.start.baseline import Baseline
from recognition.training.start.known_people import WHOLE_SETS, whole_fingerprints
from recognition.training.start.models import with_start
from recognition.training.state import RunState, Source
from recognition.training.step.trainer import StopRequest
from recognition.training.verification import SETTLING_STEPS

logger = logging.getLogger(__name__)
# It is entered for as long as the loop runs, and yields where a request to stop will appear.
Listener = Callable[[], AbstractContextManager[StopRequest]]


def train(config: Config, listener: Listener = lambda: nullcontext(StopRequest())) -> int:
    """Start or resume the run. Returns the signal that stopped it, or 0."""
    config.check_can_train()
    device = choose_device(config.train.device, for_training=True)
    timeout = min(config.train.timeout_seconds, LONGEST_WAIT)
    with process_group(device, timeout), printing_messages(rank() == 0):
        with failing_together():  # What is cheap to refuse comes before the data.
            build_margin(config.margin)
            dtype = build_step_settings(config, device).dtype
            if config.log.tensorboard and rank() == 0:
                import_extra("tensorboard", "tensorboard")
        check_ranks_agree({"train.device": device.type, "train.precision": str(dtype)})
        inputs = as_begun_with(config, open_inputs(config))
        config, has_earlier_defaults = with_gradient(config, inputs)
        # Named before init_from is read, so that a run is found again without that model.
        folder = folder_for(config, inputs)
        if config.continue_from:
            folder.check_apart_from(config.continue_from)
        with folder.claimed(), closing(BackgroundWriter(spare_host_memory, timeout)) as writer:
            saved, source = newest_manifest(folder), None
            if config.continue_from and not saved:
                settings = agreed_settings(config, inputs)
                source = open_source(config, inputs.dataset, settings)
            with failing_together():
                stored = (source.manifest if source else saved).get("settings", {})
                config, start = with_start(
                    config,
                    inputs.teaching,
                    stored,
                    folder.saved_checkpoints().values(),
                    inputs.dataset,
                )
            settings = agreed_settings(config, inputs)
            parent = parent_of(source, config, settings) if source else Parent.of(saved)
            checkpoints = Checkpoints(
                folder,
                settings,
                config.checkpoint.keep,
                content_of(config, inputs),
                writer if config.checkpoint.background else None,
                config.checkpoint.keep_every_steps,
                parent,
                notes={
                    EARLIER_DEFAULTS: has_earlier_defaults,
                    WHOLE_SETS: whole_fingerprints(inputs.dataset),
                },
            )
            return _Run(config, device, inputs, folder, checkpoints, source).go_on(start, listener)


@dataclass
class _Run:
    config: Config
    device: torch.device
    inputs: Inputs
    folder: RunFolder
    checkpoints: Checkpoints
    source: Source | None  # of continue_from, until the run has a checkpoint of its own

    def __post_init__(self) -> None:
        config, parent = self.config, self.checkpoints.parent
        images, metric = len(self.inputs.dataset), self.inputs.verification.best_metric
        self.schedule = build_schedule(config.schedule, config.train, images, parent)
        self.best = Best(metric, parent.step or (0 if config.init_from else 1))
        self.progress, self.baseline = Progress(), Baseline(self.inputs.verification.sets)

    def go_on(self, start: OpenedModel | None, listener: Listener) -> int:
        config, inputs, is_new = self.config, self.inputs, self.checkpoints.is_new()
        if is_new:
            self.folder.check_unused()
            check_settings_fit(config, self.schedule, inputs.dataset.num_classes)
            warn_about_settings(config)
            check_data(config, inputs)
        elif self.folder.has_whole_model():
            self._say_finished_before()
            return 0
        state = self._start_or_resume(start, is_new)
        with listener() as stop, self._open_log(state) as log:
            batches = build_batches(config, inputs.dataset, self.device, inputs.teaching)
            parts = self.progress, batches, inputs.verification, self.checkpoints, log
            loop = Loop(config, state, *parts, self.baseline)
            log.stop_signal = loop.run(stop)
            step = state.trainer.steps_done
            if log.stop_signal:
                return log.stop_signal
            if step == self.schedule.total_steps:
                self._finish(loop)
            else:
                logger.info(
                    f"Stopped at step {step:,} by train.stop_after_steps. Raise or remove it to "
                    "go on."
                )
        return 0

    def _say_finished_before(self) -> None:
        logger.info(
            f"This run has already finished, and its model is "
            f"{find_model_folder(self.folder.path)}. To train again, choose another output_dir."
        )
        if is_under_agent() and rank() == 0:  # A sweep has drawn these settings again.
            replay(self.folder, self._tracker(0), self.best)

    def _start_or_resume(self, start: OpenedModel | None, is_new: bool) -> RunState:
        config, device, source = self.config, self.device, self.source
        dataset, teaching = self.inputs.dataset, self.inputs.teaching
        identities = f" of {dataset.num_classes:,} identities" if config.head.weight else ""
        logger.info(
            f"Run {self.folder.path}: {config.backbone['name']} on {len(dataset):,} images"
            f"{identities}, {self.schedule.total_steps:,} steps of {config.train.batch_size:,}, "
            f"{world_size()} {device.type} process(es)."
        )
        teacher = build_teacher(config, teaching, device) if teaching else None
        trainer = build_trainer(config, dataset, device, is_new and not source, start, teacher)
        trainer.schedule = self.schedule
        saved: dict[str, Any] = {"teacher": teacher} if teacher else {}
        state = RunState(
            trainer, config.backbone, progress=self.progress, baseline=self.baseline, **saved
        )
        sources = [start.facts] if start else []
        if teaching:  # Its pixels are not the student's.
            sources.append(replace(teaching.model.facts, pixels_are_assumed=False))
        step = "fine-tuned" if config.init_from else "distilled" if teaching else "trained"
        people = dataset.num_classes if config.head.weight else None
        origin = Origin(step, config.backbone["name"], images=len(dataset), people=people)
        state.facts = made_from(*sources, Facts(lineage=(origin,)))
        if not is_new:
            self.checkpoints.resume(state)
            self.checkpoints.spare_those_kept_before()
        elif teacher and teaching:
            teacher.find_projection(teaching.images or dataset, config.seed)
        self.folder.describe(as_yaml(config), dataset.class_names)
        if source and is_new:
            take_over(state, source, self.checkpoints.parent, config, dataset)
            self.progress.best_step = self.progress.best_merit = None
            self.folder.inherit(self.checkpoints.parent)
            if self.baseline.state_dict() and state.step:
                self._inherit_best(source)
            self.checkpoints.save(state)  # From here on the parent is not needed.
        return state

    def _inherit_best(self, source: Source) -> None:
        """A continued fine-tune has still to beat the model that its parent would recommend."""
        earlier, verification = RunLayout.around(source.folder), self.inputs.verification.fresh()
        is_other = earlier.best.exists() and earlier.best.resolve() != source.folder
        if not (gather_json(is_other)[0] and verification.sets):
            return
        with failing_together():
            model = open_model(earlier.best)
            if rank() == 0:
                assert model.spec is not None
                with atomic_path(self.folder.inherited) as made:
                    made.mkdir()
                    save_model(made, model.network, model.spec, model.facts)
                if problem := point_best_at(self.folder, self.folder.inherited, None):
                    logger.warning(problem)
        values = verification.run(model.network_on(self.device), self.device, with_large=False)
        self.baseline.add_missing(verification.embeddings)
        progress, metric = self.progress, self.inputs.verification.best_metric
        progress.best_step, progress.best_metric = 0, metric
        progress.best_merit = merit(metric, values) if metric in values else None

    def _open_log(self, state: RunState) -> Log:
        step, parameters = state.trainer.steps_done, state.trainer.backbone.named_parameters()
        # Adapters are merged into the saved model.
        count = sum(weights.numel() for name, weights in parameters if "lora_" not in name)
        tracker = partial(self._tracker, step, {"model/parameters": count})
        total, rocs = self.schedule.total_steps, self.inputs.verification.rocs
        options = self.config.log.tensorboard, self.config.log.profile_steps
        return Log(self.folder, step, total, tracker, self.best, rocs, *options)

    def _tracker(self, step: int, summary: dict[str, int] | None = None) -> Tracker:
        config, wandb, dataset = self.config, self.config.wandb, self.inputs.dataset
        options: Any = {"first_step": step, "project": wandb.project, "entity": wandb.entity}
        tracker = Tracker(
            self.folder.path, asdict(config), mode=resolve_mode(wandb.mode), **options
        )
        identities = {"data/identities": dataset.num_classes} if config.head.weight else {}
        tracker.summarize({"data/images": len(dataset), **identities, **(summary or {})})
        return tracker

    def _finish(self, loop: Loop) -> None:
        state, collapse = loop.state, loop.collapse
        config, model, total = self.config, self.folder.model, self.schedule.total_steps
        self._warn_of_losses()
        with failing_together():
            if collapse and (config.init_from or total >= SETTLING_STEPS):
                raise InputError(
                    f"{collapse} It is of no use, so {model} is not written. Its checkpoint is "
                    f"{self.folder.checkpoint(total)}."
                )
            if rank() == 0:
                if loop.save_average:  # First, as the model marks the run as finished.
                    loop.save_average(self.folder.average)
                state.save_model(loop.trainer.backbone, loop.verification.thresholds(), model)
        if config.wandb.log_model:
            loop.log.send_model()
        logger.info(f"Finished. The model is {find_model_folder(self.folder.path)}")
        if collapse:
            logger.info("So short a run is only a trial: it tells no faces apart yet.")
        if self.baseline.state_dict():
            self._compare_with_start(loop)

    def _compare_with_start(self, loop: Loop) -> None:
        for holds, words in self.baseline.verdicts(loop.witnesses()):
            logger.log(logging.INFO if holds else logging.WARNING, words)
        if self.progress.best_step == 0 and better_than_last(self.folder.path):
            logger.info(
                f"{self.folder.best} is still the starting model. No step gained on the deciding "
                "set by more than luck could, without losing on another. That takes a clear gain "
                "on seven people or more."
            )

    def _warn_of_losses(self) -> None:
        step = self.progress.best_step
        if self.config.init_from and step == self.schedule.total_steps:
            return  # It has proven a gain, and any loss is within luck.
        best = ""
        if step is not None:
            kept = self.folder.checkpoint(step)
            best = f"The best checkpoint is {kept if kept.exists() else self.folder.best}. "
        for name, last in self.inputs.verification.accuracies().items():
            if last < (first := self.progress.first_accuracies.get(name, 0)) - 1e-9:
                logger.warning(
                    f"The run ends worse than it began on {name}: its accuracy fell from "
                    f"{first:.2%} to {last:.2%}. {best}A lower optimizer.lr forgets less, and so "
                    "does a higher teacher.weight in experiment=finetune."
                )
