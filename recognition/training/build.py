"""From the whole config to a trainer and its batches."""

from typing import Any

import torch

from recognition.backbones import Backbone, build_backbone
from recognition.config import Config, SgdConfig, built_in_augmentation
from recognition.data import FaceDataset, TrainingBatches
from recognition.distributed import failing_together, rank, world_size
from recognition.head import PartialFC
from recognition.models import OpenedModel
from recognition.seeding import derive_seed
from recognition.training import memory, parts
from recognition.training.start.backbone import load_start, open_start
from recognition.training.start.centers import start_centers
from recognition.training.start.teaching import Teaching, labelled_teaching_images
from recognition.training.step.adapters import add_lora, freeze
from recognition.training.step.losses import Losses, LossTerm
from recognition.training.step.teacher import Teacher
from recognition.training.step.trainer import StepSettings, Trainer


def build_step_settings(config: Config, device: torch.device) -> StepSettings:
    return parts.build_step_settings(config.train, config.seed, device, config.teacher_batch_size)


def build_teacher(config: Config, teaching: Teaching, device: torch.device) -> Teacher:
    settings, network = build_step_settings(config, device), teaching.model.network
    if settings.channels_last and network.takes_channels_last:
        network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return Teacher(network, config.backbone["embedding_dim"], device, settings.dtype)


def build_trainer(
    config: Config,
    dataset: FaceDataset,
    device: torch.device,
    *,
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
            start = open_start(config.init_from)
        torch.manual_seed(derive_seed(config.seed, "loss"))
        own_term = parts.build_loss_term(config.loss, device)
        backbone = _build_backbone(config, is_new, start).to(device)
        memory.check_memory(_needs(config, backbone, teacher, dataset, settings, device), device)
    if config.train.sync_batchnorm:
        backbone = torch.nn.SyncBatchNorm.convert_sync_batchnorm(backbone)
    if settings.channels_last and backbone.takes_channels_last:
        backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    head = _build_head(config, dataset, settings, device) if config.head.weight else None
    terms = [own_term] if own_term else []
    if teacher is not None:
        has_extra = settings.extra_batch_size > 0
        on_batch = head is None or not has_extra
        terms.append(LossTerm("teacher", teacher.loss, config.teacher.weight, on_batch, has_extra))
    trainer = Trainer(
        backbone,
        Losses(head, terms, config.head.weight),
        parts.build_optimizer(config.optimizer, backbone),
        parts.build_center_optimizer(config.optimizer, config.head, head) if head else None,
        parts.build_schedule(config.schedule, config.train, len(dataset)),
        settings,
    )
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
        own_augmentation = parts.build_own_augmentation(config.augmentation, size)
    shared: dict[str, Any] = {
        "image_size": size,
        "augmentation": built_in_augmentation(config.augmentation),
        "own_augmentation": own_augmentation,
        "rank": rank(),
        "world_size": world_size(),
        "workers": parts.loader_workers(config.data, device),
        "pin_memory": device.type == "cuda",
        "max_unreadable_share": config.data.max_unreadable_share,
    }
    extra = None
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
        **shared,
    )


def _build_backbone(config: Config, is_new: bool, start: OpenedModel | None) -> Backbone:
    spec = dict(config.backbone)
    if "pretrained" in spec and (config.init_from or not is_new):
        spec["pretrained"] = False
    torch.manual_seed(derive_seed(config.seed, "backbone"))
    backbone = build_backbone(**spec)
    if start is not None:
        load_start(backbone, start)
    freeze(backbone, config.train.frozen)
    if config.adapter.name == "lora":
        add_lora(backbone, config.adapter.rank, config.adapter.alpha)
    return backbone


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
        weights = sum(own.nbytes for own in teacher.model.parameters())
        needs.append(memory.Need("teacher's weights", weights, "choose a smaller teacher"))
    if not head.weight:
        return needs
    return needs + memory.head_needs(
        dataset.num_classes,
        backbone.embedding_dim,
        settings,
        device,
        sample_rate=head.sample_rate,
        sub_centers=head.sub_centers,
        moments=moments,
        state_dtype=parts.DTYPES[head.state_dtype],
        product_dtype=_product_dtype(settings, device) or torch.float32,
        logit_budget_mb=head.logit_budget_mb,
    )


def _build_head(
    config: Config, dataset: FaceDataset, settings: StepSettings, device: torch.device
) -> PartialFC:
    head = config.head
    return PartialFC(
        config.backbone["embedding_dim"],
        dataset.num_classes,
        margin=parts.build_margin(config.margin),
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
