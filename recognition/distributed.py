"""Ranks and devices: process groups, shards, seeds, and collectives that work in one process too.

Everywhere, `group=None` means the default process group, or one process where there is none.
"""

import errno
import hashlib
import json
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from recognition.errors import KINDS, InputError, PassingError, explanation, kind_of

logger = logging.getLogger(__name__)
_OLDEST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version
_PASSING_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)  # as a network file system gives
Group: TypeAlias = dist.ProcessGroup | None
_stores: list[dist.Store] = []  # that of `process_group`, while it lasts
_last_barrier: list[dist.Work] = []
_wait_timers: list[Callable[[], AbstractContextManager[None]]] = []
# The forms that take lists copy each rank's part. PyTorch has renamed those that do not.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class Shard:
    """The items start, start + 1, ..., stop - 1."""

    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


def balanced_shard(total: int, parts: int, part: int) -> Shard:
    """One of `parts` contiguous ranges whose sizes differ by at most one, the longer ones first."""
    size, longer = divmod(total, parts)
    start = part * size + min(part, longer)
    return Shard(start, start + size + (part < longer))


def rank(group: Group = None) -> int:
    return dist.get_rank(group) if dist.is_initialized() else 0


def world_size(group: Group = None) -> int:
    return dist.get_world_size(group) if dist.is_initialized() else 1


