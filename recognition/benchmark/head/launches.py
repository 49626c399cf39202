"""What a step of the head asks of one GPU among several, counted on tensors without values."""

from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from recognition import distributed
from recognition.benchmark.head.timing import Case
from recognition.benchmark.measure import Row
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
_FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "lift_fresh"),
}
# These give the host a value, or have a result whose shape depends on values.
_WAITING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "masked_select", "nonzero"),
    *("_unique2", "unique_dim", "unique_consecutive", "bincount"),
}
_GATHERS = ("index", "index_select", "gather")
_SCATTERS = ("index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_")


def measure_launches(
    cases: Sequence[tuple[int, float, int]] | None, ranks: int, dim: int, margin: str
) -> Iterator[list[Row]]:
    """Forward, backward and SGD on rank 0, with fp16 products."""
    check_range("--ranks", ranks, at_least=1, at_most=4096)
    check_range("--dim", dim, at_least=1)
    if dist.is_initialized():
        raise InputError("Run `launches` without torchrun, and give --ranks.")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        # Its collectives do nothing, and the meta device has no random numbers.
        with mock.patch.multiple(
            partial_fc,
            initial_centers=lambda rows, width, *_: torch.empty(len(rows), width, device=_META),
            seeded_generator=mock.Mock(return_value=None),
        ):
            yield [_count(Case(*shape, dim), ranks, margin) for shape in cases or _CASES]
    finally:
        dist.destroy_process_group()


def _count(case: Case, ranks: int, margin: str) -> Row:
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
    return {
        "case": str(case),
        "ranks": ranks,
        "launches": len(counter.launches),
        "waits": len(counter.waits),
        "collectives": counter.collectives,
        "bytes": counter.bytes,
    }


def _kernel_traffic(name: str, programs: int, tensors: list[Tensor]) -> int:
    passes = _ROW_PASSES.get(name, [])
    of_rows = sum(
        n * programs * tensor[0].nbytes for n, tensor in zip(passes, tensors, strict=False)
    )
    again = [tensors[_WRITTEN_IN_PLACE[name]]] if name in _WRITTEN_IN_PLACE else []
    return of_rows + bytes_of(tensors[len(passes) :] + again)


class Counter(TorchDispatchMode):
    """Every operator is a launch, but for views, empty allocations and collectives.

    `bytes` has each operand read once and each result written once. A gather or a scatter counts
    the rows that it touches.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[str] = []
        self.waits: list[str] = []
        self.collectives = self.bytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if makes_host_wait(name, args, kwargs):
            self.waits.append(name)
        result = func(*args, **kwargs)
        operands, results = tensors_in((args, kwargs)), tensors_in(result)
        if func.namespace == "c10d":
            self.collectives += 1
        elif not (func.is_view or name in _FREE) and (operands or results):
            self.launches += [name] * _kernels_for(name, args)
            self.bytes += _traffic(name, tensors_in(args), results)
        return result


def makes_host_wait(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the operator would wait until a GPU has finished all that is queued."""
    operands = tensors_in(args)
    on_device = [not operand.is_cpu for operand in operands]
    if name == "_to_copy" and kwargs.get("device") is not None:
        return on_device[0] == (kwargs["device"].type == "cpu") and not kwargs.get("non_blocking")
    if name == "copy_":
        return on_device[0] != on_device[1] and not any(args[2:])
    if name.startswith(("index", "_index_put")) and isinstance(args[1], list | tuple):
        return on_device[0] and any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in _WAITING and any(on_device)


def tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def bytes_of(tensors: Sequence[Tensor]) -> int:
    """Without the repetitions of an expanded tensor."""
    return sum(
        tensor.element_size()
        * torch.Size(
            n if step else min(n, 1) for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        ).numel()
        for tensor in tensors
    )


def _kernels_for(name: str, args: Sequence[Any]) -> int:
    """A multi-tensor operator launches for each tensor, unless its lists are laid out alike."""
    if not name.startswith("_foreach"):
        return 1
    lists = [found for found in args if isinstance(found, list | tuple) and tensors_in(found)]
    layouts = {
        tuple((tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors)
        for tensors in lists
    }
    return 1 if len(layouts) == 1 else len(lists[0])


def _traffic(name: str, operands: list[Tensor], results: list[Tensor]) -> int:
    if name in _GATHERS:
        return 2 * bytes_of(results) + bytes_of(operands[1:])
    if name.startswith(_SCATTERS):
        return 2 * bytes_of(operands[1:])
    if name in ("copy_", "fill_", "zero_"):
        return bytes_of(operands)
    if name.startswith("new_") or name.endswith("_like"):
        return bytes_of(results)
    return bytes_of(operands + results)
