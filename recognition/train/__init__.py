"""The training command: Hydra overrides and sweeps in, checked configs out.

No other package knows Hydra.
"""

from recognition.train.command import _parser, main
from recognition.train.composition import compose_config, config_folder
