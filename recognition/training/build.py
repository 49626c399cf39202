"""From the config to the objects that it describes: a trainer and its parts."""

import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from recognition.backbones import ONNX, Backbone, build_backbone
from recognition.config import (
    Config,
    CosineConfig,
    PaceConfig,
    PolynomialConfig,
    ScheduleConfig,
    SgdConfig,
    StepConfig,
    TrainConfig,
)
from recognition.data import FaceDataset
from recognition.distributed import derive_seed, failing_together, world_size
from recognition.errors import InputError
from recognition.head import CenterOptimizer, PartialFC
from recognition.models import OpenedModel
from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.trainable import OnnxNetwork
from recognition.optim import Schedule
from recognition.runs.folder import NO_PARENT, Parent
from recognition.training import memory, pace
from recognition.training.compiling import repays_on_a_cpu
from recognition.training.losses.own import OwnTerm
from recognition.training.losses.pairs import PairLoss
from recognition.training.losses.teacher import Teacher
from recognition.training.losses.term import Term
from recognition.training.losses.weighted_sum import Losses
from recognition.training.optimizers import DTYPES, build_center_optimizer, build_optimizer
from recognition.training.own_parts import build_margin, own_function
from recognition.training.start.centers import start_centers
from recognition.training.start.models import (
    Teaching,
    labelled_teaching_images,
    load_start,
    open_start,
)
from recognition.training.step.adapters import add_lora, freeze
from recognition.training.step.network import spare_narrow_shortcuts
from recognition.training.step.trainer import StepSettings, Trainer

logger = logging.getLogger(__name__)


def build_teacher(config: Config, teaching: Teaching, device: torch.device) -> Teacher:
    settings, network = build_step_settings(config, device), teaching.model.network_on(device)
    if settings.channels_last and network.takes_channels_last:
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    length, weight = config.backbone["embedding_dim"], config.teacher.weight
    teacher = Teacher(network, length, device, settings.dtype, weight)
    teacher.takes_extra = settings.extra_batch_size > 0
    teacher.takes_labelled = not (config.head.weight and teacher.takes_extra)
    teacher.takes_originals = config.teacher.sees_originals
    return teacher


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
        terms = _build_terms(config, teacher, device)
        backbone = _build_backbone(config, is_new, start).to(device)
        if config.train.precision == "auto" and device.type == "cuda":
            settings = replace(settings, dtype=_half_precision_for(backbone, settings.dtype))
        if device.type == "cpu":
            spare_narrow_shortcuts(backbone)
        needs = partial(
            memory_needs,
            config,
            backbone,
            teacher.model if teacher else None,
            dataset.num_classes if config.head.weight else 0,
            settings,
            device,
            world_size(),
        )
        may_recompute = not config.states("backbone.activation_checkpointing")
        sizes = memory.make_fit(backbone, needs, device, may_recompute)
    schedule = build_schedule(config.schedule, config.train, len(dataset), pace_config=config.pace)
    if config.train.compile is None and device.type == "cpu":
        activations = sizes.get("activations", 0) * settings.accumulate
        repays = repays_on_a_cpu(backbone, activations, schedule.total_steps)
        settings = replace(settings, compile=repays)
    if config.train.sync_batchnorm:
        backbone = torch.nn.SyncBatchNorm.convert_sync_batchnorm(backbone)
    if settings.channels_last and backbone.takes_channels_last:
        backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    head = _build_head(config, dataset, settings, device) if config.head.weight else None
    losses = Losses(head, terms, config.head.weight)
    trainer = Trainer(
        backbone, losses, *_optimizers(config, backbone, losses, schedule), schedule, settings
    )
    if config.pace.is_fast:
        epochs = schedule.total_steps * config.train.batch_size / len(dataset)
        logger.info(pace.description(config.pace, schedule, epochs))
    if teacher is not None and not isinstance(teacher.model, OnnxModel):  # That is onnxruntime.
        teacher.may_compile = trainer.settings.compile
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


def _optimizers(
    config: Config, backbone: Backbone, losses: Losses, schedule: Schedule
) -> tuple[torch.optim.Optimizer, CenterOptimizer | None]:
    is_fast = config.pace.is_fast
    muon_rates = pace.muon_rates(config.pace, schedule.total_steps) if is_fast else None
    of_loss = list(losses.named_parameters().values())
    optimizer = build_optimizer(config.optimizer, backbone, of_loss, muon_rates)
    if losses.head is None:
        return optimizer, None
    return optimizer, build_center_optimizer(config.optimizer, config.head, losses.head, is_fast)


def _build_terms(config: Config, teacher: Teacher | None, device: torch.device) -> list[Term]:
    """Those beside the head's."""
    terms: list[Term] = []
    if (own := config.own_loss) and config.loss["weight"]:
        terms.append(OwnTerm(own_function(own), own.type, config.loss["weight"]))
    if config.head.weight and config.head.pair_weight:
        terms.append(PairLoss(config.backbone["embedding_dim"], config.head.pair_weight))
    if teacher is not None:
        terms.append(teacher)
    return [term.to(device) for term in terms]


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
    adapt(backbone, config)
    return backbone


