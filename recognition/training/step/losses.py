"""The loss: a weighted sum of named terms, of which the head is the first.

A step's values are sums over its micro-batches, and DDP averages over the ranks. So each value here
is weighted such that this sum and mean give the step's mean. The head's values are global already.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from recognition.distributed import all_reduce, rank, world_size
from recognition.head import PartialFC


@dataclass(frozen=True)
class MicroBatch:
    """This rank's labelled samples, and then its extra ones, which have the label -1."""

    images: Tensor  # uint8
    labels: Tensor
    sizes: Sequence[int]  # every rank's number of labelled samples
    labelled_in_step: int
    extra_in_step: int = 0
    originals: Tensor | None = None  # the images before augmentation, if a term takes them


@dataclass(frozen=True)
class LossTerm:
    """`mean(images, embeddings, labels)` is a mean over the samples of this rank that it takes."""

    name: str
    mean: Callable[[Tensor, Tensor, Tensor], Tensor]
    weight: float = 1.0
    takes_labelled: bool = True
    takes_extra: bool = False
    takes_originals: bool = False


@dataclass(frozen=True)
class Losses:
    head: PartialFC | None
    others: Sequence[LossTerm] = ()
    head_weight: float = 1.0
    trained: nn.Module = field(default_factory=nn.Module)  # a term that has parameters
    pairs: nn.Module = field(default_factory=nn.Module)  # the term that remembers recent faces

    def shared_gradients(self) -> list[Tensor]:
        """Those of `trained`, once they are averaged over the ranks as DDP would."""
        gradients = []
        for weight in (weight for weight in self.trained.parameters() if weight.requires_grad):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(all_reduce(weight.grad).div_(world_size()))
        return gradients

    def __call__(
        self, batch: MicroBatch, embeddings: Tensor, lap: Callable[[str], None]
    ) -> dict[str, Tensor]:
        """The `loss`, and figures to log. `lap` is called with each term's name when it is done."""
        labelled, values = batch.sizes[rank()], {}
        if self.head is not None:
            share = sum(batch.sizes) / batch.labelled_in_step
            loss = self.head(
                embeddings[:labelled], batch.labels[:labelled], batch_sizes=batch.sizes
            )
            found = {"loss": loss, **self.head.statistics}
            found |= {"loss_head": loss} if self.others else {}
            values = {name: share * value.double() for name, value in found.items()}
            values["loss"] = self.head_weight * values["loss"]
            lap("head")
        for term in self.others:
            rows = slice(
                0 if term.takes_labelled else labelled, None if term.takes_extra else labelled
            )
            in_step = (
                term.takes_labelled * batch.labelled_in_step
                + term.takes_extra * batch.extra_in_step
            )
            images = batch.originals if term.takes_originals else batch.images
            assert images is not None
            mean = term.mean(images[rows], embeddings[rows], batch.labels[rows]).double()
            mean = mean * (len(batch.labels[rows]) * world_size() / in_step)
            values |= {
                "loss": values.get("loss", 0) + term.weight * mean,
                f"loss_{term.name}": mean,
            }
            lap(term.name)
        return values
