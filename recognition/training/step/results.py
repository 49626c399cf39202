"""What a step leaves behind."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Evidence:
    """One micro-batch on this rank. It stays on the device, and is read only if a step is odd."""

    indices: Tensor  # the samples' positions in the training set
    embeddings: Tensor
    losses: Tensor | None  # the head's, for each sample
    terms: dict[str, Tensor]  # this rank's part of each term of the loss


@dataclass
class StepResult:
    """All but `seconds` and `evidence` is the same on every rank."""

    step: int  # counted from 1
    values: dict[str, float]  # empty if the step was skipped
    lr: float
    seconds: dict[str, float]
    unreadable: int
    stop_signal: int
    wants_save: bool = False
    has_failed: bool = False  # it was skipped, and not just to lower fp16's loss scale
    abandoned: bool = False  # a rank had no batch, so the step changed nothing and does not count
    evidence: list[Evidence] = field(default_factory=list, compare=False)

    @property
    def interrupts(self) -> bool:
        return bool(self.stop_signal) or self.abandoned
