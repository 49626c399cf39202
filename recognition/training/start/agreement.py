"""Whether faces bear out a guess that the classes of two sets are the same people."""

import torch
from torch import Tensor

PROBED_CLASSES = 64
# By chance, one class is nearest to its own match, and this many less than once in 1,000 times.
FEWEST_HITS = 6


def faces_agree(nearest: Tensor, share: float) -> bool:
    """Probed class i is guessed to be match i, and lies nearest to match `nearest[i]`."""
    hits = int((nearest.cpu() == torch.arange(len(nearest))).sum())
    return hits >= max(FEWEST_HITS, share * len(nearest))
