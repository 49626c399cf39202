"""From one section of the config to the object that it describes."""

import inspect
import math
import os
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from recognition.backbones import Backbone
from recognition.backbones.user_code import import_class, instantiate
from recognition.config import (
    RESERVED_KEYS,
    AdamConfig,
    CosineConfig,
    DataConfig,
    HeadConfig,
    MuonConfig,
    OptimizerConfig,
    PolynomialConfig,
    ScheduleConfig,
    SgdConfig,
    StepConfig,
    TrainConfig,
    class_arguments,
)
from recognition.data import FaceDataset, SyntheticDataset, open_dataset
from recognition.data.loading.augmentation import OwnAugmentation
from recognition.data.loading.workers import available_cores
from recognition.data.views import JoinedNames, shared_names
from recognition.distributed import world_size
from recognition.errors import InputError
from recognition.head import CenterAdamW, CenterLamb, CenterOptimizer, CenterSGD, Margin, PartialFC
from recognition.optim import Lamb, Muon, Schedule, Sgd
from recognition.training.step.losses import LossTerm
from recognition.training.step.trainer import StepSettings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_Module = TypeVar("_Module", bound=nn.Module)


def build_dataset(
    data: DataConfig, image_size: int, labelled: bool = True, later_types: bool = True
) -> FaceDataset:
    if data.root is None and data.synthetic_classes is not None:
        return SyntheticDataset(data.synthetic_images, data.synthetic_classes, image_size)
    try:
        dataset = open_dataset(
            data.root,
            exclude=data.exclude,
            labelled=labelled,
            later_types=later_types,
            images=data.images,
            path_column=data.path_column,
            label_column=data.label_column,
        )
    except InputError as error:
        raise InputError(f"data.root: {error}") from error
    if data.same_names == "join":
        # Numbers are meant only where there is nothing else to join.
        names = shared_names(dataset) or shared_names(dataset, numbers=True)
        dataset = JoinedNames(dataset, names) if names else dataset
    if labelled and dataset.num_classes < 2:
        raise InputError(
            f"data.root: {dataset.source} has one identity, and training needs at least two. "
            "Name the folder that holds a folder for each person."
        )
    return dataset


def loader_workers(data: DataConfig, device: torch.device) -> int:
    if data.workers is not None:
        return data.workers
    if device.type == "cpu":  # The backbone already keeps every core busy.
        return 0
    return max(1, min(8, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1))


def build_margin(section: Mapping[str, Any]) -> Margin:
    arguments = dict(section)
    name = str(arguments.pop("type", None))
    kind = import_class("margin", name, Margin, "recognition.Margin")
    return _untrained("margin", instantiate("margin", kind, arguments))


