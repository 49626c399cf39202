"""From the config to the objects that it describes: a trainer, its parts and its batches."""

import inspect
import logging
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recognition.backbones import ONNX, Backbone, build_backbone
from recognition.backbones.user_code import import_class, instantiate
from recognition.config import (
    RESERVED_KEYS,
    AdamConfig,
    Config,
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
    built_in_augmentation,
    class_arguments,
)
from recognition.data import FaceDataset, SyntheticDataset, TrainingBatches, open_dataset
from recognition.data.loading.augmentation import UserAugmentation
from recognition.data.loading.sampler import chances_of
from recognition.data.loading.workers import available_cores
from recognition.data.views import with_groups_joined
from recognition.distributed import derive_seed, failing_together, rank, world_size
from recognition.errors import InputError, about
from recognition.head import CenterAdamW, CenterLamb, CenterOptimizer, CenterSGD, Margin, PartialFC
from recognition.models import OpenedModel
from recognition.models.onnx.trainable import OnnxNetwork
from recognition.optim import Lamb, Muon, Schedule, Sgd
from recognition.runs.folder import NO_PARENT, Parent
from recognition.runs.migration import TODAYS_RULES, DataRules
from recognition.training import memory
from recognition.training.start.centers import start_centers
from recognition.training.start.models import (
    Teaching,
    labelled_teaching_images,
    load_start,
    open_start,
)
from recognition.training.step.adapters import add_lora, freeze
from recognition.training.step.losses import Losses, LossTerm
from recognition.training.step.pairs import PairLoss
from recognition.training.step.teacher import Teacher
from recognition.training.step.trainer import StepSettings, Trainer

logger = logging.getLogger(__name__)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def build_teacher(config: Config, teaching: Teaching, device: torch.device) -> Teacher:
    settings, network = build_step_settings(config, device), teaching.model.network_on(device)
    if settings.channels_last and network.takes_channels_last:
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Teacher(network, config.backbone["embedding_dim"], device, settings.dtype)


def build_trainer(
    config: Config,
    dataset: FaceDataset,
    device: torch.device,
    is_new: bool = True,
    start: OpenedModel | None = None,
    teacher: Teacher | None = None,
) -> Trainer:
    """With `is_new` false, a checkpoint will fill it, so no pretrained weights are read.

    `start` is the model of `init_from`, if that is open already.
    """
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    else:
        memory.keep_freed_memory()
    settings = build_step_settings(config, device)
    with failing_together():
        if is_new and config.init_from and start is None:
            start = open_start(config)
        torch.manual_seed(derive_seed(config.seed, "loss"))
        terms, trained_term = build_loss_terms(config.loss, device)
        backbone = _build_backbone(config, is_new, start).to(device)
        if config.train.precision == "auto" and device.type == "cuda":
            settings = replace(settings, dtype=_half_precision_for(backbone, settings.dtype))
        needs = partial(_needs, config, backbone, teacher, dataset, settings, device)
        may_recompute = "backbone.activation_checkpointing" not in config.typed_keys
        memory.make_fit(backbone, needs, device, may_recompute)
    if config.train.sync_batchnorm:
        backbone = torch.nn.SyncBatchNorm.convert_sync_batchnorm(backbone)
    if settings.channels_last and backbone.takes_channels_last:
        backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    head = _build_head(config, dataset, settings, device) if config.head.weight else None
    pairs = nn.Module()
    if head and config.head.pair_weight:
        pairs = PairLoss(backbone.embedding_dim).to(device)
        terms.append(LossTerm("pairs", pairs, config.head.pair_weight))
    if teacher is not None:
        has_extra = settings.extra_batch_size > 0
        taken = head is None or not has_extra, has_extra, config.teacher.sees_originals
        mean = teacher.distance if config.teacher.sees_originals else teacher.loss
        terms.append(LossTerm("teacher", mean, config.teacher.weight, *taken))
    trainer = Trainer(
        backbone,
        Losses(head, terms, config.head.weight, trained_term, pairs),
        build_optimizer(config.optimizer, backbone, trained_term.parameters()),
        build_center_optimizer(config.optimizer, config.head, head) if head else None,
        build_schedule(config.schedule, config.train, len(dataset)),
        settings,
    )
    choices = {
        str(settings.dtype).removeprefix("torch."): True,
        "compiled": trainer.settings.compile,
        "activations recomputed": backbone.activation_checkpointing,
    }
    logger.info(f"The backbone runs as: {', '.join(filter(choices.get, choices))}.")
    if head and is_new and (start or config.head.init == "mean_embedding"):
        source = start.path if start and config.head.keep_centers else None
        from_embeddings = config.head.init == "mean_embedding"
        familiar = labelled_teaching_images(config.teacher) if from_embeddings else None
        start_centers(head, backbone, dataset, source, from_embeddings, familiar)
    return trainer


