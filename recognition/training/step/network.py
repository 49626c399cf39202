"""The backbone as a step runs it: under DDP, and compiled where that gives the same results."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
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


def spare_narrow_shortcuts(backbone: nn.Module) -> None:
    """Have strided 1×1 convolutions of few channels pick their pixels first, to the same effect.

    With AVX-512, oneDNN's backward pass for such a layer writes out of bounds in channels-last.
    """
    for layer in backbone.modules():
        if not isinstance(layer, nn.Conv2d) or layer.in_channels >= 16:
            continue
        if layer.kernel_size == (1, 1) and layer.padding == (0, 0) and layer.stride != (1, 1):
            layer.register_forward_pre_hook(partial(_pick_pixels, layer.stride))
            layer.stride = (1, 1)


def _pick_pixels(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :, :: stride[0], :: stride[1]]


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
