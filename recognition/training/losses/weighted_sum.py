"""The loss: a weighted sum of the head's and of any further terms.

A step's values are sums over its micro-batches, and DDP averages over the ranks. So each value here
is weighted such that this sum and mean give the step's mean. The head's values are global already.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recognition.distributed import all_reduce, rank, world_size
from recognition.head import PartialFC
from recognition.training.losses.term import Samples, Term


@dataclass(frozen=True, kw_only=True)
class MicroBatch:
    """This rank's labelled samples, and then its extra ones, which have the label -1."""

    images: Tensor  # uint8
    labels: Tensor
    indices: Tensor  # of the labelled samples, on the CPU
    originals: Tensor | None  # the images before augmentation, if a term takes them
    sizes: Sequence[int]  # every rank's number of labelled samples
    labelled_in_step: int
    extra_in_step: int
    step: int


@dataclass(frozen=True)
class Losses:
    head: PartialFC | None
    terms: Sequence[Term] = ()
    head_weight: float = 1.0

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Those of the terms that train."""
        return {
            f"({term.state_name}).{name}": parameter
            for term in self.terms
            for name, parameter in term.stateful.named_parameters()
            if parameter.requires_grad
        }

    def buffers(self) -> list[Tensor]:
        """All that a forward pass may change, and that a skipped step must undo."""
        modules = [term.stateful for term in self.terms]
        if self.head:
            modules.insert(0, self.head.margin)
        return [buffer for module in modules for buffer in module.buffers()]

    def shared_gradients(self) -> list[Tensor]:
        """Those of the terms' parameters, once they are averaged over the ranks as DDP would."""
        gradients = []
        for parameter in self.named_parameters().values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(all_reduce(parameter.grad).div_(world_size()))
        return gradients

    def __call__(
        self, batch: MicroBatch, embeddings: Tensor, begin: Callable[[str], None]
    ) -> dict[str, Tensor]:
        """The `loss`, and figures to log. `begin` is called with each term's name as it starts."""
        values: dict[str, Tensor] = {}
        if self.head is not None:
            begin("head")
            values = self._head_values(self.head, batch, embeddings)
        for term in self.terms:
            begin(term.name)
            mean = self._share_of(term, batch, embeddings)
            values["loss"] = values.get("loss", 0) + term.weight * mean
            values[f"loss_{term.name}"] = mean
        return values

    def _head_values(
        self, head: PartialFC, batch: MicroBatch, embeddings: Tensor
    ) -> dict[str, Tensor]:
        labelled = batch.sizes[rank()]
        loss = head(embeddings[:labelled], batch.labels[:labelled], batch_sizes=batch.sizes)
        found = {"loss": loss, **head.statistics}
        if self.terms:
            found["loss_head"] = loss
        share = sum(batch.sizes) / batch.labelled_in_step
        values = {name: share * value.double() for name, value in found.items()}
        values["loss"] = self.head_weight * values["loss"]
        return values

    def _share_of(self, term: Term, batch: MicroBatch, embeddings: Tensor) -> Tensor:
        labelled = batch.sizes[rank()]
        start, stop, in_step = labelled, labelled, 0
        if term.takes_labelled:
            start = 0
            in_step += batch.labelled_in_step
        if term.takes_extra:
            stop = len(batch.labels)
            in_step += batch.extra_in_step
        images = batch.originals if term.takes_originals else batch.images
        assert images is not None
        samples = Samples(
            images=images[start:stop],
            embeddings=embeddings[start:stop],
            labels=batch.labels[start:stop],
            indices=batch.indices[start:],
            step=batch.step,
            head=self.head,
        )
        return term(samples).double() * ((stop - start) * world_size() / in_step)
