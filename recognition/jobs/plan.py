"""A run's costs from its settings alone. Memory and steps are the trainer's own figures."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import psutil
import torch

from recognition.backbones import allowing_code
from recognition.config import Config
from recognition.distributed import choose_device
from recognition.errors import InputError
from recognition.jobs.stand_in import StandIn
from recognition.tasks.planning import Change, Plan, smallest_changes
from recognition.training import memory
from recognition.training.batches import build_dataset
from recognition.training.build import build_schedule, build_step_settings, memory_needs
from recognition.training.inputs import check_settings_fit

_RANKS, _RECOMPUTING = "--ranks", "backbone.activation_checkpointing"
_LEAST_LOGIT_BUDGET_MB = 64
_CUDA_BYTES = 2**30  # An allowance for its context, and the buffers of cuDNN and NCCL.
# What a CPU process loads once it trains, beyond what it has as it plans: kernels, and their code.
_LOADED_LATER_BYTES = 300 * 2**20


def plan_run(
    config: Config,
    *,
    ranks: int = 1,
    capacity: float | None = None,
    images: int | None = None,
    identities: int | None = None,
    speed: float | None = None,
) -> Plan:
    """`capacity` is a rank's memory in bytes, and `speed` the samples a second of all ranks.

    Without a `capacity`, the plan is for this machine. Without `images`, the set is opened.
    """
    device, capacity = _hardware(config, capacity, ranks)
    overhead = _overhead(device)
    images, identities, name_bytes = _size_of_set(config, images, identities)
    # The set's size stands in for the set.
    replace(config, data=replace(config.data, synthetic_classes=1)).check_can_train()
    schedule = build_schedule(config.schedule, config.train, images, pace_config=config.pace)
    check_settings_fit(config, schedule, identities)
    if device.type == "cuda" and config.train.precision == "auto":
        config = replace(config, train=replace(config.train, precision="fp16"))  # or bf16, as large
    with allowing_code(config.allowed_classes):
        model = StandIn(config)
    config, steps = model.config, schedule.total_steps
    estimate = _Estimate(model, identities, device, capacity, ranks)

    items = estimate.items({}) | overhead
    recomputes = model.backbone.activation_checkpointing
    spare, saving = capacity - sum(items.values()), 0
    if _saves_meanwhile(config, steps):
        saving = model.copied_bytes(math.ceil(identities / ranks))
    if device.type == "cpu" and 0 < saving <= spare / 2:  # Or else the trainer waits for each save.
        items["copy for a save"] = saving

    def fits(change: Change) -> bool:
        try:
            return sum((estimate.items(change) | overhead).values()) <= capacity
        except InputError:  # The batch is too small for so many ranks and micro-batches.
            return False

    samples = steps * config.train.batch_size
    loaded = samples + steps * config.teacher_batch_size
    return Plan(
        device=device.type,
        ranks=ranks,
        images=images,
        identities=identities,
        steps=steps,
        batch_size=config.train.batch_size,
        memory_bytes=sum(items.values()),
        memory_items=items,
        capacity_bytes=round(capacity),
        recomputes_activations=recomputes,
        fits=spare >= 0,
        changes=[] if spare >= 0 else smallest_changes(_ladders(config, ranks), fits),
        checkpoint_bytes=model.checkpoint_bytes(identities) + name_bytes,
        checkpoints_kept=_most_checkpoints(config, steps),
        saving_bytes=saving,
        operations={
            "backbone": loaded * model.operations_an_image(recomputes),
            "head": samples * _head_operations_an_image(config, identities),
        },
        images_loaded=loaded,
        images_per_second=speed and speed * loaded / samples,
        seconds=speed and samples / speed,
        notes=_left_out(config),
    )


class _Estimate:
    """The trainer's estimate of a rank's memory, for the run as it is or with a change."""

    def __init__(
        self, model: StandIn, classes: int, device: torch.device, capacity: float, ranks: int
    ) -> None:
        self._model, self._classes, self._ranks = model, classes, ranks
        self._device, self._capacity = device, capacity
        # No other change alters what an image leaves behind.
        self._traced = cache(lambda recomputes, dtype: model.traced(dtype))

    def items(self, change: Change) -> dict[str, int]:
        config, backbone = _changed(self._model.config, change), self._model.backbone
        ranks = change.get(_RANKS, self._ranks)
        settings = build_step_settings(config, self._device, ranks)
        backbone.activation_checkpointing = bool(config.backbone.get("activation_checkpointing"))

        def needs() -> list[memory.Need]:
            return memory_needs(
                config,
                backbone,
                self._model.teacher,
                self._classes,
                settings,
                self._device,
                ranks,
                lambda _, dtype: self._traced(backbone.activation_checkpointing, dtype),
            )

        may_recompute = not self._model.config.states(_RECOMPUTING)
        settled = memory.settled_needs(backbone, needs, self._capacity, may_recompute)
        return {need.name: round(need.size) for need in settled}


def _hardware(config: Config, capacity: float | None, ranks: int) -> tuple[torch.device, float]:
    wanted = config.train.device
    if capacity is not None:
        return torch.device("cpu" if wanted == "cpu" else "cuda"), capacity
    if wanted == "cuda" and not torch.cuda.is_available():
        raise InputError("train.device is cuda, and this machine has no GPU. Add --gpu-memory GB.")
    device = choose_device(wanted)
    return device, memory.capacity(device) / (ranks if device.type == "cpu" else 1)


def _overhead(device: torch.device) -> dict[str, int]:
    """The trainer's estimate leaves it out. On a CPU it depends on the build of PyTorch."""
    if device.type == "cuda":
        return {"CUDA and its libraries": _CUDA_BYTES}
    return {"Python and PyTorch": psutil.Process().memory_info().rss + _LOADED_LATER_BYTES}


