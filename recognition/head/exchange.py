"""From each rank's batch to the global batch, in one collective each way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recognition.distributed import (
    Group,
    all_gather,
    all_reduce,
    gather_json,
    rank,
    reduce_scatter,
    world_size,
)
from recognition.errors import InputError
from recognition.head.kernels import Kernels
from recognition.head.labels import check_label_range, label_problem

_REFUSED = -1  # in place of a batch's size


@dataclass
class GlobalBatch:
    directions: Tensor  # (B, D) unit vectors; zero for a zero embedding or an ignored sample
    norms: Tensor  # (B,) in fp64
    labels: Tensor  # (B,)
    counted: Tensor  # (B,): False where the label is the ignored one


class Exchange:
    """Gathers batches of any sizes. Each travels padded to the largest so far, with its size."""

    def __init__(self, num_classes: int, ignore_index: int, group: Group) -> None:
        self._num_classes, self._ignore_index, self._group = num_classes, ignore_index, group
        self._capacity = 0

    def gather(
        self,
        embeddings: Tensor,
        labels: Tensor,
        centers: Tensor,
        sizes: Sequence[int] | None,
        kernels: Kernels,
    ) -> GlobalBatch:
        """`centers` sets the width, dtype and device. With `sizes`, a GPU is not waited for."""
        problem = self._problem(embeddings, labels, centers, sizes)
        if problem is not None:
            embeddings, labels = centers[:0], centers.new_empty(0, dtype=torch.int64)
        labels = labels.to(centers.device, torch.int64)
        directions, norms = kernels.unit_embeddings(
            embeddings.to(centers.dtype), labels, self._ignore_index, self._num_classes
        )
        trusted = None if centers.is_cpu else sizes
        if world_size(self._group) > 1:
            own = [labels, directions.detach(), norms.detach()]
            (labels, *gathered), found = self._send(own, problem, trusted)
            directions, norms = _Joined.apply(directions, norms, *gathered, found, self._group)
        elif problem is not None:
            raise InputError(problem)

        counted = labels != self._ignore_index
        if trusted is None:
            check_label_range(labels[counted], self._num_classes)
        return GlobalBatch(directions.contiguous(), norms, labels, counted)

    def _problem(
        self, embeddings: Tensor, labels: Tensor, centers: Tensor, sizes: Sequence[int] | None
    ) -> str | None:
        if problem := label_problem(labels):
            return problem
        if labels.dim() != 1 or embeddings.shape != (len(labels), centers.shape[1]):
            return (
                f"embeddings has shape {tuple(embeddings.shape)} and labels has "
                f"{tuple(labels.shape)}, but the head takes (N, {centers.shape[1]}) and (N,). "
                "Check embedding_dim, and pass one label a sample."
            )
        if embeddings.device != centers.device:
            return (
                f"embeddings is on {embeddings.device} but the centres are on {centers.device}. "
                "Build the head with the backbone's device."
            )
        ranks, own = world_size(self._group), rank(self._group)
        if sizes is not None and (len(sizes) != ranks or sizes[own] != len(labels)):
            return (
                f"batch_sizes is {list(sizes)}, but rank {own} of {ranks} has {len(labels)} "
                "samples. Give each rank's size, or leave it out."
            )
        return None

    def _send(
        self, parts: list[Tensor], problem: str | None, sizes: Sequence[int] | None
    ) -> tuple[list[Tensor], list[int]]:
        """All ranks' rows of each of `parts`, and the ranks' sizes."""
        if sizes is not None:
            if problem is not None:
                raise InputError(problem)
            self._capacity = max(sizes)
        # Sizes that all ranks know need not travel.
        size = parts[0][:0]
        if sizes is None:
            size = size.new_full((1,), _REFUSED if problem else len(parts[0]))
        while True:
            # As bytes, because floats would round the labels.
            fields = [size, *(_with_length(part, self._capacity) for part in parts)]
            parcel = torch.cat([field.flatten().view(torch.uint8) for field in fields])
            widths = [field.nbytes for field in fields]
            of_sizes, *of_parts = all_gather(parcel, self._group).split(widths, dim=1)
            found = _decoded(of_sizes, size).flatten().tolist() if sizes is None else list(sizes)
            if _REFUSED in found:
                source = found.index(_REFUSED)
                raise InputError(f"On rank {source}: {gather_json(problem, self._group)[source]}")
            if max(found) <= self._capacity:
                break
            self._capacity = max(found)
        return [_unpadded(rows, found) for rows in map(_decoded, of_parts, fields[1:])], found


def _with_length(rows: Tensor, length: int) -> Tensor:
    if len(rows) >= length:
        return rows[:length].contiguous()
    return torch.cat([rows, rows.new_zeros((length - len(rows), *rows.shape[1:]))])


def _decoded(parcels: Tensor, field: Tensor) -> Tensor:
    """(ranks, *field.shape) from each rank's bytes of such a field."""
    values = field.new_empty((len(parcels), *field.shape))
    values.view(-1).view(torch.uint8).view(parcels.shape).copy_(parcels)
    return values


def _unpadded(rows: Tensor, sizes: list[int]) -> Tensor:
    if min(sizes) == rows.shape[1]:
        return rows.flatten(0, 1)
    return torch.cat([own[:size] for own, size in zip(rows, sizes, strict=True)])


class _Joined(torch.autograd.Function):
    """Ties the gathered directions and norms to this rank's own."""

    @staticmethod
    def forward(
        ctx: Any,
        _: Tensor,
        __: Tensor,
        directions: Tensor,
        norms: Tensor,
        sizes: list[int],
        group: Group,
    ) -> tuple[Tensor, Tensor]:
        ctx.sizes, ctx.group = sizes, group
        ctx.set_materialize_grads(False)  # Most margins leave the norms without a gradient.
        return directions.view_as(directions), norms.view_as(norms)

    @staticmethod
    def backward(
        ctx: Any, of_directions: Tensor, of_norms: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        sizes, group = ctx.sizes, ctx.group
        # Each rank has its own classes' share for a direction, but the whole gradient for a norm.
        if len(set(sizes)) == 1:
            of_directions = reduce_scatter(of_directions, group)
        else:
            summed = all_reduce(
                of_directions.clone(memory_format=torch.contiguous_format), group=group
            )
            of_directions = summed.split(sizes)[rank(group)]
        # DDP will average over ranks, but the loss is already the mean over the global batch.
        if of_norms is not None:
            of_norms = of_norms.split(sizes)[rank(group)] * len(sizes)
        return of_directions * len(sizes), of_norms, None, None, None, None
