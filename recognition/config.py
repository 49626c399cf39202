"""The trainer's settings: their types, meanings and limits. configs/ holds the groups' values."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from omegaconf import MISSING, OmegaConf, ValidationError

from recognition.backbones import complete_spec
from recognition.backbones.user_code import check_class_name
from recognition.data import Augmentation
from recognition.errors import InputError, check_choice, check_range

# Far above any use, and low enough that a product of two such settings fits in fp32.
_HUGE = 1e15
LONGEST_WAIT = 1e9  # seconds; a process group's clock overflows soon after
# With `type`, a user's class, any further key of these two sections is an argument of that class.
_AUGMENTATION = {**asdict(Augmentation()), "type": None}
_LOSS = {"type": None, "weight": 1.0}
RESERVED_KEYS = {"augmentation": tuple(_AUGMENTATION), "loss": tuple(_LOSS)}


@dataclass
class DataConfig:
    root: Any = None  # the training set, or a list of sets to mix
    exclude: Any = None  # an exclusion list, or one for each set
    images: Any = None  # the folder that a list's paths start in, or one for each set
    path_column: str | None = None  # a list's column of paths, by its header or its number from 1
    label_column: str | None = None  # likewise, its column of identities
    labels_from: Any = None  # where a folder or an archive has its people, or one for each set
    same_names: str | None = None  # join or apart, for a name that stands in several sets
    weights: list[float] | None = None  # how often each set of a mix is drawn, against its size
    balance: float = 0.0  # 0 draws every image equally often, and 1 every identity
    aligned: bool = False  # images larger than 112×112 and than the model's input are aligned too
    workers: int | None = None  # loader processes a rank; null suits the device and the cores
    max_unreadable_share: float = 0.01  # more unreadable images than this stop the run
    synthetic_classes: int | None = None  # with no root: draw images of this many identities
    synthetic_images: int = 100_000

    def __post_init__(self) -> None:
        if self.root is None and self.synthetic_classes is None:
            raise InputError("data.root is not set. Name the training set: data.root=PATH")
        _check_paths("data.root", self.root)
        _check_paths("data.exclude", self.exclude)
        _check_paths("data.images", self.images)
        if self.same_names is not None:
            check_choice("data.same_names", self.same_names, ("join", "apart"))
        sets = len(self.root) if isinstance(self.root, list) else 1
        if self.weights is not None and len(self.weights) != sets:
            raise InputError(f"data.weights is {self.weights}. Give one for each of {sets} set(s).")
        for weight in self.weights or []:
            check_range("each of data.weights", weight, above=0, at_most=_HUGE)
        _check("data", self, "workers", at_least=0, at_most=256)
        _check("data", self, "max_unreadable_share", "balance", at_least=0, at_most=1)
        _check("data", self, "synthetic_classes", "synthetic_images", at_least=1)


@dataclass
class HeadConfig:
    weight: float = 1.0  # of the head's loss; 0 trains with no head and no labels
    pair_weight: float = 0.0  # of a loss on pairs of recent faces, which parts look-alikes
    sample_rate: float = 1.0  # the share of the classes in each step
    scale: float = 64.0
    lr: float | None = None  # null follows the optimizer
    weight_decay: float | None = None  # null follows the optimizer
    init: str = "normal"  # normal, xavier, or mean_embedding (needs a trained backbone)
    keep_centers: bool = True  # with init_from: identities of the same name keep their centres
    sub_centers: int = 1
    filter_threshold: float | None = None  # negative cosines above this count as 0
    margin_warmup_steps: int = 0
    state_dtype: str = "fp32"  # or bf16, which halves the centres' optimizer state
    logit_budget_mb: float = 2048  # for logits kept until the update; the rest are recomputed
    fused: bool = True  # use the C or Triton kernels

    def __post_init__(self) -> None:
        _check("head", self, "sample_rate", "filter_threshold", above=0, at_most=1)
        _check("head", self, "scale", above=0, at_most=_HUGE)
        _check("head", self, "weight", "pair_weight", at_least=0, at_most=_HUGE)
        _check("head", self, "lr", "weight_decay", at_least=0, at_most=_HUGE)
        _check("head", self, "logit_budget_mb", at_least=0, at_most=1e300)
        _check("head", self, "margin_warmup_steps", at_least=0)
        _check("head", self, "sub_centers", at_least=1)
        check_choice("head.init", self.init, ("normal", "xavier", "mean_embedding"))
        check_choice("head.state_dtype", self.state_dtype, ("fp32", "bf16"))


@dataclass
class TeacherConfig:
    model: str | None = None  # a frozen model whose embeddings the backbone is drawn toward
    data: Any = None  # the images on which they are compared; null is the training batch
    weight: float = 40.0  # of the loss 1 − cosine, or with sees_originals its root
    batch_size: int = 32  # images a step, where they are not the training batch
    blend: float = 0.0  # the share of its images that are blends of several faces
    sees_originals: bool = False  # it gets each image as it was before the built-in augmentation

    def __post_init__(self) -> None:
        _check_paths("teacher.data", self.data)
        _check("teacher", self, "weight", at_least=0, at_most=_HUGE)
        _check("teacher", self, "batch_size", at_least=1, at_most=2**20)
        _check("teacher", self, "blend", at_least=0, at_most=1)

    @property
    def is_used(self) -> bool:
        return self.model is not None and self.weight > 0


@dataclass
class AdapterConfig:
    name: str = "none"  # or lora, with which the backbone's own weights stay as they are
    rank: int = 8
    alpha: float = 16.0  # a layer's weights change by alpha / rank times its adapter's product

    def __post_init__(self) -> None:
        check_choice("adapter.name", self.name, ("none", "lora"))
        _check("adapter", self, "rank", at_least=1, at_most=4096)
        _check("adapter", self, "alpha", above=0, at_most=_HUGE)


@dataclass
class OptimizerConfig:
    name: str = MISSING
    lr: float = MISSING  # the peak learning rate
    weight_decay: float = MISSING
    decay_vectors: bool = True  # false spares biases, norms and PReLU slopes the decay

    def __post_init__(self) -> None:
        _check("optimizer", self, "lr", "weight_decay", at_least=0, at_most=_HUGE)


@dataclass
class SgdConfig(OptimizerConfig):
    name: str = "sgd"
    momentum: float = 0.9

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("optimizer.name", self.name, [type(self).name])
        _check("optimizer", self, "momentum", at_least=0, below=1)


@dataclass
class MuonConfig(SgdConfig):
    name: str = "muon"
    filter_lr_factor: float = MISSING  # the convolution filters' rate, as a share of lr
    filter_decay: float = MISSING  # their weight decay

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("optimizer", self, "filter_lr_factor", "filter_decay", at_least=0, at_most=_HUGE)


@dataclass
class AdamConfig(OptimizerConfig):
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = MISSING

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("optimizer.name", self.name, ["adamw", "lamb"])
        _check("optimizer", self, "eps", above=0, at_most=_HUGE)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"optimizer.betas is {self.betas}. Give two numbers in [0, 1).")


@dataclass
class ScheduleConfig:
    name: str = MISSING
    warmup_epochs: float | None = None  # null is a tenth of the run
    min_warmup_steps: int = 0  # the rate is at most step / this, so a short run stays below it

    def __post_init__(self) -> None:
        _check("schedule", self, "warmup_epochs", "min_warmup_steps", at_least=0, at_most=_HUGE)


@dataclass
class CosineConfig(ScheduleConfig):
    name: str = "cosine"
    final_factor: float = 0.0  # the last rate, as a share of the peak

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("schedule.name", self.name, [type(self).name])
        _check("schedule", self, "final_factor", at_least=0, at_most=1)


@dataclass
class PolynomialConfig(CosineConfig):
    name: str = "polynomial"
    power: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check("schedule", self, "power", at_least=0)


@dataclass
class StepConfig(ScheduleConfig):
    name: str = "step"
    milestones: list[float] | None = None  # in epochs; null is 50%, 75% and 90% of the run
    gamma: float = 0.1  # the factor at each milestone

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("schedule.name", self.name, ["step"])
        _check("schedule", self, "gamma", above=0, at_most=1)
        for milestone in self.milestones or []:
            check_range("each of schedule.milestones", milestone, above=0, at_most=_HUGE)


@dataclass
class TrainConfig:
    batch_size: int = 128  # samples a step, over all ranks and micro-batches
    epochs: float | None = None  # null is 20, or 300 steps if that is more
    max_steps: int | None = None  # the schedule's length in steps; it overrides epochs
    stop_after_steps: int | None = None  # save and stop here, leaving the schedule as it is
    accumulate: int = 1  # micro-batches a step
    clip_norm: float | None = 5.0  # for the backbone's gradient; null or 0 is no clipping
    precision: str = "auto"  # fp32, bf16 or fp16; auto is fp32 on a CPU and half on a GPU
    device: str = "auto"  # cpu or cuda
    channels_last: bool = True
    compile: bool | None = None  # torch.compile the backbone; null is only on a GPU
    cuda_graphs: bool = False  # replay the compiled backbone's passes as CUDA graphs
    sync_batchnorm: bool = False  # GPUs only
    freeze_backbone_steps: int = 0  # train only the head at first
    frozen: list[str] = field(default_factory=list)  # layers that never train, or batchnorm
    average: float | None = None  # the decay of a moving average of the weights, such as 0.999
    max_skipped_steps: int = 20  # this many non-finite steps in a row stop the run
    timeout_seconds: float = 1800  # how long a rank waits for the others

    def __post_init__(self) -> None:
        _check("train", self, "batch_size", at_least=2, at_most=2**20)
        _check("train", self, "max_steps", "accumulate", "max_skipped_steps", at_least=1)
        _check("train", self, "epochs", above=0, at_most=_HUGE)
        _check("train", self, "timeout_seconds", above=0)
        _check("train", self, "average", at_least=0, below=1)
        _check("train", self, "stop_after_steps", "clip_norm", "freeze_backbone_steps", at_least=0)
        check_choice("train.precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        check_choice("train.device", self.device, ("auto", "cpu", "cuda"))


@dataclass
class EvalConfig:
    sets: list[str] | None = None  # path or name=path; null is the demo's own set, or none
    every_steps: int = 2000  # 0 is only at the start and the end
    large_every_steps: int = 0  # for IJB and TinyFace; 0 is only at the end
    batch_size: int = 128

    def __post_init__(self) -> None:
        _check("eval", self, "every_steps", "large_every_steps", at_least=0)
        _check("eval", self, "batch_size", at_least=1, at_most=_HUGE)


@dataclass
class CheckpointConfig:
    every_steps: int = 2000  # 0 is only when the run stops or ends
    every_minutes: float | None = None  # also save when this long has passed since the last save
    background: bool = True  # write from a copy in memory while training goes on, if that fits
    keep: int = 2  # the newest ones; the best is kept besides
    keep_every_steps: int = 0  # also save at multiples of this, and keep those for good
    best_metric: str | None = None  # such as eval/lfw/auc; null is the first set's accuracy

    def __post_init__(self) -> None:
        _check("checkpoint", self, "every_steps", "keep_every_steps", at_least=0)
        _check("checkpoint", self, "every_minutes", above=0)
        _check("checkpoint", self, "keep", at_least=1)


@dataclass
class LogConfig:
    every_steps: int = 50
    tensorboard: bool = False
    profile_steps: list[int] = field(default_factory=list)  # each gets a torch.profiler trace

    def __post_init__(self) -> None:
        _check("log", self, "every_steps", at_least=1)


@dataclass
class WandbConfig:
    mode: str | None = None  # online, offline or disabled; null follows the environment
    project: str | None = None  # null is WANDB_PROJECT, or "recognition"
    entity: str | None = None
    log_faces: bool = False  # send the hardest verification pairs as pictures
    log_model: bool = False  # send the final model as an artifact

    def __post_init__(self) -> None:
        if self.mode is not None:
            check_choice("wandb.mode", self.mode, ("online", "offline", "disabled"))


@dataclass
class Config:
    name: str = "default"  # the experiment's name, for the default output_dir
    seed: int = 0
    output_dir: str | None = None  # null is runs/<name>-<hash of the settings that must match>
    init_from: str | None = None  # a model to fine-tune
    continue_from: str | None = None  # a checkpoint whose whole state this new run takes
    allow_code: list[str] = field(default_factory=list)  # classes that stored models may name
    data: DataConfig = MISSING
    augmentation: dict[str, Any] = field(default_factory=lambda: dict(_AUGMENTATION))
    backbone: dict[str, Any] = MISSING
    margin: dict[str, Any] = MISSING
    optimizer: OptimizerConfig = MISSING
    schedule: ScheduleConfig = MISSING
    adapter: AdapterConfig = MISSING
    loss: dict[str, Any] = field(default_factory=lambda: dict(_LOSS))
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    head: HeadConfig = field(default_factory=HeadConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    # No setting: the keys on the command line, which a model in init_from does not overrule.
    typed_keys = frozenset[str]()

    def __post_init__(self) -> None:
        self.backbone = complete_spec(self.backbone)
        self.augmentation = _open_section("augmentation", _AUGMENTATION, self.augmentation)
        self.augmentation |= asdict(built_in_augmentation(self.augmentation))
        self.loss = _open_section("loss", _LOSS, self.loss)
        check_range("loss.weight", self.loss["weight"], at_least=0, at_most=_HUGE)
        self.loss["weight"] = float(self.loss["weight"])
        for key, value in self.margin.items():
            if isinstance(value, int | float) and _HUGE < abs(value) < math.inf:
                check_range(f"margin.{key}", value, at_least=-_HUGE, at_most=_HUGE)
        paths = {key: getattr(self, key) for key in ("output_dir", "init_from", "continue_from")}
        for name, path in (paths | {"teacher.model": self.teacher.model}).items():
            if path == "":
                raise InputError(f"{name} is empty. Give a path, or leave it out.")
        check_folder(self.output_dir or "")

    def check_can_train(self) -> None:
        """What a recipe leaves to its user, so that --cfg can still print it."""
        if not (self.init_from or self.continue_from or self.backbone.get("pretrained")):
            if self.head.init == "mean_embedding":
                raise InputError(
                    "head.init=mean_embedding needs a trained backbone. Set init_from."
                )
            if self.adapter.name != "none":
                raise InputError("adapter=lora needs a trained backbone. Set init_from.")
        if self.teacher.sees_originals and self.teacher.model is None:
            raise InputError("There is no model to harden. Set init_from, or teacher.model.")
        if self.head.weight == 0 and not self.teacher.is_used:
            raise InputError(
                "head.weight is 0, so only a teacher can train the backbone. Set "
                "teacher.model=MODEL, with a teacher.weight above 0."
            )
        if self.head.weight == 0 and self.train.freeze_backbone_steps:
            raise InputError(
                "With head.weight=0 there is no head. Set train.freeze_backbone_steps=0."
            )
        if self.teacher.data is not None and self.teacher.model is None:
            raise InputError("teacher.data is set, but teacher.model is not. Set both, or neither.")

    @property
    def allowed_classes(self) -> list[str]:
        """Those that a stored model may name. The run's own backbone runs in any case."""
        return [*self.allow_code, *filter(None, [self.backbone.get("type")])]

    @property
    def teacher_batch_size(self) -> int:
        """Images a step that only the teacher's term sees. A blend has no label for the head."""
        own_images = self.teacher.data is not None or (self.teacher.blend and self.head.weight)
        return self.teacher.batch_size if self.teacher.is_used and own_images else 0


