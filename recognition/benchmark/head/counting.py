"""Counts what a GPU would be asked to do, from the operators that PyTorch dispatches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
        return on_device[0] and any(own.dtype == torch.bool for own in tensors_in(args[1]))
    return name in _WAITING and any(on_device)


def tensors_in(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def bytes_of(tensors: Sequence[Tensor]) -> int:
    """Without the repetitions of an expanded tensor."""
    return sum(
        own.element_size()
        * torch.Size(
            n if step else min(n, 1) for n, step in zip(own.shape, own.stride(), strict=True)
        ).numel()
        for own in tensors
    )


def _kernels_for(name: str, args: Sequence[Any]) -> int:
    """A multi-tensor operator launches for each tensor, unless its lists are laid out alike."""
    lists = [own for own in args if isinstance(own, list | tuple) and tensors_in(own)]
    if not name.startswith("_foreach"):
        return 1
    layouts = {tuple((own.dtype, own.shape, own.stride()) for own in tensors) for tensors in lists}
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
