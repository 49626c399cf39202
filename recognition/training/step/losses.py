"""The loss: a weighted sum of named terms, of which the head is the first.

DDP averages the ranks' gradients. So each value here is made such that its mean over the ranks is
the global batch's. The head's values are global already.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from recognition.distributed import rank
from recognition.head import PartialFC


@dataclass(frozen=True)
class LossTerm:
    """`mean(images, embeddings, labels)` is a mean over this rank's samples. Images are uint8."""

    name: str
    mean: Callable[[Tensor, Tensor, Tensor], Tensor]
    weight: float = 1.0


@dataclass(frozen=True)
class Losses:
    head: PartialFC
    others: Sequence[LossTerm] = ()

    def __call__(
        self, images: Tensor, embeddings: Tensor, labels: Tensor, sizes: Sequence[int]
    ) -> dict[str, Tensor]:
        """The `loss`, and figures to log. `sizes` has every rank's number of samples."""
        loss = self.head(embeddings, labels, batch_sizes=sizes)
        values = {"loss": loss, **self.head.statistics} | (
            {"loss_head": loss} if self.others else {}
        )
        for term in self.others:
            own = term.mean(images, embeddings, labels) * (sizes[rank()] * len(sizes) / sum(sizes))
            values |= {"loss": values["loss"] + term.weight * own, f"loss_{term.name}": own}
        return values