def _size_of_set(
    config: Config, images: int | None, identities: int | None
) -> tuple[int, int, int]:
    """Its images and identities, and the bytes of their names in a checkpoint."""
    data, has_head = config.data, config.head.weight > 0
    if images is None and identities is None:
        if data.root is not None:
            found = build_dataset(data, config.backbone["image_size"], has_head)
            names = sum(len(json.dumps(name)) + 1 for name in found.class_names)
            return len(found), found.num_classes if has_head else 0, names
        if data.synthetic_classes is None:
            raise InputError(
                "data.root is not set, so the set's size is unknown. Give it with --images N "
                "--identities N, or name the set: data.root=PATH"
            )
        images, identities = data.synthetic_images, data.synthetic_classes
    elif images is None or (identities is None and has_head):
        raise InputError(
            "--images and --identities go together. Give both, or neither to read data.root."
        )
    elif identities and identities > images:
        raise InputError(
            f"--identities is {identities:,}, which is more than the {images:,} of --images. "
            "Each identity needs an image, so check their order."
        )
    identities = identities if has_head and identities else 0
    return images, identities, identities * len(f'"{identities}"\n')


def _ladders(config: Config, ranks: int) -> dict[str, Sequence[Any]]:
    """The first two cost only time. The next two change a run's numbers a little."""
    train, head = config.train, config.head
    may_recompute = config.backbone.get("activation_checkpointing") is False
    budgets = [int(head.logit_budget_mb) >> halvings for halvings in range(1, 32)]
    most_parts = min(train.batch_size // 2, config.teacher_batch_size or train.batch_size)
    return {
        _RECOMPUTING: [True] if may_recompute else [],
        "head.logit_budget_mb": [budget for budget in budgets if budget >= _LEAST_LOGIT_BUDGET_MB],
        "train.accumulate": range(train.accumulate + 1, most_parts // ranks + 1),
        "head.state_dtype": ["bf16"] if head.state_dtype == "fp32" else [],
        _RANKS: range(ranks + 1, most_parts // train.accumulate + 1),
    }


def _changed(config: Config, change: Change) -> Config:
    for key in change.keys() - {_RANKS}:
        name, _, field = key.partition(".")
        section, new = getattr(config, name), {field: change[key]}
        changed: Any = section | new if isinstance(section, dict) else replace(section, **new)
        config = replace(config, **{name: changed})
    return config


def _saves_meanwhile(config: Config, steps: int) -> bool:
    saving = config.checkpoint
    best_every = config.eval.every_steps if config.eval.sets else 0
    intervals = (saving.every_steps, saving.keep_every_steps, best_every)
    is_due = saving.every_minutes or any(0 < interval < steps for interval in intervals)
    return bool(saving.background and is_due)


def _most_checkpoints(config: Config, steps: int) -> int:
    """Beside those to keep, there are the best one and the one that is being written."""
    saving = config.checkpoint
    for_good = steps // saving.keep_every_steps if saving.keep_every_steps else 0
    return saving.keep + for_good + bool(config.eval.sets) + 1


def _head_operations_an_image(config: Config, identities: int) -> int:
    """Three products with the sampled centres: the logits, and their two gradients."""
    centers = identities * config.head.sub_centers * config.head.sample_rate
    return round(3 * 2 * centers * config.backbone["embedding_dim"])


def _left_out(config: Config) -> list[str]:
    notes = {
        "The teacher's weights are counted, but not its pass over each batch.": (
            config.teacher.is_used
        ),
        "Your optimizer is taken to keep two numbers for each weight.": config.optimizer.type,
        "What your own loss and callbacks keep is not counted.": (
            config.own_loss or config.own_callbacks
        ),
        "continue_from is not read, so the steps are counted from 0.": config.continue_from,
    }
    return [note for note, applies in notes.items() if applies]
