"""The memory that a rank is expected to need, worked out before the centres are allocated."""

import copy
import ctypes
import logging
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from recognition.backbones import Backbone
from recognition.config import HeadConfig
from recognition.errors import InputError
from recognition.head.kernels import Kernels
from recognition.terminal import amount
from recognition.training.step.trainer import StepSettings

logger = logging.getLogger(__name__)
_COMFORTABLE_SHARE = 0.75  # The rest is for what the estimate leaves out.


@dataclass(frozen=True)
class Need:
    name: str
    size: float  # in bytes
    remedy: str


def head_needs(
    head: HeadConfig,
    rows: int,
    embedding_dim: int,
    state_bytes: int,
    product_bytes: int,
    settings: StepSettings,
    device: torch.device,
) -> list[Need]:
    """`rows` are this rank's centres. The bytes are those of one number's state, and of a logit."""
    values, sampled = rows * embedding_dim, rows * head.sample_rate
    logits = min(sampled * settings.batch_size * product_bytes, head.logit_budget_mb * 2**20)
    micro_batch = sum(settings.micro_batch_sizes()[0])
    tile = min(sampled, Kernels(device).tile_rows(micro_batch))
    scratch = 4 * (2 * tile * micro_batch + 2 * tile * embedding_dim)
    more_ranks = "use more devices, or lower backbone.embedding_dim"
    for_state = "set head.state_dtype=bf16" if head.state_dtype == "fp32" else more_ranks
    return [
        Need("centres", 4 * values, more_ranks),
        Need("their optimizer state", state_bytes * values, for_state),
        Need("logits", logits + scratch, "lower head.logit_budget_mb or head.sample_rate"),
    ]


def backbone_needs(backbone: Backbone, settings: StepSettings, moments: int) -> list[Need]:
    weights = sum(parameter.nbytes for parameter in backbone.parameters())
    # The difference between two batch sizes leaves out what does not grow with the batch.
    trial = copy.deepcopy(backbone).train()
    per_sample = _saved_for_backward(trial, 3, settings) - _saved_for_backward(trial, 2, settings)
    return [
        Need("backbone", (2 + moments) * weights, "choose a smaller backbone"),
        Need(
            "activations",
            per_sample * sum(settings.micro_batch_sizes(extra)[0][0] for extra in (False, True)),
            "raise train.accumulate, or set backbone.activation_checkpointing=true",
        ),
    ]


def make_fit(
    backbone: Backbone,
    estimate: Callable[[], list[Need]],
    device: torch.device,
    may_recompute: bool,
) -> dict[str, float]:
    """Recompute activations only if they would not fit otherwise. Refuse what still does not.

    Returns the bytes of each need.
    """
    needs, limit = estimate(), capacity(device)
    is_tight = sum(need.size for need in needs) > _COMFORTABLE_SHARE * limit
    if is_tight and may_recompute and not backbone.activation_checkpointing:
        backbone.activation_checkpointing = True
        fewer = estimate()
        backbone.activation_checkpointing, needs = fewer != needs, fewer  # Not every backbone can.
    total = sum(need.size for need in needs)
    parts = ", ".join(f"{need.name} {amount(need.size)}" for need in needs)
    summary = f"{amount(total)} a rank ({parts})"
    if total > limit:
        largest = sorted(needs, key=lambda need: -need.size)
        remedies = dict.fromkeys(need.remedy for need in largest if need.size > total / 10)
        raise InputError(
            f"This run needs about {summary}, but a rank has {amount(limit)} on {device}. "
            f"To make it fit, {'; or '.join(remedies)}."
        )
    logger.info(f"Expected memory, besides PyTorch's own: {summary}.")
    return {need.name: need.size for need in needs}


def keep_freed_memory() -> None:
    """Stop glibc from returning a step's activations to the system, only to fault them in again."""
    trim_threshold, mmap_threshold = -1, -3
    with suppress(OSError, AttributeError):
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(mmap_threshold, 2**25)
        mallopt(trim_threshold, 2**31 - 1)


def _saved_for_backward(backbone: Backbone, samples: int, settings: StepSettings) -> int:
    kept: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        kept[tensor.untyped_storage().data_ptr()] = tensor.detach()

    device, size = next(backbone.parameters()).device, backbone.image_size
    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)),
        torch.autocast(device.type, settings.dtype, enabled=settings.dtype != torch.float32),
    ):
        backbone(torch.zeros(samples, 3, size, size, device=device))
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def capacity(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's own limit.
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits) / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def spare_host_memory() -> float:
    """How much more this rank could take now."""
    used, ranks = psutil.Process().memory_info(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    limits = [psutil.virtual_memory().available / ranks, capacity(torch.device("cpu")) - used.rss]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(
        limits + ([] if address_space == resource.RLIM_INFINITY else [address_space - used.vms])
    )