def build_batches(
    config: Config, dataset: FaceDataset, device: torch.device, teaching: Teaching | None = None
) -> TrainingBatches:
    # The model that takes smaller images shrinks them, so that the other loses no detail.
    size = max(config.backbone["image_size"], teaching.model.network.image_size if teaching else 0)
    with failing_together():
        user_augmentation = build_user_augmentation(config.augmentation, size)
    shared: dict[str, Any] = {
        "image_size": size,
        "augmentation": built_in_augmentation(config.augmentation),
        "user_augmentation": user_augmentation,
        "rank": rank(),
        "world_size": world_size(),
        "workers": loader_workers(config.data, device),
        "pin_memory": device.type == "cuda",
        "max_unreadable_share": config.data.max_unreadable_share,
    }
    extra, weights, balance = None, config.data.weights, config.data.balance
    if teaching and config.teacher_batch_size:
        extra = TrainingBatches(
            teaching.images or dataset,
            batch_size=config.teacher_batch_size,
            seed=derive_seed(config.seed, "teacher's images"),
            blend=config.teacher.blend,
            **shared,
        )
    return TrainingBatches(
        dataset,
        batch_size=config.train.batch_size,
        seed=config.seed,
        blend=0 if config.head.weight else config.teacher.blend,
        extra=extra,
        chances=chances_of(dataset, weights, balance) if weights or balance else None,
        **shared,
    )


def _build_backbone(config: Config, is_new: bool, start: OpenedModel | None) -> Backbone:
    spec = dict(config.backbone)
    if "pretrained" in spec and (config.init_from or not is_new):
        spec["pretrained"] = False
    torch.manual_seed(derive_seed(config.seed, "backbone"))
    backbone: Backbone
    if start is not None and spec["name"] == ONNX:
        if config.adapter.name == "lora":
            raise InputError("adapter=lora needs PyTorch's layers, which ONNX lacks. Leave it out.")
        backbone = OnnxNetwork.restored(spec, start.network.state_dict())
    else:
        backbone = build_backbone(**spec)
    if start is not None:
        load_start(backbone, start)
    freeze(backbone, config.train.frozen)
    if config.adapter.name == "lora":
        add_lora(backbone, config.adapter.rank, config.adapter.alpha)
    return backbone


def _half_precision_for(backbone: Backbone, best: torch.dtype) -> torch.dtype:
    """cuDNN has no BatchNorm in bf16."""
    has_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules())
    return torch.float16 if has_norms else best


def _product_dtype(settings: StepSettings, device: torch.device) -> torch.dtype | None:
    # fp16 even beside a bf16 backbone: cosines need its precision, and cannot overflow it.
    return torch.float16 if device.type != "cpu" and settings.dtype != torch.float32 else None


