"""The memory that a rank is expected to need, worked out before the centres are allocated."""

import copy
import ctypes
import logging
import math
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import sub
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor, nn

from recognition.backbones import Backbone
from recognition.config import HeadConfig
from recognition.errors import InputError
from recognition.head.kernels import Kernels
from recognition.terminal import amount
from recognition.training.step.trainer import StepSettings

logger = logging.getLogger(__name__)
_COMFORTABLE_SHARE = 0.75  # The rest is for what the estimate leaves out.
# As a layer runs backward, it holds about this many more tensors of the largest activation's size.
_TENSORS_AT_WORK = 2


@dataclass(frozen=True)
class Need:
    name: str
    size: float  # in bytes
    remedy: str


class Trace(NamedTuple):
    """The bytes that one image takes."""

    kept: int  # from the forward pass
    at_work: int  # beside those, during the backward pass


Tracer = Callable[[Backbone, torch.dtype], Trace]


def trace(backbone: Backbone, dtype: torch.dtype) -> Trace:
    return trace_in_place(copy.deepcopy(backbone).train(), dtype)


def trace_in_place(backbone: Backbone, dtype: torch.dtype) -> Trace:
    """It changes BatchNorm's statistics."""
    # The difference between two batch sizes leaves out what does not grow with the batch.
    fewer, more = (_saved_for_backward(backbone, samples, dtype) for samples in (2, 3))
    largest_tensor, largest_block = (
        max(map(sub, after, before), default=0) for after, before in zip(more, fewer, strict=True)
    )
    kept = sum(more[0]) - sum(fewer[0])
    return Trace(kept, _TENSORS_AT_WORK * largest_tensor + largest_block)


def trained_bytes(backbone: Backbone) -> int:
    return sum(weight.nbytes for weight in backbone.parameters() if weight.requires_grad)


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
    micro_batch = math.ceil(settings.batch_size / settings.accumulate)
    tile = min(sampled, Kernels(device).tile_rows(micro_batch))
    scratch = 4 * (2 * tile * micro_batch + 2 * tile * embedding_dim)
    more_ranks = "use more devices, or lower backbone.embedding_dim"
    for_state = "set head.state_dtype=bf16" if head.state_dtype == "fp32" else more_ranks
    return [
        Need("centres", 4 * values, more_ranks),
        Need("their optimizer state", state_bytes * values, for_state),
        Need("logits", logits + scratch, "lower head.logit_budget_mb or head.sample_rate"),
    ]


def backbone_needs(
    backbone: Backbone,
    settings: StepSettings,
    copies: float,
    ranks: int = 1,
    tracer: Tracer = trace,
) -> list[Need]:
    """`copies` of the trained weights are kept beside them and their gradients."""
    weights = sum(parameter.nbytes for parameter in backbone.parameters())
    weights += round((1 + copies) * trained_bytes(backbone))
    batches = settings.batch_size, settings.extra_batch_size
    images = sum(math.ceil(size / ranks / settings.accumulate) for size in batches)
    of_an_image = tracer(backbone, settings.dtype)
    remedy = "raise train.accumulate, or set backbone.activation_checkpointing=true"
    return [
        Need("backbone", weights, "choose a smaller backbone"),
        Need("activations", images * of_an_image.kept, remedy),
        Need("backward pass", images * of_an_image.at_work, remedy),
    ]


def settled_needs(
    backbone: Backbone, estimate: Callable[[], list[Need]], limit: float, may_recompute: bool
) -> list[Need]:
    """Have the backbone recompute its activations only if they would not fit otherwise."""
    needs = estimate()
    is_tight = _total(needs) > _COMFORTABLE_SHARE * limit
    if is_tight and may_recompute and not backbone.activation_checkpointing:
        backbone.activation_checkpointing = True
        if _total(fewer := estimate()) < _total(needs):  # Not every backbone can.
            return fewer
        backbone.activation_checkpointing = False
    return needs


def _total(needs: list[Need]) -> float:
    return sum(need.size for need in needs)


def make_fit(
    backbone: Backbone,
    estimate: Callable[[], list[Need]],
    device: torch.device,
    may_recompute: bool,
) -> dict[str, float]:
    """Refuse a run that cannot fit. Returns the bytes of each need."""
    limit = capacity(device)
    needs = settled_needs(backbone, estimate, limit, may_recompute)
    total = _total(needs)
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


def _saved_for_backward(
    backbone: Backbone, samples: int, dtype: torch.dtype
) -> tuple[list[int], list[int]]:
    """The bytes of each kept tensor, and of each block that the backward pass would recompute."""
    of_blocks: list[int] = []

    def run_blocks(blocks: Iterable[nn.Module], features: Tensor) -> Tensor:
        for block in blocks:
            with _noting_saved() as sizes:
                block(features)
            of_blocks.append(sum(sizes))
            features = type(backbone).run_blocks(backbone, [block], features)
        return features

    device, size = next(backbone.parameters()).device, backbone.image_size
    if backbone.activation_checkpointing:
        vars(backbone)["run_blocks"] = run_blocks
    try:
        with _noting_saved() as kept, torch.autocast(device.type, dtype, dtype != torch.float32):
            backbone(torch.zeros(samples, 3, size, size, device=device))
    finally:
        vars(backbone).pop("run_blocks", None)
    return kept, of_blocks


@contextmanager
def _noting_saved() -> Iterator[list[int]]:
    """The bytes of each storage that autograd saves. A plan's have no address to tell them by."""
    sizes: list[int] = []
    seen: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> None:
        if id(storage := tensor.untyped_storage()) not in seen:
            seen[id(storage)] = storage
            sizes.append(storage.nbytes())

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)):
        yield sizes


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