def build_loss_term(section: Mapping[str, Any], device: torch.device) -> LossTerm | None:
    if section["type"] is None or not section["weight"]:
        return None
    term = _own_function("loss", section)
    if isinstance(term, nn.Module):
        _untrained("loss", term).to(device)

    def mean(images: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
        value = term(images, embeddings, labels)
        if not isinstance(value, Tensor) or value.dim():
            raise InputError(
                f"loss: {section['type']} must return a tensor with no dimensions. End it with "
                ".mean()."
            )
        return value

    return LossTerm("own", mean, section["weight"])


def build_own_augmentation(section: Mapping[str, Any], size: int) -> OwnAugmentation | None:
    if section["type"] is None:
        return None
    own = OwnAugmentation(section["type"], _own_function("augmentation", section))
    own.check_repeatable(size)
    return own


def _own_function(name: str, section: Mapping[str, Any]) -> Any:
    kind = import_class(name, section["type"])
    if taken := [key for key in inspect.signature(kind).parameters if key in RESERVED_KEYS[name]]:
        raise InputError(
            f"{name}.{taken[0]} is the trainer's own setting, so {section['type']} would not get "
            "it. Give that argument another name."
        )
    function = instantiate(name, kind, class_arguments(name, section))
    if not callable(function):
        raise InputError(f"{name}: {section['type']} cannot be called. Give it a __call__ method.")
    return function


def _untrained(section: str, module: _Module) -> _Module:
    if any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(
            f"{section}: {type(module).__name__} has parameters, which nothing trains. Make them "
            "buffers."
        )
    return module


def build_schedule(schedule: ScheduleConfig, train: TrainConfig, images: int) -> Schedule:
    def steps(epochs: float) -> int:
        return math.ceil(round(epochs * images / train.batch_size, 6))

    total = train.max_steps or (steps(train.epochs) if train.epochs else max(300, steps(20)))
    warmup = total // 10 if schedule.warmup_epochs is None else steps(schedule.warmup_epochs)
    options: dict[str, Any] = {}
    if isinstance(schedule, CosineConfig):
        options["final_factor"] = schedule.final_factor
    if isinstance(schedule, PolynomialConfig):
        options["power"] = schedule.power
    if isinstance(schedule, StepConfig):
        options["gamma"] = schedule.gamma
        options["milestones"] = [round(total * share) for share in (0.5, 0.75, 0.9)]
        if schedule.milestones is not None:
            options["milestones"] = [steps(epochs) for epochs in schedule.milestones]
    return Schedule(schedule.name, max(1, total), warmup, **options)


def build_step_settings(
    train: TrainConfig, seed: int, device: torch.device, teacher_batch_size: int = 0
) -> StepSettings:
    if 0 < teacher_batch_size < world_size() * train.accumulate:
        raise InputError(
            f"teacher.batch_size is {teacher_batch_size}, but each of {train.accumulate} "
            f"micro-batch(es) on {world_size()} rank(s) needs an image. Raise it."
        )
    if train.batch_size < 2 * world_size() * train.accumulate:
        raise InputError(
            f"train.batch_size is {train.batch_size}, but BatchNorm needs 2 samples in each of "
            f"{train.accumulate} micro-batch(es) on {world_size()} rank(s). Raise it, or lower "
            "train.accumulate."
        )
    if train.sync_batchnorm and device.type != "cuda":
        raise InputError("train.sync_batchnorm needs GPUs. Set it to false on a CPU.")
    precision = train.precision
    if precision == "auto" and device.type == "cuda":
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return StepSettings(
        batch_size=train.batch_size,
        seed=seed,
        accumulate=train.accumulate,
        clip_norm=train.clip_norm,
        dtype=DTYPES.get(precision, torch.float32),
        channels_last=train.channels_last,
        compile=train.compile,
        frozen_steps=train.freeze_backbone_steps,
        max_skipped_steps=train.max_skipped_steps,
        extra_batch_size=teacher_batch_size,
        lag=0 if device.type == "cpu" else 1,
    )


def build_optimizer(section: OptimizerConfig, backbone: Backbone) -> torch.optim.Optimizer:
    trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    lr, decay = section.lr, section.weight_decay
    if isinstance(section, MuonConfig):
        return Muon(
            _decay_groups(section, [own for own in trained if own.dim() != 4]),
            [own for own in trained if own.dim() == 4],
            lr=lr,
            momentum=section.momentum,
            weight_decay=decay,
            filter_lr=lr * section.filter_lr_factor,
            filter_decay=section.filter_decay,
        )
    groups = _decay_groups(section, trained)
    if isinstance(section, SgdConfig):
        return Sgd(groups, lr, section.momentum, decay)
    assert isinstance(section, AdamConfig)
    betas = (section.betas[0], section.betas[1])
    if section.name == "adamw":
        return torch.optim.AdamW(groups, lr, betas, section.eps, decay, fused=True)
    return Lamb(groups, lr, betas, section.eps, decay)


def _decay_groups(section: OptimizerConfig, parameters: list[Any]) -> list[dict[str, Any]]:
    if section.decay_vectors:
        return [{"params": parameters}]
    return [
        {"params": [own for own in parameters if own.dim() > 1]},
        {"params": [own for own in parameters if own.dim() <= 1], "weight_decay": 0.0},
    ]


def build_center_optimizer(
    section: OptimizerConfig, overrides: HeadConfig, head: PartialFC
) -> CenterOptimizer:
    lr = section.lr if overrides.lr is None else overrides.lr
    decay = section.weight_decay if overrides.weight_decay is None else overrides.weight_decay
    dtype = DTYPES[overrides.state_dtype]
    if isinstance(section, SgdConfig):
        return CenterSGD(head, lr, section.momentum, decay, state_dtype=dtype)
    assert isinstance(section, AdamConfig)
    kind = CenterAdamW if section.name == "adamw" else CenterLamb
    betas = (section.betas[0], section.betas[1])
    return kind(head, lr, betas, section.eps, decay, state_dtype=dtype)
