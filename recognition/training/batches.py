"""From the settings to the training set and its batches."""

import os
from typing import Any

import numpy as np
import torch

from recognition.config import Config, DataConfig, built_in_augmentation
from recognition.data import FaceDataset, SyntheticDataset, TrainingBatches, open_dataset
from recognition.data.loading.augmentation import UserAugmentation
from recognition.data.loading.batch_samplers import BatchSampler, CheckedSampler, PeopleAndImages
from recognition.data.loading.sampler import chances_of
from recognition.data.loading.workers import available_cores
from recognition.data.views import with_groups_joined
from recognition.distributed import derive_seed, failing_together, rank, world_size
from recognition.errors import InputError, about
from recognition.runs.migration import TODAYS_RULES, DataRules
from recognition.training.own_parts import own_function
from recognition.training.start.models import Teaching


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


def build_batches(
    config: Config, dataset: FaceDataset, device: torch.device, teaching: Teaching | None = None
) -> TrainingBatches:
    # The model that takes smaller images shrinks them, so that the other loses no detail.
    size = max(config.backbone["image_size"], teaching.model.network.image_size if teaching else 0)
    with failing_together():
        user_augmentation = _own_augmentation(config, size)
        sampler = _sampler(config, dataset)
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
        sampler=sampler,
        **shared,
    )


def loader_workers(data: DataConfig, device: torch.device) -> int:
    if data.workers is not None:
        return data.workers
    if device.type == "cpu":  # The backbone already keeps every core busy.
        return 0
    return max(1, min(8, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")) - 1))


def _own_augmentation(config: Config, size: int) -> UserAugmentation | None:
    if (own := config.own_augmentation) is None:
        return None
    augmentation = UserAugmentation(own.type, own_function(own))
    augmentation.check_repeatable(size)
    return augmentation


def _sampler(config: Config, dataset: FaceDataset) -> BatchSampler | None:
    batch_size, per_person = config.train.batch_size, config.data.images_per_identity
    if per_person:
        return PeopleAndImages(dataset.labels, batch_size, config.seed, per_person)
    if own := config.data.own_sampler:
        labels = np.array(dataset.labels, np.int64)
        sampler = own_function(own, labels=labels, batch_size=batch_size, seed=config.seed)
        return CheckedSampler(own.type, sampler, batch_size, len(dataset))
    return None