def _needs(
    config: Config,
    backbone: Backbone,
    teacher: Teacher | None,
    dataset: FaceDataset,
    settings: StepSettings,
    device: torch.device,
) -> list[memory.Need]:
    head, moments = config.head, 1 if isinstance(config.optimizer, SgdConfig) else 2
    needs = memory.backbone_needs(backbone, settings, moments)
    if teacher is not None:
        weights = sum(weights.nbytes for weights in teacher.model.parameters())
        needs.append(memory.Need("teacher's weights", weights, "choose a smaller teacher"))
    if not head.weight:
        return needs
    rows = -(-dataset.num_classes // world_size()) * head.sub_centers
    state = moments * DTYPES[head.state_dtype].itemsize
    product = (_product_dtype(settings, device) or torch.float32).itemsize
    return needs + memory.head_needs(
        head, rows, backbone.embedding_dim, state, product, settings, device
    )


def _build_head(
    config: Config, dataset: FaceDataset, settings: StepSettings, device: torch.device
) -> PartialFC:
    head = config.head
    return PartialFC(
        config.backbone["embedding_dim"],
        dataset.num_classes,
        margin=build_margin(config.margin),
        scale=head.scale,
        sample_rate=head.sample_rate,
        seed=config.seed,
        device=device,
        init="xavier" if head.init == "xavier" else "normal",
        sub_centers=head.sub_centers,
        filter_threshold=head.filter_threshold,
        margin_warmup=head.margin_warmup_steps * settings.accumulate,
        product_dtype=_product_dtype(settings, device),
        logit_budget_mb=head.logit_budget_mb,
        fused=head.fused,
    )


def build_dataset(
    data: DataConfig, image_size: int, labelled: bool = True, rules: DataRules = TODAYS_RULES
) -> FaceDataset:
    if data.root is None and data.synthetic_classes is not None:
        return SyntheticDataset(data.synthetic_images, data.synthetic_classes, image_size)
    with about("data.root"):
        dataset = open_dataset(
            data.root,
            exclude=data.exclude,
            labelled=labelled,
            images=data.images,
            path_column=data.path_column,
            label_column=data.label_column,
            labels_from=data.labels_from,
            announce=False,
            tree_reader=rules.read_tree,
        )
    if data.same_names == "join":
        # Numbers are meant only where there is nothing else to join.
        shared = rules.shared_people(dataset, False) or rules.shared_people(dataset, True)
        dataset = with_groups_joined(dataset, shared) if shared else dataset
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
    if arguments.get("straight_through", True) is None:
        del arguments["straight_through"]
    kind = import_class("margin", name, Margin, "recognition.Margin")
    if _has_parameters(margin := instantiate("margin", kind, arguments)):
        raise InputError(f"margin: {name} has parameters, which nothing trains. Make them buffers.")
    return margin


def has_gradient_choice(section: Mapping[str, Any]) -> bool:
    """Whether it is a built-in margin that takes `straight_through`."""
    kind = type(build_margin(section))
    takes_it = "straight_through" in inspect.signature(kind).parameters
    return takes_it and kind.__module__ == Margin.__module__


def build_loss_terms(
    section: Mapping[str, Any], device: torch.device
) -> tuple[list[LossTerm], nn.Module]:
    """The user's term, if there is one, and a module with its parameters."""
    if section["type"] is None or not section["weight"]:
        return [], nn.Module()
    term = _user_function("loss", section)
    is_trained = isinstance(term, nn.Module) and _has_parameters(term.to(device))

    def mean(images: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
        value = term(images, embeddings, labels)
        if not isinstance(value, Tensor) or value.dim():
            raise InputError(
                f"loss: {section['type']} must return a tensor with no dimensions. End it with "
                ".mean()."
            )
        return value

    return [LossTerm("own", mean, section["weight"])], term if is_trained else nn.Module()


def build_user_augmentation(section: Mapping[str, Any], size: int) -> UserAugmentation | None:
    if section["type"] is None:
        return None
    augmentation = UserAugmentation(section["type"], _user_function("augmentation", section))
    augmentation.check_repeatable(size)
    return augmentation


def _user_function(name: str, section: Mapping[str, Any]) -> Any:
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


def _has_parameters(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def build_schedule(
    schedule: ScheduleConfig, train: TrainConfig, images: int, parent: Parent = NO_PARENT
) -> Schedule:
    def steps(epochs: float) -> int:
        return math.ceil(round(epochs * images / train.batch_size, 6)) - parent.data_shift

    total = train.max_steps or (steps(train.epochs) if train.epochs else max(300, steps(20)))
    warmup = total // 10 if schedule.warmup_epochs is None else steps(schedule.warmup_epochs)
    options: dict[str, Any] = {"joint": parent.joint, "min_warmup_steps": schedule.min_warmup_steps}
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


def build_step_settings(config: Config, device: torch.device) -> StepSettings:
    train, teacher_batch_size = config.train, config.teacher_batch_size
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
        seed=config.seed,
        accumulate=train.accumulate,
        clip_norm=train.clip_norm,
        dtype=DTYPES.get(precision, torch.float32),
        channels_last=train.channels_last,
        compile=device.type == "cuda" if train.compile is None else train.compile,
        cuda_graphs=train.cuda_graphs,
        frozen_steps=train.freeze_backbone_steps,
        max_skipped_steps=train.max_skipped_steps,
        average=train.average,
        extra_batch_size=teacher_batch_size,
        lag=0 if device.type == "cpu" else 1,
    )


def build_optimizer(
    section: OptimizerConfig, backbone: Backbone, of_loss: Iterable[Tensor] = ()
) -> torch.optim.Optimizer:
    trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    lr, decay = section.lr, section.weight_decay
    of_loss = [parameter for parameter in of_loss if parameter.requires_grad]
    undecayed = [{"params": of_loss, "weight_decay": 0.0}] if of_loss else []
    if isinstance(section, MuonConfig):
        return Muon(
            _decay_groups(section, [weight for weight in trained if weight.dim() != 4]) + undecayed,
            [weight for weight in trained if weight.dim() == 4],
            lr=lr,
            momentum=section.momentum,
            weight_decay=decay,
            filter_lr=lr * section.filter_lr_factor,
            filter_decay=section.filter_decay,
        )
    groups = _decay_groups(section, trained) + undecayed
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
        {"params": [weight for weight in parameters if weight.dim() > 1]},
        {"params": [weight for weight in parameters if weight.dim() <= 1], "weight_decay": 0.0},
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
