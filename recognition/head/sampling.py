"""Class-centre sampling whose cost grows with the sample, not with the number of classes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from recognition.distributed import Group, all_gather, rank
from recognition.errors import InputError
from recognition.head.kernels import Kernels
from recognition.head.labels import agree_on_shards


def class_center_sample(
    labels: Tensor,
    num_local_classes: int,
    num_samples: int,
    *,
    group: Group = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose this rank's classes for a step: (remapped_labels, sampled_classes).

    `labels` (B,) is the global batch. `sampled_classes` counts from this rank's first class: its
    positives in order, then uniformly drawn negatives, max(positives, `num_samples`) in all.
    `remapped_labels` indexes the concatenation of every rank's sampled classes.
    """
    problem = None
    if isinstance(labels, Tensor) and labels.dim() != 1:
        problem = f"labels has shape {tuple(labels.shape)}. Pass one label a sample, as (B,)."
    elif num_local_classes > 0 and not 0 <= num_samples <= num_local_classes:
        problem = (
            f"num_samples is {num_samples}, but this rank holds {num_local_classes} classes. "
            f"Give 0 to {num_local_classes}."
        )
    counts = agree_on_shards(labels, num_local_classes, problem, group)
    local = labels.long() - sum(counts[: rank(group)])
    owned = (local >= 0) & (local < num_local_classes)
    in_order = local.where(owned, num_local_classes).sort().values
    sampled = sample_classes(
        in_order, num_local_classes, num_samples, generator, Kernels(labels.device)
    )
    positions = torch.searchsorted(local[owned].unique(), local) * owned
    gathered = all_gather(torch.cat([positions, positions.new_tensor([len(sampled)])]), group)
    starts = gathered[:, -1].cumsum(0) - gathered[:, -1]
    owners = torch.bucketize(labels.long(), local.new_tensor(counts).cumsum(0), right=True)
    dtype = torch.int32 if labels.dtype == torch.int32 else torch.int64
    return (gathered[:, :-1].sum(0) + starts[owners]).to(dtype), sampled.to(dtype)


def sample_classes(
    positives: Tensor,
    num_classes: int,
    num_samples: int,
    generator: torch.Generator | None,
    kernels: Kernels,
) -> Tensor:
    """The first distinct values of a stream: `positives`, then uniform draws.

    Among `positives`, `num_classes` stands for no class. A GPU is waited for only if the batch
    could hold more positives than `num_samples`.
    """
    draws = _uniform_draws(num_classes, num_samples, generator, positives.device)
    stream, is_new = kernels.first_occurrences(positives, draws, num_classes)
    size = num_samples
    if size < min(len(positives), num_classes):
        size = max(size, int(is_new[: len(positives)].sum()))
    return stream[torch.nonzero_static(is_new, size=size).view(-1)]


@dataclass(frozen=True, kw_only=True)
class Choice:
    """What a sampler of negative classes may go by. It chooses among this rank's classes."""

    embeddings: Tensor  # (B, D): the global batch, as unit vectors
    labels: Tensor  # (B,)
    centers: Tensor  # this rank's rows, which are not of unit length
    classes: range  # the numbers of this rank's classes
    count: int  # how many of them a step takes, the batch's own included
    calls: int  # the head's training calls so far: one for each micro-batch
    generator: torch.Generator  # It depends only on the seed, `calls` and the rank.


def with_chosen(chosen: Tensor, choice: Choice, positives: Tensor, sampled: Tensor) -> Tensor:
    """As many as `sampled`: the positives, then the `chosen` of this shard, then random ones."""
    chosen = torch.as_tensor(chosen, device=sampled.device)
    if chosen.dim() != 1 or (
        len(chosen) and (chosen.is_floating_point() or chosen.dtype == torch.bool)
    ):
        raise InputError(
            f"The head's sampler returned {chosen.dtype} of shape {tuple(chosen.shape)}. Return "
            "one row of class numbers."
        )
    stream = torch.cat([positives.long(), chosen.long() - choice.classes.start, sampled.long()])
    stream = stream[(stream >= 0) & (stream < len(choice.classes))]
    distinct, inverse = stream.unique(return_inverse=True)
    places = torch.arange(len(stream), device=stream.device)
    firsts = torch.full_like(distinct, len(stream)).scatter_reduce_(0, inverse, places, "amin")
    return distinct[firsts.argsort()[: len(sampled)]].to(sampled.dtype)


def seeded_generator(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def ascending(classes: Tensor) -> Tensor:
    if classes.device.type == "cpu":  # NumPy's sort is vectorised, and ten times as fast.
        return torch.from_numpy(np.sort(classes.numpy()))
    return classes.sort().values


def _uniform_draws(
    num_classes: int, distinct: int, generator: torch.Generator | None, device: torch.device
) -> Tensor:
    """Draws with at least `distinct` different values among them, modulo `num_classes`."""
    source = device if generator is None else generator.device
    if 2 * distinct > num_classes:
        return torch.randperm(num_classes, generator=generator, device=source).to(device)
    # The expected number of draws, and over twenty standard deviations to spare.
    expected = -num_classes * math.log1p(-distinct / num_classes)
    count = int(expected + 16 * math.sqrt(distinct)) + 128
    # randint(n) reduces 32 bits modulo n, which favours low classes by 1% at 40M.
    return torch.randint(2**62, (count,), generator=generator, device=source).to(device)
