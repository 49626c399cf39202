"""Checking labels, and expressing them relative to a shard of the classes."""

import hashlib

import torch
from torch import Tensor

from recognition.distributed import Group, gather_json, rank, world_size
from recognition.errors import InputError, check_range


def label_problem(labels: Tensor) -> str | None:
    """Why this tensor cannot hold labels, if it cannot."""
    if not isinstance(labels, Tensor):
        return f"labels is a {type(labels).__name__}. Pass a tensor of integers."
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        return f"labels has dtype {labels.dtype}. Pass integers, such as labels.long()."
    return None


def check_label_range(labels: Tensor, num_classes: int) -> None:
    labels = labels.long()
    outside = labels[(labels < 0) | (labels >= num_classes)]
    if len(outside):
        raise InputError(
            f"labels holds {int(outside[0])}, but the {num_classes} classes are numbered 0 to "
            f"{num_classes - 1}. Renumber the labels, or correct the number of classes."
        )


def agree_on_shards(
    labels: Tensor, local_classes: int, problem: str | None, group: Group
) -> list[int]:
    """Each rank's class count, once all ranks are known to hold the same valid labels.

    A `problem` on one rank raises on all of them.
    """
    problem = label_problem(labels) or problem
    digest = None
    if problem is None and world_size(group) > 1:
        digest = hashlib.sha256(labels.long().cpu().numpy().tobytes()).hexdigest()
    reports = gather_json([problem, digest, local_classes], group)
    for source, (reported, _, _) in enumerate(reports):
        if reported is not None:
            raise InputError(f"On rank {source}: {reported}" if len(reports) > 1 else reported)
    if any(other != digest for _, other, _ in reports):
        raise InputError(
            "The ranks hold different labels, but this operator takes the global batch. "
            "Gather the labels from all ranks first."
        )
    counts = [count for _, _, count in reports]
    if min(counts) < 1:
        raise InputError(
            f"The ranks hold {counts} classes, but each needs at least one. Use fewer ranks."
        )
    check_label_range(labels, sum(counts))
    return counts


def shard_index(
    labels: Tensor, num_classes: int, num_shards: int, shard: int, *, ignore_value: int = -1
) -> Tensor:
    """Each label's position within `shard`, or `ignore_value` if another shard holds it.

    Shards have ⌈num_classes / num_shards⌉ classes as in Paddle, so the last may be short or empty.
    """
    check_range("num_classes", num_classes, at_least=1)
    check_range("num_shards", num_shards, at_least=1)
    check_range("shard", shard, at_least=0, below=num_shards)
    if problem := label_problem(labels):
        raise InputError(problem)
    check_label_range(labels, num_classes)
    size = -(-num_classes // num_shards)
    if labels.dtype != torch.int32:
        labels = labels.long()
    return torch.where(labels // size == shard, labels % size, ignore_value)


def sharded_one_hot(
    labels: Tensor,
    num_classes: int,
    *,
    on_value: float = 1.0,
    off_value: float = 0.0,
    axis: int = -1,
    group: Group = None,
) -> Tensor:
    """This rank's part of the global `labels`' one-hot encoding, in `shard_index`'s shards.

    The result has the labels' shape, with the classes inserted at `axis`.
    """
    ranks, problem = world_size(group), None
    if num_classes < ranks:
        problem = f"{num_classes} classes cannot be split over {ranks} ranks. Use fewer ranks."
    elif isinstance(labels, Tensor) and not -labels.dim() - 1 <= axis <= labels.dim():
        problem = f"axis is {axis}, but the result has {labels.dim() + 1} dimensions."
    counts = agree_on_shards(labels, num_classes, problem, group)
    if len(set(counts)) > 1:
        raise InputError(f"num_classes is {counts} on the ranks. Give all of them the total.")
    size = -(-num_classes // ranks)
    width = min(size, max(0, num_classes - size * rank(group)))
    local = shard_index(labels, num_classes, ranks, rank(group))
    hot = local.unsqueeze(-1) == torch.arange(width, device=labels.device)
    return torch.where(hot, on_value, off_value).movedim(-1, axis).contiguous()
