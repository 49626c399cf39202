"""The settings of what the backbone learns from: the head, a teacher, and adapters."""

from dataclasses import dataclass, field
from typing import Any

from recognition.config.checks import HUGE, check_keys, check_paths
from recognition.config.own_classes import OwnClass
from recognition.errors import InputError, check_choice


@dataclass(frozen=True)
class HeadConfig:
    weight: float = 1.0
    """The weight of the head's loss. With 0 there is no head, and labels are not read."""
    pair_weight: float = 0.0
    """The weight of a loss on pairs of recent faces, which separates look-alikes."""
    sample_rate: float = 1.0
    """The share of all centres that a step uses. The centres of the batch's own people are always
    among them."""
    sampler: dict[str, Any] = field(default_factory=dict)
    """`head.sampler.type` names a class of yours that chooses a step's negative classes."""
    scale: float = 64.0
    """The number by which cosines are multiplied to give logits."""
    lr: float | None = None
    """The peak learning rate of the class centres. By default it is `optimizer.lr`."""
    weight_decay: float | None = None
    """The weight decay of the class centres. By default it is `optimizer.weight_decay`."""
    init: str = "normal"
    """How the centres start: `normal`, `xavier`, or `mean_embedding`. The last needs a trained
    model, and takes the mean embedding of each person's images."""
    keep_centers: bool = True
    """With `init_from` or `continue_from`, people who were in the earlier run keep their
    centres."""
    sub_centers: int = 1
    """The number of centres for each person. Three help if some labels are wrong."""
    filter_threshold: float | None = None
    """If an image's cosine to another person's centre is above this, such as 0.4, the labels are
    taken to be wrong and that cosine counts as 0."""
    margin_warmup_steps: int = 0
    """The margin grows from 0 to its full size over this many steps."""
    state_dtype: str = "fp32"
    """The type of the centres' optimizer state: `fp32`, or `bf16` for half the memory."""
    logit_budget_mb: float = 2048
    """The memory for logits, in MiB. Logits that do not fit are computed twice."""
    fused: bool = True
    """Use the C or Triton kernels, which are faster than plain PyTorch."""

    def __post_init__(self) -> None:
        check_keys("head", self, "sample_rate", "filter_threshold", above=0, at_most=1)
        check_keys("head", self, "scale", above=0, at_most=HUGE)
        check_keys("head", self, "weight", "pair_weight", at_least=0, at_most=HUGE)
        check_keys("head", self, "lr", "weight_decay", at_least=0, at_most=HUGE)
        check_keys("head", self, "logit_budget_mb", at_least=0, at_most=1e300)
        check_keys("head", self, "margin_warmup_steps", at_least=0)
        check_keys("head", self, "sub_centers", at_least=1)
        check_choice("head.init", self.init, ("normal", "xavier", "mean_embedding"))
        check_choice("head.state_dtype", self.state_dtype, ("fp32", "bf16"))
        if self.own_sampler and self.sample_rate == 1:
            raise InputError(
                "head.sampler.type has nothing to choose, as every class is in every step. Set "
                "head.sample_rate below 1."
            )

    @property
    def own_sampler(self) -> OwnClass | None:
        return OwnClass.of("head.sampler", self.sampler)


@dataclass(frozen=True)
class TeacherConfig:
    model: str | None = None
    """A frozen model whose embeddings the backbone learns to match."""
    data: Any = None
    """The images on which the backbone is compared with the teacher. They need no labels. The
    default is the training batch."""
    weight: float = 40.0
    """The weight of the teacher's loss, which is 1 − cosine."""
    batch_size: int = 32
    """The number of the teacher's images in a step, if they are not the training batch."""
    blend: float = 0.0
    """The share of the teacher's images that are blends of several faces."""
    sees_originals: bool = False
    """The teacher gets each image as it was before the built-in augmentation. The teacher's loss is
    then √(1 − cosine)."""

    def __post_init__(self) -> None:
        check_paths("teacher.data", self.data)
        check_keys("teacher", self, "weight", at_least=0, at_most=HUGE)
        check_keys("teacher", self, "batch_size", at_least=1, at_most=2**20)
        check_keys("teacher", self, "blend", at_least=0, at_most=1)

    @property
    def is_used(self) -> bool:
        return self.model is not None and self.weight > 0


@dataclass(frozen=True)
class AdapterConfig:
    name: str = "none"
    """`adapter=` sets it. With `lora`, the backbone's own weights stay as they are."""
    rank: int = 8
    """The rank of each layer's adapter."""
    alpha: float = 16.0
    """A layer's weights change by alpha / rank times its adapter's product."""

    def __post_init__(self) -> None:
        check_choice("adapter.name", self.name, ("none", "lora"))
        check_keys("adapter", self, "rank", at_least=1, at_most=4096)
        check_keys("adapter", self, "alpha", above=0, at_most=HUGE)
