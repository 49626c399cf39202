"""What a term of the loss is given, and what it must offer."""

from dataclasses import dataclass

from torch import Tensor, nn

from recognition.head import PartialFC


@dataclass(frozen=True)
class Samples:
    """Those of this rank's micro-batch that a term takes."""

    images: Tensor  # uint8
    embeddings: Tensor
    labels: Tensor  # -1 for an extra image
    indices: Tensor  # the positions in the training set of the labelled ones, on the CPU
    step: int  # the number of steps that are done
    head: PartialFC | None


class Term(nn.Module):
    """`forward(samples)` gives the mean loss of the samples. Checkpoints hold its `state_dict`."""

    name: str  # in the log, as train/loss_NAME
    state_name: str  # in a checkpoint
    # With continue_from, its state starts afresh if this setting changes.
    depends_on: str
    takes_labelled = True
    takes_extra = False  # the images of a second set, which follow the labelled ones
    takes_originals = False  # the images as they were before the built-in augmentation
    differs_by_rank = False  # whether each rank's state must be saved

    def __init__(self, weight: float) -> None:
        super().__init__()
        self.weight = weight

    @property
    def stateful(self) -> nn.Module:
        """The module whose parameters train, and whose state is saved."""
        return self
