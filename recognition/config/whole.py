"""All the settings of a run. Once they are made, nothing changes them."""

import math
from dataclasses import InitVar, asdict, dataclass, field
from typing import Any

from omegaconf import MISSING

from recognition.backbones import complete_spec
from recognition.config.checks import HUGE
from recognition.config.data import DataConfig
from recognition.config.learning import AdapterConfig, HeadConfig, TeacherConfig
from recognition.config.own_classes import AUGMENTATION, LOSS, OwnClass, built_in_augmentation
from recognition.config.running import (
    CheckpointConfig,
    EvalConfig,
    LogConfig,
    TrainConfig,
    WandbConfig,
)
from recognition.config.updates import OptimizerConfig, PaceConfig, ScheduleConfig
from recognition.errors import InputError, check_range


@dataclass(frozen=True)
class Config:
    name: str = "default"
    """The start of the default `output_dir`'s name. Each recipe sets its own."""
    seed: int = 0
    """The seed from which every random number of the run is derived."""
    output_dir: str | None = None
    """The run's folder or URL. The default is `runs/<name>-<hash>`, where the hash covers the data
    and the fixed settings. So a command with other settings gets another folder."""
    init_from: str | None = None
    """A trained model whose backbone the run starts from, as in fine-tuning."""
    continue_from: str | None = None
    """A run or a checkpoint, ours or arcface_torch's. The new run takes over its weights, centres,
    optimizer state and step."""
    allow_code: list[str] = field(default_factory=list)
    """Classes of yours that the models in `init_from` and `teacher.model` are allowed to import.
    `--allow-code` sets this key."""
    data: DataConfig = MISSING
    augmentation: dict[str, Any] = field(default_factory=lambda: dict(AUGMENTATION))
    """`augmentation.type` names an augmentation class of yours. It runs before the built-in
    operations."""
    backbone: dict[str, Any] = MISSING
    """`backbone=` chooses a built-in network, and `backbone.type` names a class of yours."""
    margin: dict[str, Any] = MISSING
    """`margin=` chooses a built-in margin, and `margin.type` names a class of yours. The other keys
    are the margin's arguments."""
    optimizer: OptimizerConfig = MISSING
    schedule: ScheduleConfig = MISSING
    pace: PaceConfig = field(default_factory=PaceConfig)
    adapter: AdapterConfig = MISSING
    loss: dict[str, Any] = field(default_factory=lambda: dict(LOSS))
    """`loss.type` names a class of yours that adds a term to the loss. `loss.weight` is that term's
    weight, which is 1 by default."""
    callbacks: dict[str, Any] = field(default_factory=dict)
    """`callbacks.NAME.type` names a callback class of yours. You choose NAME."""
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    head: HeadConfig = field(default_factory=HeadConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    # No setting, and not stored: the keys that the user has stated, in a command or in a file. What
    # a stored model or run says counts before a default, but not before these.
    stated: InitVar[frozenset[str]] = frozenset()

    def __post_init__(self, stated: frozenset[str]) -> None:
        augmentation = AUGMENTATION | self.augmentation
        loss: dict[str, Any] = LOSS | self.loss
        check_range("loss.weight", loss["weight"], at_least=0, at_most=HUGE)
        vars(self).update(
            stated=stated,
            backbone=complete_spec(self.backbone),
            augmentation=augmentation | asdict(built_in_augmentation(augmentation)),
            loss=loss | {"weight": float(loss["weight"])},
            pace=self.pace.beside(self.optimizer),
        )
        _ = self.own_augmentation, self.own_loss, self.own_callbacks  # These check their sections.
        for key, value in self.margin.items():
            if isinstance(value, int | float) and HUGE < abs(value) < math.inf:
                check_range(f"margin.{key}", value, at_least=-HUGE, at_most=HUGE)
        paths = {key: getattr(self, key) for key in ("output_dir", "init_from", "continue_from")}
        for name, path in (paths | {"teacher.model": self.teacher.model}).items():
            if path == "":
                raise InputError(f"{name} is empty. Give a path, or leave it out.")

    def states(self, *keys: str) -> bool:
        """Whether the user has stated any of them."""
        return not vars(self)["stated"].isdisjoint(keys)

    def check_can_train(self) -> None:
        """What a recipe leaves to its user, so that --cfg can still print it."""
        if self.data.root is None and self.data.synthetic_classes is None:
            raise InputError("data.root is not set. Name the training set: data.root=PATH")
        if not (self.init_from or self.continue_from or self.backbone.get("pretrained")):
            if self.head.init == "mean_embedding":
                raise InputError(
                    "head.init=mean_embedding needs a trained backbone. Set init_from."
                )
            if self.adapter.name != "none":
                raise InputError("adapter=lora needs a trained backbone. Set init_from.")
        if self.pace.is_fast and (self.init_from or self.backbone.get("pretrained")):
            raise InputError(
                "pace=fast is for training from scratch: its large steps would undo what the "
                "trained model knows. Leave pace=fast out."
            )
        if self.pace.is_fast and self.optimizer.type:
            raise InputError(
                "pace=fast trains the convolutions and linear layers with Muon, so optimizer.type "
                "would have almost nothing to train. Leave one of them out."
            )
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
    def own_augmentation(self) -> OwnClass | None:
        return OwnClass.of("augmentation", self.augmentation)

    @property
    def own_loss(self) -> OwnClass | None:
        return OwnClass.of("loss", self.loss)

    @property
    def own_callbacks(self) -> dict[str, OwnClass]:
        """By name. `callbacks.NAME=null` turns one off."""
        sections = {name: keys for name, keys in self.callbacks.items() if keys is not None}
        found = {name: OwnClass.of(f"callbacks.{name}", keys) for name, keys in sections.items()}
        return {name: callback for name, callback in found.items() if callback}

    @property
    def allowed_classes(self) -> list[str]:
        """Those that a stored model may name. The run's own backbone runs in any case."""
        return [*self.allow_code, *filter(None, [self.backbone.get("type")])]

    @property
    def teacher_batch_size(self) -> int:
        """Images a step that only the teacher's term sees. A blend has no label for the head."""
        own_images = self.teacher.data is not None or (self.teacher.blend and self.head.weight)
        return self.teacher.batch_size if self.teacher.is_used and own_images else 0
