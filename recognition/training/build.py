"""From the whole config to a trainer and its batches."""

from pathlib import Path

import torch

from recognition.backbones import Backbone, build_backbone
from recognition.config import Config, SgdConfig
from recognition.data import FaceDataset, TrainingBatches
from recognition.distributed import (
    failing_together,
    rank,
    world_size,
)
from recognition.errors import InputError
from recognition.head import PartialFC
from recognition.models import load_weights
from recognition.seeding import derive_seed
from recognition.training import memory, parts
from recognition.training.finetune import start_centers
from recognition.training.step.losses import Losses
from recognition.training.step.trainer import Trainer


def build_trainer(
    config: Config, dataset: FaceDataset, device: torch.device, *, is_new: bool = True
) -> Trainer:
    """With `is_new` false, a checkpoint will fill it, so no pretrained weights are read."""
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    else:
        memory.keep_freed_memory()
    head, settings = config.head, parts.build_step_settings(config.train, config.seed, device)
    # fp16 even beside a bf16 backbone: cosines need its precision, and cannot overflow it.
    half_products = device.type == "cuda" and settings.dtype != torch.float32
    moments = 1 if isinstance(config.optimizer, SgdConfig) else 2
    with failing_together():
        backbone = _build_backbone(config, is_new).to(device)
        needs = memory.backbone_needs(backbone, settings, moments) + memory.head_needs(
            dataset.num_classes,
            backbone.embedding_dim,
            settings,
            device,
            sample_rate=head.sample_rate,
            sub_centers=head.sub_centers,
            moments=moments,
            state_dtype=parts.DTYPES[head.state_dtype],
            product_dtype=torch.float16 if half_products else torch.float32,
            logit_budget_mb=head.logit_budget_mb,
        )
        memory.check_memory(needs, device)
    if config.train.sync_batchnorm:
        backbone = torch.nn.SyncBatchNorm.convert_sync_batchnorm(backbone)
    if settings.channels_last:
        backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    partial_fc = PartialFC(
        backbone.embedding_dim,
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
        product_dtype=torch.float16 if half_products else None,
        logit_budget_mb=head.logit_budget_mb,
        fused=head.fused,
    )
    trainer = Trainer(
        backbone,
        Losses(partial_fc),
        parts.build_optimizer(config.optimizer, backbone),
        parts.build_center_optimizer(config.optimizer, head, partial_fc),
        parts.build_schedule(config.schedule, config.train, len(dataset)),
        settings,
    )
    if is_new and (config.init_from or head.init == "mean_embedding"):
        source = Path(config.init_from) if config.init_from and head.keep_centers else None
        start_centers(trainer, dataset, source, head.init == "mean_embedding")
    return trainer


def build_batches(config: Config, dataset: FaceDataset, device: torch.device) -> TrainingBatches:
    return TrainingBatches(
        dataset,
        batch_size=config.train.batch_size,
        image_size=config.backbone["image_size"],
        augmentation=config.augmentation,
        seed=config.seed,
        rank=rank(),
        world_size=world_size(),
        workers=parts.loader_workers(config.data, device),
        pin_memory=device.type == "cuda",
        max_unreadable_share=config.data.max_unreadable_share,
    )


def _build_backbone(config: Config, is_new: bool) -> Backbone:
    spec = dict(config.backbone)
    if "pretrained" in spec and (config.init_from or not is_new):
        spec["pretrained"] = False
    torch.manual_seed(derive_seed(config.seed, "backbone"))
    backbone = build_backbone(**spec)
    if is_new and config.init_from:
        try:
            load_weights(backbone, config.init_from)
        except InputError as error:
            raise InputError(f"init_from: {error}") from error
    return backbone