def collective_device(group: Group = None) -> torch.device:
    """Where a tensor must live to travel over this group."""
    if dist.is_initialized() and "gloo" not in dist.get_backend(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@contextmanager
def timing_waits(timer: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Within the block, each collective of the default group runs inside a `timer()`."""
    _wait_timers.append(timer)
    try:
        yield
    finally:
        _wait_timers.pop()


def _waiting(group: Group) -> AbstractContextManager[None]:
    return _wait_timers[-1]() if _wait_timers and group is None else nullcontext()


def all_reduce(tensor: Tensor, op: Literal["sum", "max"] = "sum", group: Group = None) -> Tensor:
    """Reduce in place, and return the tensor."""
    if world_size(group) > 1:
        with _waiting(group):
            dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, group)
    return tensor


def all_gather(tensor: Tensor, group: Group = None) -> Tensor:
    """Stack tensors of one shape from all ranks: (...) in, (ranks, ...) out."""
    if world_size(group) == 1:
        return tensor.unsqueeze(0)
    gathered = tensor.new_empty((world_size(group), *tensor.shape))
    with _waiting(group):
        _all_gather(gathered.view(-1), tensor.contiguous().view(-1), group)
    return gathered


def reduce_scatter(tensor: Tensor, group: Group = None) -> Tensor:
    """Sum over the ranks, and give each its equal share of the rows."""
    share = tensor.new_empty((len(tensor) // world_size(group), *tensor.shape[1:]))
    with _waiting(group):
        _reduce_scatter(share, tensor.contiguous(), group=group)
    return share


def broadcast_from_first(tensors: Iterable[Tensor]) -> None:
    """Give every rank rank 0's values, in place."""
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def gather_rows(tensor: Tensor, group: Group = None) -> list[Tensor]:
    """Every rank's tensor, where the first dimension may differ between ranks."""
    if world_size(group) == 1:
        return [tensor]
    device = collective_device(group)
    counts = all_gather(torch.tensor([len(tensor)], device=device), group).flatten().tolist()
    padded = tensor.new_zeros((max(1, *counts), *tensor.shape[1:]), device=device)
    padded[: len(tensor)] = tensor
    gathered = all_gather(padded, group).to(tensor.device)
    return [rows[:count] for rows, count in zip(gathered, counts, strict=True)]


def gather_json(value: Any, group: Group = None) -> list[Any]:
    """Every rank's value. It travels as JSON, so that nothing is unpickled."""
    encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    return [json.loads(rows.numpy().tobytes()) for rows in gather_rows(encoded, group)]


def barrier(group: Group = None) -> None:
    all_reduce(torch.zeros(1, device=collective_device(group)), group=group).item()


@contextmanager
def failing_together(group: Group = None) -> Iterator[None]:
    """Raise on every rank if the block raises an InputError or OSError on any of them.

    All ranks enter the block, and it must hold no collective. Its end is a barrier.
    """
    failure: Exception | None = None
    try:
        yield
    except (InputError, OSError) as error:
        failure = error
    kind = PassingError if getattr(failure, "errno", 0) in _PASSING_ERRNOS else kind_of(failure)
    own = None if failure is None else [explanation(failure), KINDS.index(kind)]
    for found in gather_json(own, group):
        if found is not None:
            raise KINDS[found[1]](found[0]) from failure


def driver_problem() -> str | None:
    """Why PyTorch cannot use the GPUs that it sees, if it cannot."""
    if not torch.cuda.device_count():
        return None
    if torch.cuda.is_available():
        return _architecture_problem()
    cuda = torch.version.cuda or "?"
    driver = _OLDEST_DRIVERS.get(cuda.partition(".")[0])
    needed = f"NVIDIA driver {driver} or newer" if driver else "a driver for that version"
    return (
        f"This host has {torch.cuda.device_count()} GPU(s), but PyTorch cannot use them. It is "
        f"built for CUDA {cuda}, which needs {needed}; `nvidia-smi` shows yours. Update the "
        "driver, or install a PyTorch that is built for an older CUDA."
    )


def _architecture_problem() -> str | None:
    """PyTorch calls a GPU available though it has no code for it. The first kernel then fails."""
    built = [int(number) for number in re.findall(r"sm_(\d+)", str(torch.cuda.get_arch_list()))]
    index = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor >= min(built, default=0):  # A build for ROCm lists none.
        return None
    return (
        f"This host's {torch.cuda.get_device_name(index)} is sm_{major}{minor}, but this PyTorch "
        f"needs sm_{min(built)} or later. Install one built for an older CUDA, such as 12.6."
    )


def choose_device(name: str = "auto", *, for_training: bool = False) -> torch.device:
    """This process's device, for `name` "auto", "cpu" or "cuda"."""
    if name == "cpu":
        return torch.device("cpu")
    if problem := driver_problem():
        if for_training or name == "cuda":
            setting = "train.device=cpu" if for_training else "--device cpu"
            raise InputError(f"{problem} To use the CPU, give {setting}.")
        logger.warning(f"{problem} Until then, the CPU is used.")
        return torch.device("cpu")
    if name == "auto" and not torch.cuda.is_available():
        if torch.backends.mps.is_available():
            logger.warning("Apple's GPU is not supported, so the CPU is used.")
        return torch.device("cpu")
    wanted = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if wanted > torch.cuda.device_count():
        raise InputError(
            f"{wanted} process(es) on this host need a GPU each, but PyTorch sees "
            f"{torch.cuda.device_count()}. Lower --nproc-per-node, or choose the device cpu."
        )
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


@contextmanager
def process_group(device: torch.device, timeout_seconds: float = 1800) -> Iterator[None]:
    """Join torchrun's processes, if this is one of several: gloo for CPU tensors, NCCL for GPUs."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    timeout = timedelta(seconds=timeout_seconds)
    store, own_rank, size = next(dist.rendezvous("env://", timeout=timeout))
    _stores[:] = [dist.PrefixStore(_name_this_attempt(store, own_rank, size, timeout), store)]
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=_stores[0],
        rank=own_rank,
        world_size=size,
        timeout=timeout,
    )
    yield
    _close_process_group()  # Not after an error: it can wait for ranks that are gone.


def _close_process_group() -> None:
    # A gloo thread that frees a tensor as Python exits aborts it. A barrier holds the collectives
    # that those threads have not yet let go of, so none is freed by them for as long as we keep it.
    options = dist.BarrierOptions()
    options.device = torch.device("cpu")  # In a GPU job, `dist.barrier` would go to NCCL.
    assert dist.group.WORLD is not None
    _last_barrier[:] = [dist.group.WORLD.barrier(options)]
    _last_barrier[0].wait()
    dist.destroy_process_group()
    _stores.clear()


def exit_if_group_is_open(status: int) -> None:
    """For after an error. An orderly exit can wait for ranks that are gone, or be aborted."""
    if dist.is_initialized():
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def _name_this_attempt(store: dist.Store, own_rank: int, size: int, timeout: timedelta) -> str:
    """A new name that all ranks agree on, in a store that may hold keys of dead workers.

    torchrun's count of restarts will not do: a host that was replaced counts from 0 again.
    """
    token = os.urandom(8).hex()
    if own_rank > 0:
        store.set(f"asking/{own_rank}", token)
        name = store.get(f"answer/{token}").decode()
        store.set(f"{name}/joined/{own_rank}", "yes")
        return name
    absent, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
    while absent := [other for other in absent if not store.check([f"{token}/joined/{other}"])]:
        if time.monotonic() > deadline:
            raise PassingError(f"Rank {absent[0]} did not join in {timeout}. Check its host's log.")
        for other in absent:
            if store.check([f"asking/{other}"]):
                store.set(f"answer/{store.get(f'asking/{other}').decode()}", token)
        time.sleep(0.02)
    return token


def is_first_to(action: str) -> bool:
    """True for the first rank that asks, and for any that cannot tell. It is no collective."""
    try:
        return not _stores or _stores[0].add(action, 1) == 1
    except RuntimeError:
        return True


def derive_seed(seed: int, purpose: str, *indices: int) -> int:
    """A 63-bit seed that is the same on every machine and unrelated for other arguments."""
    text = "/".join([str(int(seed)), purpose, *(str(int(index)) for index in indices)])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


class Readback:
    """A small tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._arrived = tensor.to("cpu", non_blocking=True), None
        if not tensor.is_cpu:
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(tensor.device))

    def tolist(self) -> list[Any]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy.tolist()
