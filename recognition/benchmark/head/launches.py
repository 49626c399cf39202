"""What a step of the head asks of one GPU among several, counted on tensors without values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from recognition import distributed
from recognition.benchmark.head.counting import Counter, bytes_of, tensors_in
from recognition.benchmark.head.timing import Case
from recognition.errors import InputError, check_range, import_extra
from recognition.head import ArcFace, CenterSGD, CosFace, PartialFC, partial_fc

_CASES = [(93_431, 1.0, 1024), (2_000_000, 0.2, 1024)]
_META = torch.device("meta")
# How often a kernel passes over its first arguments, where that is not once over all of each. The
# count is in rows: one for each program.
_ROW_PASSES = {
    "unit_rows_kernel": [1],
    "targets_kernel": [1],
    "add_samples_kernel": [2],
    "sgd_kernel": [2, 2],
}
_WRITTEN_IN_PLACE = {"rescale_kernel": 4}


@dataclass(frozen=True)
class LaunchCounts:
    case: str
    ranks: int
    launches: int
    waits: int
    collectives: int
    bytes: int


def measure_launches(
    cases: Sequence[tuple[int, float, int]] | None, ranks: int, dim: int, margin: str
) -> Iterator[list[LaunchCounts]]:
    """Forward, backward and SGD on rank 0, with fp16 products."""
    check_range("--ranks", ranks, at_least=1, at_most=4096)
    check_range("--dim", dim, at_least=1)
    if dist.is_initialized():
        raise InputError("Run `launches` without torchrun, and give --ranks.")
    with _one_rank_of(ranks):
        yield [_count(Case(*shape, dim), ranks, margin) for shape in cases or _CASES]


def _count(case: Case, ranks: int, margin: str) -> LaunchCounts:
    if case.batch_size % ranks:
        raise InputError(f"--case: make the batch a multiple of the {ranks} ranks.")
    if round(case.sample_rate * case.classes / ranks) < case.batch_size and case.sample_rate < 1:
        raise InputError(
            "--case: a rank samples fewer classes than the batch has samples. The step then waits "
            "once for their number, which cannot be known here. Raise the rate."
        )
    head = PartialFC(
        case.width,
        case.classes,
        margin={"arcface": ArcFace, "cosface": CosFace}[margin](),
        sample_rate=case.sample_rate,
        device=_META,
        product_dtype=torch.float16,
    )
    optimizer, size = CenterSGD(head, lr=0.1), case.batch_size // ranks
    kernels = import_extra("recognition.head.kernels.gpu", "benchmark").TritonKernels(_META)

    def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **_: object) -> None:
        counter.launches.append(kernel.__name__)
        counter.bytes += _kernel_traffic(kernel.__name__, grid[0], tensors_in(arguments))

    def collective(*_: object, **__: object) -> None:
        counter.collectives += 1

    def multiply(left: Tensor, right: Tensor, **_: object) -> Tensor:
        product = torch.empty(len(left), right.shape[1], device=_META)
        counter.launches.append("mm")
        counter.bytes += bytes_of([left, right, product])
        return product

    # Older releases of PyTorch cannot run this product, or these collectives, on the meta device.
    kernels.launch, kernels.multiply = launch, multiply
    for _ in range(2):  # The first step also allocates.
        embeddings = torch.empty(size, case.width, device=_META, requires_grad=True)
        labels = torch.empty(size, dtype=torch.int64, device=_META)
        with (
            mock.patch.object(partial_fc, "choose_kernels", return_value=kernels),
            mock.patch.multiple(distributed, _all_gather=collective, _reduce_scatter=collective),
            Counter() as counter,
        ):
            head(embeddings, labels, batch_sizes=[size] * ranks).backward()
            optimizer.step()
    counts = len(counter.launches), len(counter.waits), counter.collectives, counter.bytes
    return LaunchCounts(str(case), ranks, *counts)


def _kernel_traffic(name: str, programs: int, tensors: list[Tensor]) -> int:
    passes = _ROW_PASSES.get(name, [])
    of_rows = sum(n * programs * own[0].nbytes for n, own in zip(passes, tensors, strict=False))
    again = [tensors[_WRITTEN_IN_PLACE[name]]] if name in _WRITTEN_IN_PLACE else []
    return of_rows + bytes_of(tensors[len(passes) :] + again)


@contextmanager
def _one_rank_of(ranks: int) -> Iterator[None]:
    """Collectives that do nothing, and what the meta device lacks of a GPU."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        with (
            mock.patch.object(partial_fc, "initial_centers", _shape_of_centers),
            mock.patch.object(partial_fc, "seeded_generator", return_value=None),
        ):
            yield
    finally:
        dist.destroy_process_group()


def _shape_of_centers(rows: Sequence[int], width: int, *_: object) -> Tensor:
    return torch.empty(len(rows), width, device=_META)