# By (group, name). A YAML file is checked against the one that its defaults list names.
SCHEMAS: dict[tuple[str | None, str], Any] = {
    (None, "schema"): Config,
    ("data", "base"): DataConfig,
    ("augmentation", "base"): _AUGMENTATION,
    ("adapter", "base"): AdapterConfig,
    ("optimizer", "base_sgd"): SgdConfig,
    ("optimizer", "base_muon"): MuonConfig,
    ("optimizer", "base_adam"): AdamConfig,
    ("schedule", "base_cosine"): CosineConfig,
    ("schedule", "base_polynomial"): PolynomialConfig,
    ("schedule", "base_step"): StepConfig,
}

# Data and teacher are compared by content, and not by path.
_FREE = (
    *("name", "output_dir", "allow_code", "data", "wandb", "teacher.model", "teacher.data"),
    *("backbone.activation_checkpointing", "head.logit_budget_mb", "head.fused"),
    *("train.device", "train.max_skipped_steps", "train.timeout_seconds"),
    *("train.compile", "train.cuda_graphs"),
)
_FREE_TO_CHANGE = (  # when a run resumes
    *(*_FREE, "eval", "checkpoint", "log", "train.stop_after_steps", "train.accumulate"),
    *("train.channels_last", "train.sync_batchnorm", "train.average"),
)
# Any other key might decide which collectives a rank calls, and a difference would hang the job.
_FREE_ON_EACH_HOST = (*_FREE, "eval.sets", "checkpoint.keep")