def adapt(backbone: Backbone, config: Config) -> None:
    """Settle which of its weights train."""
    freeze(backbone, config.train.frozen)
    if config.adapter.name == "lora":
        add_lora(backbone, config.adapter.rank, config.adapter.alpha)


def _half_precision_for(backbone: Backbone, best: torch.dtype) -> torch.dtype:
    """cuDNN has no BatchNorm in bf16."""
    has_norms = any(isinstance(layer, nn.BatchNorm2d) for layer in backbone.modules())
    return torch.float16 if has_norms else best


def _product_dtype(settings: StepSettings, device: torch.device) -> torch.dtype | None:
    # fp16 even beside a bf16 backbone: cosines need its precision, and cannot overflow it.
    return torch.float16 if device.type != "cpu" and settings.dtype != torch.float32 else None


def memory_needs(
    config: Config,
    backbone: Backbone,
    teacher: Backbone | None,
    classes: int,
    settings: StepSettings,
    device: torch.device,
    ranks: int,
    tracer: memory.Tracer = memory.trace,
) -> list[memory.Need]:
    """Those of the fullest of `ranks` ranks. `recognition plan` gives the same estimate."""
    head, trained = config.head, memory.trained_bytes(backbone)
    further = optimizer_bytes(config, backbone) + _scratch_bytes(config, backbone)
    if config.train.average:
        further += 2 * trained  # The means, and their moves.
    needs = memory.backbone_needs(backbone, settings, further / trained, ranks, tracer)
    if teacher is not None:
        weights = sum(weights.nbytes for weights in teacher.parameters())
        needs.append(memory.Need("teacher's weights", weights, "choose a smaller teacher"))
    if not head.weight:
        return needs
    rows, state = math.ceil(classes / ranks) * head.sub_centers, state_bytes_a_value(config)
    product = (_product_dtype(settings, device) or torch.float32).itemsize
    return needs + memory.head_needs(
        head, rows, backbone.embedding_dim, state, product, settings, device
    )


def state_bytes_a_value(config: Config) -> int:
    """The optimizer's, for each number of a centre."""
    moments = 1 if isinstance(config.optimizer, SgdConfig) else 2
    return moments * DTYPES[config.head.state_dtype].itemsize


def optimizer_bytes(config: Config, backbone: Backbone) -> int:
    """The state of the backbone's optimizer. Muon keeps one number for each of its weights."""
    section, moments = config.optimizer, 2
    if isinstance(section, SgdConfig) and not section.type:
        moments = 1 if section.momentum else 0
    of_muon = _muons_bytes(config, backbone)
    return of_muon + moments * (memory.trained_bytes(backbone) - of_muon)


def _scratch_bytes(config: Config, backbone: Backbone) -> int:
    """Muon and LAMB gather their steps in a buffer, which no checkpoint holds."""
    is_lamb = config.optimizer.name == "lamb"
    return memory.trained_bytes(backbone) if is_lamb else _muons_bytes(config, backbone)


def _muons_bytes(config: Config, backbone: Backbone) -> int:
    weights: Iterable[torch.Tensor] = []
    if config.pace.is_fast:
        weights = pace.matrices_of(backbone)
    elif config.optimizer.name == "muon":
        weights = (weight for weight in backbone.parameters() if weight.dim() == 4)
    return sum(weight.nbytes for weight in weights if weight.requires_grad)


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
        sampler=own_function(head.own_sampler) if head.own_sampler else None,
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


def build_schedule(
    schedule: ScheduleConfig,
    train: TrainConfig,
    images: int,
    parent: Parent = NO_PARENT,
    pace_config: PaceConfig | None = None,
) -> Schedule:
    def steps(epochs: float) -> int:
        return math.ceil(round(epochs * images / train.batch_size, 6)) - parent.data_shift

    if pace_config and pace_config.is_fast:
        assert pace_config.share is not None  # `Config` has settled it.
        plain_epochs = train.epochs or max(20, 300 * train.batch_size / images)
        total = train.max_steps or steps(pace_config.share * plain_epochs)
        return pace.fast_schedule(max(1, total), parent.joint, schedule.min_warmup_steps)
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


def build_step_settings(
    config: Config, device: torch.device, ranks: int | None = None
) -> StepSettings:
    """For `ranks` ranks, or for those that are running."""
    ranks = ranks or world_size()
    train, teacher_batch_size = config.train, config.teacher_batch_size
    if 0 < teacher_batch_size < ranks * train.accumulate:
        raise InputError(
            f"teacher.batch_size is {teacher_batch_size}, but each of {train.accumulate} "
            f"micro-batch(es) on {ranks} rank(s) needs an image. Raise it."
        )
    if train.batch_size < 2 * ranks * train.accumulate:
        raise InputError(
            f"train.batch_size is {train.batch_size}, but BatchNorm needs 2 samples in each of "
            f"{train.accumulate} micro-batch(es) on {ranks} rank(s). Raise it, or lower "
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
        extra_batch_size=teacher_batch_size,
        lag=0 if device.type == "cpu" else 1,
    )
