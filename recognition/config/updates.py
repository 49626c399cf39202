"""The settings of the optimizers, and of the learning rate's schedule."""

from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import MISSING

from recognition.backbones.user_code import check_class_name
from recognition.config.checks import HUGE, check_keys
from recognition.errors import InputError, check_choice, check_range


@dataclass(frozen=True)
class OptimizerConfig:
    name: str = MISSING
    """`optimizer=` sets it."""
    lr: float = MISSING
    """The peak learning rate."""
    weight_decay: float = MISSING
    """The weight decay."""
    decay_vectors: bool = True
    """If it is false, biases, norm layers and PReLU slopes get no weight decay."""
    lr_factors: dict[str, Any] = field(default_factory=dict)
    """Factors on the learning rate of single layers, as in `optimizer.lr_factors.layer1=0.5`. Name
    the layers as in `train.frozen`."""
    type: str | None = None
    """Any `torch.optim.Optimizer` class, to train the backbone with. The head keeps the optimizer
    that `optimizer=` chooses."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Further arguments for the class in `optimizer.type`. You can also write each one as
    `optimizer.KEY`."""

    def __post_init__(self) -> None:
        check_keys("optimizer", self, "lr", "weight_decay", at_least=0, at_most=HUGE)
        for pattern, factor in self.lr_factors.items():
            check_range(f"optimizer.lr_factors.{pattern}", factor, at_least=0, at_most=HUGE)
        if self.type is not None:
            check_class_name("optimizer.type", self.type)


@dataclass(frozen=True)
class SgdConfig(OptimizerConfig):
    name: str = "sgd"
    momentum: float = 0.9
    """For `sgd` and `muon`: the momentum."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_keys("optimizer", self, "momentum", at_least=0, below=1)


@dataclass(frozen=True)
class MuonConfig(SgdConfig):
    name: str = "muon"
    filter_lr_factor: float = MISSING
    """For `muon`: the learning rate of the convolution filters, as a share of `optimizer.lr`."""
    filter_decay: float = MISSING
    """For `muon`: the weight decay of the convolution filters."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_keys("optimizer", self, "filter_lr_factor", "filter_decay", at_least=0, at_most=HUGE)


@dataclass(frozen=True)
class AdamConfig(OptimizerConfig):
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    """For `lamb` and `adamw`: the decays of the two moments."""
    eps: float = MISSING
    """For `lamb` and `adamw`: what is added to the root of the second moment."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_keys("optimizer", self, "eps", above=0, at_most=HUGE)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"optimizer.betas is {self.betas}. Give two numbers in [0, 1).")


@dataclass(frozen=True)
class ScheduleConfig:
    name: str = MISSING
    """`schedule=` sets it."""
    warmup_epochs: float | None = None
    """The learning rate rises to its peak over these epochs. The default is a tenth of the run."""
    min_warmup_steps: int = 0
    """The learning rate rises no faster than in a warm-up of this many steps. The decay does not
    wait for that, so a short run may stay below the peak."""

    def __post_init__(self) -> None:
        check_keys("schedule", self, "warmup_epochs", "min_warmup_steps", at_least=0, at_most=HUGE)


@dataclass(frozen=True)
class CosineConfig(ScheduleConfig):
    name: str = "cosine"
    final_factor: float = 0.0
    """For `polynomial` and `cosine`: the last learning rate, as a share of the peak."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("schedule.name", self.name, [type(self).name])
        check_keys("schedule", self, "final_factor", at_least=0, at_most=1)


@dataclass(frozen=True)
class PolynomialConfig(CosineConfig):
    name: str = "polynomial"
    power: float = 1.0
    """For `polynomial`: its power. With 1 the learning rate falls in a straight line."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_keys("schedule", self, "power", at_least=0)


@dataclass(frozen=True)
class StepConfig(ScheduleConfig):
    name: str = "step"
    milestones: list[float] | None = None
    """For `step`: the epochs at which the learning rate drops. By default it drops at 50%, 75% and
    90% of the run."""
    gamma: float = 0.1
    """For `step`: the factor on the learning rate at each milestone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("schedule.name", self.name, ["step"])
        check_keys("schedule", self, "gamma", above=0, at_most=1)
        for milestone in self.milestones or []:
            check_range("each of schedule.milestones", milestone, above=0, at_most=HUGE)


@dataclass(frozen=True)
class PaceConfig:
    name: str = "plain"
    """`pace=` sets it. `fast` aims at the plain run's accuracy in a share of its steps."""
    share: float | None = None
    """For `fast`: the share of the steps of `train.epochs` that the run takes. The default is 0.2
    with `optimizer=sgd`, and 0.4 with any other optimizer."""
    lr_factor: float = 1.0
    """For `fast`: a factor on the learning rate of the convolutions and the linear layers."""

    def __post_init__(self) -> None:
        check_choice("pace.name", self.name, ("plain", "fast"))
        check_keys("pace", self, "share", above=0, at_most=1)
        check_keys("pace", self, "lr_factor", above=0, at_most=HUGE)
        if not self.is_fast and (self.share, self.lr_factor) != (
            PaceConfig.share,
            PaceConfig.lr_factor,
        ):
            raise InputError("pace.share and pace.lr_factor need pace=fast. Add that.")

    @property
    def is_fast(self) -> bool:
        return self.name == "fast"

    def beside(self, optimizer: OptimizerConfig) -> "PaceConfig":
        """With its share settled. Muon gains less over an adaptive optimizer than over SGD."""
        if not self.is_fast or self.share is not None:
            return self
        return replace(self, share=0.2 if optimizer.name == "sgd" else 0.4)


OPTIMIZERS: dict[str, type[OptimizerConfig]] = {
    "sgd": SgdConfig,
    "muon": MuonConfig,
    "adamw": AdamConfig,
    "lamb": AdamConfig,
}
SCHEDULES: dict[str, type[ScheduleConfig]] = {
    "polynomial": PolynomialConfig,
    "cosine": CosineConfig,
    "step": StepConfig,
}
