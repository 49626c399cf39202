"""Reading an architecture's numbers off its weights."""

import math
from collections.abc import Mapping

from torch import Tensor


def count_children(weights: Mapping[str, Tensor], prefix: str) -> int:
    names = (name.removeprefix(prefix) for name in weights if name.startswith(prefix))
    return len({name.partition(".")[0] for name in names})


def image_size_of(projection: Tensor, channels: int) -> int:
    """For a linear layer over a square map that is a sixteenth as wide as the image."""
    return 16 * math.isqrt(projection.shape[1] // channels)
