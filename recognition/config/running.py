"""The settings of a run's steps, and of what happens between them."""

from dataclasses import dataclass, field

from recognition.config.checks import HUGE, check_keys
from recognition.errors import check_choice


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int = 128
    """The images in a step, over all ranks and micro-batches."""
    epochs: float | None = None
    """The run's length. The default is 20 epochs, or 300 steps if that is more. With `pace=fast`
    it is the length of the plain run that is to be matched."""
    max_steps: int | None = None
    """The run's length in steps. It overrides `train.epochs`, and `pace=fast` does not shorten
    it."""
    stop_after_steps: int | None = None
    """Save and stop at this step, without changing the schedule. Use it to try a long run
    briefly."""
    accumulate: int = 1
    """Split each step into this many micro-batches, to save memory."""
    clip_norm: float | None = 5.0
    """The backbone's gradient is clipped to this norm. `null` turns that off."""
    precision: str = "auto"
    """`fp32`, `bf16` or `fp16`. `auto` is fp32 on a CPU. On a GPU it is bf16, or fp16 for a network
    with BatchNorm."""
    device: str = "auto"
    """`cpu` or `cuda`. `auto` takes a GPU if there is one."""
    channels_last: bool = True
    """Use the memory layout in which convolutions are faster."""
    compile: bool | None = None
    """Compile the backbone. By default that is done on a GPU, and on a CPU if the network has
    PReLU layers and the run is long enough to repay it."""
    cuda_graphs: bool = False
    """Replay the compiled backbone as CUDA graphs. This has never run on a GPU."""
    sync_batchnorm: bool = False
    """Share BatchNorm's statistics between the ranks. It needs GPUs."""
    freeze_backbone_steps: int = 0
    """Train only the head for this many steps at first."""
    frozen: list[str] = field(default_factory=list)
    """The names of layers that never train, with `*` for any text. The word `batchnorm` means all
    BatchNorm layers."""
    average: float | None = None
    """Keep a moving average of the weights with this decay, such as 0.999."""
    max_skipped_steps: int = 20
    """The run stops after this many steps in a row whose loss or gradient is not finite."""
    timeout_seconds: float = 1800
    """How long a rank waits for the other ranks before it gives up."""

    def __post_init__(self) -> None:
        check_keys("train", self, "batch_size", at_least=2, at_most=2**20)
        check_keys("train", self, "max_steps", "accumulate", "max_skipped_steps", at_least=1)
        check_keys("train", self, "epochs", above=0, at_most=HUGE)
        check_keys("train", self, "timeout_seconds", above=0)
        check_keys("train", self, "average", at_least=0, below=1)
        check_keys("train", self, "stop_after_steps", "freeze_backbone_steps", at_least=0)
        check_keys("train", self, "clip_norm", at_least=0)
        check_choice("train.precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        check_choice("train.device", self.device, ("auto", "cpu", "cuda"))


@dataclass(frozen=True)
class EvalConfig:
    sets: list[str] | None = None
    """The verification sets, each as `path` or `name=path`. By default there are none, except in
    the demo."""
    every_steps: int = 2000
    """Steps between verifications. One also runs at the start and at the end."""
    large_every_steps: int = 0
    """Steps between verifications on IJB and TinyFace. With 0 they run only at the end."""
    all_pairs: bool = False
    """Also score all pairs of each set that has 50 or more labelled people. If the first set is one
    of those, its TAR at a FAR of 1e-3 then chooses `best`."""
    batch_size: int = 128
    """The images that a rank embeds at once."""

    def __post_init__(self) -> None:
        check_keys("eval", self, "every_steps", "large_every_steps", at_least=0)
        check_keys("eval", self, "batch_size", at_least=1, at_most=HUGE)


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int = 2000
    """Steps between checkpoints. A run also saves when it stops or ends."""
    every_minutes: float | None = None
    """Also save when this long has passed since the last save."""
    background: bool = True
    """Write from a copy in memory while training goes on, if the copy fits."""
    keep: int = 2
    """How many of the newest checkpoints to keep. The best one is kept too."""
    keep_every_steps: int = 0
    """Also save at every multiple of this many steps, and never delete those checkpoints. 0 turns
    that off."""
    best_metric: str | None = None
    """The figure that chooses `best`, such as `eval/lfw/auc` or one that a callback logs. The
    default is the first set's accuracy."""
    best_direction: str | None = None
    """Whether the best value of `checkpoint.best_metric` is its `max` or its `min`. The default is
    `min` for a loss, an error or the EER, and otherwise `max`."""

    def __post_init__(self) -> None:
        check_keys("checkpoint", self, "every_steps", "keep_every_steps", at_least=0)
        check_keys("checkpoint", self, "every_minutes", above=0)
        check_keys("checkpoint", self, "keep", at_least=1)
        if self.best_direction is not None:
            check_choice("checkpoint.best_direction", self.best_direction, ("max", "min"))


@dataclass(frozen=True)
class LogConfig:
    every_steps: int = 50
    """Steps between two lines of the log."""
    tensorboard: bool = False
    """Also write `tensorboard/`. It needs the `tensorboard` extra."""
    profile_steps: list[int] = field(default_factory=list)
    """Steps, such as `[20,21]`, that each get a `torch.profiler` trace in `profile/`."""

    def __post_init__(self) -> None:
        check_keys("log", self, "every_steps", at_least=1)


@dataclass(frozen=True)
class WandbConfig:
    mode: str | None = None
    """`online`, `offline` or `disabled`. The default is `WANDB_MODE`, or else `online` if
    `WANDB_API_KEY` is set."""
    project: str | None = None
    """The W&B project. The default is `WANDB_PROJECT`, or else `recognition`."""
    entity: str | None = None
    """The W&B team or user."""
    log_faces: bool = False
    """Send pictures of the hardest verification pairs to W&B."""
    log_model: bool = False
    """Send the final model to W&B."""

    def __post_init__(self) -> None:
        if self.mode is not None:
            check_choice("wandb.mode", self.mode, ("online", "offline", "disabled"))