def built_in_augmentation(section: Mapping[str, Any]) -> Augmentation:
    """With each value in its field's type."""
    typed = OmegaConf.structured(Augmentation)
    for key in typed:
        try:
            typed[key] = section[key]
        except ValidationError as error:
            raise InputError(f"augmentation.{key} is {section[key]!r}, not a number.") from error
    return Augmentation(**typed)


def class_arguments(name: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `augmentation` or `loss` that belong to the user's class."""
    return {key: value for key, value in section.items() if key not in RESERVED_KEYS[name]}


def must_match(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key: what a resumed run must share with its checkpoint."""
    return _without(flattened(settings), _FREE_TO_CHANGE)


def settings_that_ranks_share(config: Config) -> dict[str, Any]:
    return _without(flattened(asdict(config)), _FREE_ON_EACH_HOST)


def _without(settings: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """`names` are keys, or whole sections."""
    return {
        key: value
        for key, value in settings.items()
        if key not in names and key.partition(".")[0] not in names
    }


def check_folder(output_dir: str) -> None:
    if re.match(r"[a-zA-Z][\w+.-]*://", output_dir):
        raise InputError(
            f"output_dir is the URL {output_dir}, but a run needs a folder. Mount that storage and "
            "name its path, or copy the run there afterwards."
        )


def as_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(_literally(asdict(config)))


def _literally(value: Any) -> Any:
    """Escaped, so that a ${ in a path is not read back as an interpolation."""
    if isinstance(value, dict):
        return {key: _literally(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literally, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        flat |= flattened(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def section_of(flat: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key.partition(".")[2]: flat[key] for key in flat if key.startswith(f"{name}.")}


def _check(section: str, settings: object, *names: str, **limits: float) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None:
            check_range(f"{section}.{name}", value, **limits)


def _open_section(name: str, defaults: Mapping[str, Any], given: Mapping[str, Any]) -> Any:
    section = {**defaults, **given}
    if section["type"] is not None:
        check_class_name(f"{name}.type", section["type"])
    elif unknown := list(class_arguments(name, section)):
        raise InputError(
            f"{name}.{unknown[0]} is not a setting of this run. Add --cfg to list them all, or "
            f"set {name}.type to the class that takes it."
        )
    return section


def _check_paths(name: str, paths: Any) -> None:
    listed = paths if isinstance(paths, list) else [paths]
    if not all(path is None or isinstance(path, str) for path in listed):
        raise InputError(f"{name} is {paths!r}. Give a path, or a list of paths.")
