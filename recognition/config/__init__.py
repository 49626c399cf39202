"""The trainer's settings: their types, meanings and limits. configs/ holds the groups' values.

Each key is described by the text under its definition. docs/configuration.md is made from those.
"""

from recognition.config.checks import LONGEST_WAIT
from recognition.config.comparing import (
    as_yaml,
    flattened,
    must_match,
    section_of,
    settings_that_ranks_share,
)
from recognition.config.data import DataConfig
from recognition.config.learning import AdapterConfig, HeadConfig, TeacherConfig
from recognition.config.own_classes import (
    RESERVED_KEYS,
    OwnClass,
    built_in_augmentation,
)
from recognition.config.running import TrainConfig
from recognition.config.updates import (
    OPTIMIZERS,
    SCHEDULES,
    AdamConfig,
    CosineConfig,
    MuonConfig,
    OptimizerConfig,
    PaceConfig,
    PolynomialConfig,
    ScheduleConfig,
    SgdConfig,
    StepConfig,
)
from recognition.config.whole import Config

__all__ = [
    "LONGEST_WAIT",
    "OPTIMIZERS",
    "RESERVED_KEYS",
    "SCHEDULES",
    "AdamConfig",
    "AdapterConfig",
    "Config",
    "CosineConfig",
    "DataConfig",
    "HeadConfig",
    "MuonConfig",
    "OptimizerConfig",
    "OwnClass",
    "PaceConfig",
    "PolynomialConfig",
    "ScheduleConfig",
    "SgdConfig",
    "StepConfig",
    "TeacherConfig",
    "TrainConfig",
    "as_yaml",
    "built_in_augmentation",
    "flattened",
    "must_match",
    "section_of",
    "settings_that_ranks_share",
]
