"""How a process starts and ends: Hydra, sweeps, torchrun, signals and exit statuses."""

from pathlib import Path


def config_folder() -> Path:
    """The checkout's configs, or else the wheel's."""
    package = Path(__file__).resolve().parents[1]
    in_checkout = (package.parent / "train.py").is_file() and (package.parent / "configs").is_dir()
    return (package.parent if in_checkout else package) / "configs"
