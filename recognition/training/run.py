"""The story of a run: resolve its settings once, claim its folder, build, and loop."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from recognition.config import LONGEST_WAIT, Config, as_yaml
from recognition.distributed import (
    choose_device,
    failing_together,
    process_group,
    rank,
    world_size,
)
from recognition.errors import import_extra
from recognition.models import OpenedModel
from recognition.models.description import Facts, Origin, made_from
from recognition.models.recommended import find_model_folder
from recognition.runs.best import BestSoFar
from recognition.runs.checkpoints import BackgroundWriter, Checkpoints, newest_manifest
from recognition.runs.console import printing_messages
from recognition.runs.folder import Parent, RunFolder
from recognition.runs.logs import Log, replay
from recognition.runs.migration import EARLIER_DEFAULTS
from recognition.runs.wandb import Tracker, is_under_agent, resolve_mode
from recognition.storage import copying_to, is_url
from recognition.training.batches import build_batches
from recognition.training.build import (
    build_schedule,
    build_step_settings,
    build_teacher,
    build_trainer,
)
from recognition.training.callback import Line
from recognition.training.callbacks.users import UsersCallbacks
from recognition.training.callbacks.wiring import all_callbacks
from recognition.training.continuation import inherit_best, open_source, parent_of, take_over
from recognition.training.finding import as_begun_with, place_of, with_defaults_as_begun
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
from recognition.training.loop import Loop
from recognition.training.memory import spare_host_memory
from recognition.training.own_parts import build_margin, own_callbacks
from recognition.training.start.baseline import Baseline
from recognition.training.start.known_people import WHOLE_SETS, whole_fingerprints
from recognition.training.start.models import with_start
from recognition.training.state import RunState, Source
from recognition.training.step.trainer import StopRequest

logger = logging.getLogger(__name__)
_LONGEST_OUTAGE_SECONDS = 600
# It is entered for as long as the loop runs, and yields where a request to stop will appear.
Listener = Callable[[], AbstractContextManager[StopRequest]]


class Ended(NamedTuple):
    place: Path | str  # the run's folder, or its URL
    stop_signal: int  # or 0


def train(
    config: Config,
    listener: Listener = lambda: nullcontext(StopRequest()),
    callbacks: Sequence[Any] = (),
) -> Ended:
    """Start or resume the run. `callbacks` come after those that the settings name."""
    config.check_can_train()
    device = choose_device(config.train.device, for_training=True)
    timeout = min(config.train.timeout_seconds, LONGEST_WAIT)
    patience = min(_LONGEST_OUTAGE_SECONDS, timeout / 2)  # The other ranks wait for `timeout`.
    with (
        process_group(device, timeout),
        printing_messages(rank() == 0),
        copying_to(config.data.cache, patience),
    ):
        with failing_together():  # What is cheap to refuse comes before the data.
            build_margin(config.margin)
            dtype = build_step_settings(config, device).dtype
            if config.log.tensorboard and rank() == 0:
                import_extra("tensorboard", "tensorboard")
            users = own_callbacks(config, callbacks)
        choices = {"train.device": device.type, "train.precision": str(dtype)}
        check_ranks_agree(choices | {"callbacks": list(users)})
        inputs = as_begun_with(config, open_inputs(config, has_callbacks=bool(users)))
        config, has_earlier_defaults = with_defaults_as_begun(config, inputs)
        # Named before init_from is read, so that a run is found again without that model.
        place = place_of(config, inputs)
        if config.continue_from:
            place.check_apart_from(config.continue_from)
        with (
            place.claimed(patience) as folder,
            closing(BackgroundWriter(spare_host_memory, timeout)) as writer,
        ):
            resolved = _resolve(config, inputs, folder)
            saving = resolved.config.checkpoint
            checkpoints = Checkpoints(
                folder,
                resolved.settings,
                keep=saving.keep,
                content=content_of(config, inputs),
                writer=writer if saving.background else None,
                keep_every=saving.keep_every_steps,
                parent=resolved.parent,
                notes={
                    EARLIER_DEFAULTS: has_earlier_defaults,
                    WHOLE_SETS: whole_fingerprints(inputs.dataset),
                },
            )
            attempt = _Attempt(resolved, device, inputs, folder, checkpoints, users)
            stop_signal = attempt.go_on(listener)
    return Ended(place.name if is_url(place.name) else Path(place.name), stop_signal)


@dataclass(frozen=True)
class _Resolved:
    """The settings once the stored run and the starting model have had their say."""

    config: Config
    settings: Mapping[str, Any]  # what a checkpoint must match
    start: OpenedModel | None  # of init_from
    source: Source | None  # of continue_from, until the run has a checkpoint of its own
    parent: Parent


def _resolve(config: Config, inputs: Inputs, folder: RunFolder) -> _Resolved:
    saved, source = newest_manifest(folder), None
    if config.continue_from and not saved:
        source = open_source(config, inputs.dataset, agreed_settings(config, inputs))
    with failing_together():
        stored = (source.manifest if source else saved).get("settings", {})
        checkpoints = folder.saved_checkpoints().values()
        config, start = with_start(config, inputs.teaching, stored, checkpoints, inputs.dataset)
    settings = agreed_settings(config, inputs)
    parent = parent_of(source, config, settings) if source else Parent.of(saved)
    return _Resolved(config, settings, start, source, parent)


class _Attempt:
    """One start of a run, from its first step or from a checkpoint."""

    def __init__(
        self,
        resolved: _Resolved,
        device: torch.device,
        inputs: Inputs,
        folder: RunFolder,
        checkpoints: Checkpoints,
        users: Mapping[str, Any],
    ) -> None:
        self.resolved, self.config, self.device = resolved, resolved.config, device
        self.inputs, self.folder, self.checkpoints = inputs, folder, checkpoints
        config, images = self.config, len(inputs.dataset)
        self.schedule = build_schedule(
            config.schedule, config.train, images, resolved.parent, config.pace
        )
        self.line, self.best = Line(), BestSoFar()
        self.baseline, self.users = Baseline(inputs.verification.sets), UsersCallbacks(users)
        self.callbacks = all_callbacks(
            config, inputs.verification, self.baseline, self.best, self.users
        )

    def go_on(self, listener: Listener) -> int:
        config, inputs, is_new = self.config, self.inputs, self.checkpoints.is_new()
        if is_new:
            self.folder.check_unused()
            check_settings_fit(config, self.schedule, inputs.dataset.num_classes)
            warn_about_settings(config)
            check_data(config, inputs)
        elif self.folder.has_whole_model():
            self._say_finished_before()
            return 0
        batches = build_batches(config, inputs.dataset, self.device, inputs.teaching)
        state = self._start_or_resume(is_new)
        waits_at = [config.log.every_steps, config.eval.every_steps, config.eval.large_every_steps]
        if self.users.have("on_step") or self.users.have("before_step"):
            waits_at.append(1)  # Or they could be told of a step that is then abandoned.
        with listener() as stop, self._open_log(state) as logs:
            loop = Loop(
                config,
                list(self.callbacks.values()),
                waits_at,
                state=state,
                batches=batches,
                checkpoints=self.checkpoints,
                logs=logs,
                line=self.line,
            )
            logs.stop_signal = loop.train(stop)
            if loop.run.is_finished or logs.stop_signal:
                return logs.stop_signal
            cause = "train.stop_after_steps. Raise or remove it to go on"
            if loop.run.is_stopping:
                cause = f"a callback. The model is {find_model_folder(self.folder.path)}"
            logger.info(f"Stopped at step {state.step:,} by {cause}.")
        return 0

    def _say_finished_before(self) -> None:
        logger.info(
            f"This run has already finished, and its model is "
            f"{find_model_folder(self.folder.path)}. To train again, choose another output_dir."
        )
        if is_under_agent() and rank() == 0:  # A sweep has drawn these settings again.
            replay(self.folder, self._tracker(0))

    def _start_or_resume(self, is_new: bool) -> RunState:
        config, device, source = self.config, self.device, self.resolved.source
        dataset, teaching = self.inputs.dataset, self.inputs.teaching
        people = f" of {dataset.num_classes:,} people" if config.head.weight else ""
        logger.info(
            f"Run {self.folder.path}: backbone={config.backbone['name']} on {len(dataset):,} images"
            f"{people}, {self.schedule.total_steps:,} steps of {config.train.batch_size:,} images, "
            f"{world_size()} {device.type} process(es)."
        )
        teacher = build_teacher(config, teaching, device) if teaching else None
        is_untrained = is_new and not source
        trainer = build_trainer(config, dataset, device, is_untrained, self.resolved.start, teacher)
        trainer.schedule = self.schedule
        state = self._state_around(RunState(trainer, config.backbone))
        if not is_new:
            self.checkpoints.resume(state)
            self.checkpoints.spare_those_kept_before()
        elif teacher and teaching:
            teacher.find_projection(teaching.images or dataset, config.seed)
        self.folder.describe(as_yaml(config), dataset.class_names)
        if source and is_new:
            self._continue(state, source)
        return state

    def _state_around(self, state: RunState) -> RunState:
        """With all that lies outside the trainer."""
        config, dataset, teaching = self.config, self.inputs.dataset, self.inputs.teaching
        named = {"line": self.line, "best": self.best, "baseline": self.baseline, **self.callbacks}
        for name, owner in named.items():
            state.add(name, owner)
        for name, callback in self.users.by_name.items():
            state.add(name, callback, differs_by_rank=True)
        with failing_together():
            state.check_can_be_saved()
        sources = [self.resolved.start.facts] if self.resolved.start else []
        if teaching:  # Its pixels are not the student's.
            sources.append(replace(teaching.model.facts, pixels_are_assumed=False))
        step = "fine-tuned" if config.init_from else "distilled" if teaching else "trained"
        people = dataset.num_classes if config.head.weight else None
        origin = Origin(step, config.backbone["name"], images=len(dataset), people=people)
        state.facts = made_from(*sources, Facts(lineage=(origin,)))
        return state

    def _continue(self, state: RunState, source: Source) -> None:
        config, parent, verification = self.config, self.resolved.parent, self.inputs.verification
        take_over(state, source, parent, config, self.inputs.dataset)
        self.line.verified = None  # This run may have other sets.
        self.folder.inherit(parent)
        if self.baseline.state_dict() and state.step:
            inherit_best(
                source, self.folder, verification, self.baseline, self.best, config, self.device
            )
        self.checkpoints.save(state)  # From here on the parent is not needed.

    def _open_log(self, state: RunState) -> Log:
        parameters = state.trainer.backbone.named_parameters()
        # Adapters are merged into the saved model.
        count = sum(weights.numel() for name, weights in parameters if "lora_" not in name)
        tracker = partial(self._tracker, state.step, {"model/parameters": count})
        total, tensorboard = self.schedule.total_steps, self.config.log.tensorboard
        return Log(self.folder, state.step, total, tracker, tensorboard)

    def _tracker(self, step: int, summary: dict[str, int] | None = None) -> Tracker:
        wandb, dataset = self.config.wandb, self.inputs.dataset
        tracker = Tracker(
            self.folder.path,
            asdict(self.config),
            mode=resolve_mode(wandb.mode),
            first_step=step,
            project=wandb.project,
            entity=wandb.entity,
        )
        identities = {"data/identities": dataset.num_classes} if self.config.head.weight else {}
        tracker.summarize({"data/images": len(dataset), **identities, **(summary or {})})
        return tracker
