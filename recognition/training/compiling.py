"""Compiling a network, where that repays its time and gives the same results."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from recognition.errors import is_out_of_memory
from recognition.files import cache_home

logger = logging.getLogger(__name__)
# The compiler saves passes over the activations. On a CPU core, it has won back its half a minute
# to a minute and a half after about a third of this many bytes of them.
_REPAYING_BYTES = 5e11


def repays_on_a_cpu(network: nn.Module, activation_bytes: float, steps: int) -> bool:
    """By arithmetic and not by a clock, so that each start of a run decides alike.

    Most of the gain is in PReLU's backward pass. Networks with ReLU were slower when compiled.
    """
    layers = network.modules()
    has_prelu = any(
        isinstance(layer, nn.PReLU) or getattr(layer, "has_prelu", False) for layer in layers
    )
    return has_prelu and activation_bytes * steps >= _REPAYING_BYTES


@contextmanager
def compiler_settings() -> Iterator[None]:
    """The fp32 ending's backward pass stays in fp32, and dropout draws as it does uncompiled."""
    from torch._functorch import config as autograd
    from torch._inductor import config as inductor

    with (
        autograd.patch(backward_pass_autocast="off"),  # type: ignore[attr-defined]
        # Reordering for memory also reorders the draws.
        inductor.patch(fallback_random=True, reorder_for_peak_memory=False),  # type: ignore[attr-defined]
    ):
        yield


def compiled_if_alike(
    network: nn.Module,
    try_pass: Callable[[Any, Tensor], list[Tensor]],
    images: Tensor,
    cuda_graphs: bool = False,
    name: str = "backbone",
) -> Any:
    """`try_pass` gives the embeddings and any gradient, and holds no collective.

    Rounding grows through a deep network. So the compiled one may differ from the plain one as
    much as a few grey levels in the images would make it.
    """
    logger.info(f"Compiling the {name}, which can take minutes. train.compile=false skips that.")
    _keep_between_starts()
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
    logger.warning(f"Compiling the {name} {problem}, so it runs uncompiled.")
    return network


def _keep_between_starts() -> None:
    """PyTorch's own choice is in /tmp, which a new container or a reboot loses."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        with suppress(OSError):
            (folder := cache_home() / "compiled").mkdir(parents=True, exist_ok=True)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
