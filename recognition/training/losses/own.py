"""A term of the loss that is the user's own class."""

import inspect
from typing import Any

from torch import Tensor, nn

from recognition.errors import InputError
from recognition.training.losses.term import Samples, Term

_OFFERED = ("step", "indices", "head")


class OwnTerm(Term):
    """It is called with images, embeddings and labels, and with any of `_OFFERED` that it names."""

    name, state_name, depends_on = "own", "loss", "loss.type"
    differs_by_rank = True

    def __init__(self, function: Any, type_name: str, weight: float) -> None:
        super().__init__(weight)
        self._function, self._type_name = function, type_name
        self._stateful = function if isinstance(function, nn.Module) else nn.Module()
        called = function.forward if isinstance(function, nn.Module) else function
        self._wanted = [name for name in _OFFERED if name in inspect.signature(called).parameters]

    @property
    def stateful(self) -> nn.Module:
        return self._stateful

    def forward(self, samples: Samples) -> Tensor:
        wanted = {name: getattr(samples, name) for name in self._wanted}
        if "indices" in wanted:
            wanted["indices"] = samples.indices.to(samples.labels.device, non_blocking=True)
        # Without a head the labels are not read, and zeros would pass for one person.
        labels = None if samples.head is None else samples.labels
        value = self._function(samples.images, samples.embeddings, labels, **wanted)
        if not isinstance(value, Tensor) or value.dim():
            raise InputError(
                f"loss: {self._type_name} must return a tensor with no dimensions. End it with "
                ".mean()."
            )
        return value
