"""From each rank's batch to the global batch, in one collective each way."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from recognition.distributed import Group, all_gather, all_reduce, gather_json, rank, world_size
from recognition.errors import InputError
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
        self, embeddings: Tensor, labels: Tensor, centers: Tensor, sizes: Sequence[int] | None
    ) -> GlobalBatch:
        """`centers` sets the width, dtype and device. With `sizes`, a GPU is not waited for."""
        problem = self._problem(embeddings, labels, centers, sizes)
        if problem is not None:
            embeddings, labels = centers[:0], torch.empty(0, dtype=torch.int64)
        labels = labels.to(centers.device, torch.int64)
        ignored = (labels == self._ignore_index)[:, None]
        embeddings = embeddings.to(centers.dtype).masked_fill(ignored, 0)
        norms = torch.linalg.vector_norm(embeddings, dim=1, keepdim=True)
        directions = (embeddings / norms.where(norms != 0, 1.0)).masked_fill(norms == 0, 0)
        # A norm that overflows would give a zero direction, and hide that training has diverged.
        rows = torch.cat([directions + 0 * norms.detach(), norms], dim=1)

        trusted = sizes if centers.device.type != "cpu" else None
        if world_size(self._group) > 1:
            gathered, labels, found = self._send(rows.detach(), labels, problem, trusted)
            rows = _Joined.apply(rows, gathered, found, self._group)
        elif problem is not None:
            raise InputError(problem)

        counted, norms = labels != self._ignore_index, rows[:, -1].double()
        if trusted is None:
            check_label_range(labels[counted], self._num_classes)
        else:
            norms = norms.where(
                ~counted | ((labels >= 0) & (labels < self._num_classes)), torch.nan
            )
        return GlobalBatch(rows[:, :-1].contiguous(), norms, labels, counted)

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
        self, rows: Tensor, labels: Tensor, problem: str | None, sizes: Sequence[int] | None
    ) -> tuple[Tensor, Tensor, list[int]]:
        """All ranks' rows, labels and sizes. Labels travel as bytes: floats would round them."""
        if sizes is not None:
            if problem is not None:
                raise InputError(problem)
            self._capacity = max(sizes)
        while True:
            capacity = self._capacity
            integers = labels.new_full((1 + capacity,), _REFUSED if problem else len(rows))
            floats = rows.new_zeros((capacity, rows.shape[1]))
            if len(rows) <= capacity:
                integers[1 : 1 + len(rows)], floats[: len(rows)] = labels, rows
            split = integers.nbytes
            parcel = torch.cat([integers.view(torch.uint8), floats.flatten().view(torch.uint8)])
            parcels = all_gather(parcel, self._group)
            integers = parcels[:, :split].flatten().view(torch.int64).view(len(parcels), -1)
            found = integers[:, 0].tolist() if sizes is None else list(sizes)
            if _REFUSED in found:
                source = found.index(_REFUSED)
                raise InputError(f"On rank {source}: {gather_json(problem, self._group)[source]}")
            if max(found) <= capacity:
                break
            self._capacity = max(found)
        all_rows = [
            parcel[split:].view(rows.dtype).view(floats.shape)[:size]
            for parcel, size in zip((row.clone() for row in parcels), found, strict=True)
        ]
        all_labels = [row[1 : 1 + size] for row, size in zip(integers, found, strict=True)]
        return torch.cat(all_rows), torch.cat(all_labels), found


class _Joined(torch.autograd.Function):
    """Ties the gathered rows (direction, then norm) to this rank's own."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, gathered: Tensor, sizes: list[int], group: Group) -> Tensor:
        ctx.sizes, ctx.group = sizes, group
        return gathered.view_as(gathered)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        sizes, group = ctx.sizes, ctx.group
        # DDP will average over ranks, but the loss is already the mean over the global batch.
        gradient = (gradient * len(sizes)).contiguous()
        # Each rank has its own classes' share for a direction, but the whole gradient for a norm.
        gradient[:, -1] /= len(sizes)
        if len(set(sizes)) > 1:
            return all_reduce(gradient, group=group).split(sizes)[rank(group)], None, None, None
        own = gradient.new_empty((sizes[0], gradient.shape[1]))
        dist.reduce_scatter(own, list(gradient.split(sizes)), group=group)
        return own, None, None, None
