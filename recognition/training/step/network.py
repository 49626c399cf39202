"""The backbone as a step runs it: under DDP, and compiled where that gives the same results."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from recognition.errors import is_out_of_memory

logger = logging.getLogger(__name__)


def under_ddp(backbone: nn.Module, device: torch.device) -> DistributedDataParallel:
    # BatchNorm statistics stay per rank. PyTorch has renamed the argument that says so.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    return DistributedDataParallel(
        backbone,
        [device] if device.type == "cuda" else None,
        gradient_as_bucket_view=True,
        **options,
    )


@contextmanager
def compiler_settings() -> Iterator[None]:
    """The fp32 ending's backward pass stays in fp32, and dropout draws as it does uncompiled."""
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    with (
        autograd.patch(backward_pass_autocast="off"),  # type: ignore[attr-defined]
        inductor.patch(fallback_random=True),  # type: ignore[attr-defined]
    ):
        yield


def compiled_if_alike(
    network: nn.Module,
    try_pass: Callable[[Any, Tensor], list[Tensor]],
    images: Tensor,
    cuda_graphs: bool,
) -> Any:
    """`try_pass` gives the embeddings and the gradient, and holds no collective.

    Rounding grows through a deep network. So the compiled one may differ from the plain one as
    much as a few grey levels in the images would make it.
    """
    expected, nudged = try_pass(network, images), try_pass(network, images ^ 1)
    try:
        compiled = torch.compile(network, mode="reduce-overhead" if cuda_graphs else None)
        found = try_pass(compiled, images)
    except Exception as error:  # Whatever a compiler, or the lack of one, raises.
        if is_out_of_memory(error):
            raise
        problem = f"failed ({' '.join(str(error).split())[:300]})"
    else:
        if all(
            (result - plain).norm() <= 3 * (other - plain).norm() + 0.02 * plain.norm()
            for result, plain, other in zip(found, expected, nudged, strict=True)
            if plain.isfinite().all()
        ):
            return compiled
        problem = "changed its results"
    logger.warning(f"Compiling the backbone {problem}, so it runs uncompiled.")
    return network
