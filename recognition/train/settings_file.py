"""The file that --config-name names, as a config that Hydra can start from."""

from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recognition.config import SCHEMAS
from recognition.errors import InputError

_STORED_NAME = "--config-name"
_OPTION = "from_file"


def store(file: Path, root_file: Path) -> str:
    """Give Hydra the file, and return its name there.

    A file with no defaults list, such as a run's config.yaml, gets that of `root_file`. Its
    sections become options of their groups, so that they are checked, and `optimizer=lamb` can
    replace one.
    """
    settings = _read(file)
    if "defaults" not in settings:
        root = _read(root_file)
        for entry in root["defaults"]:
            for group, usual in entry.items() if isinstance(entry, dict) else ():
                if usual and isinstance(settings.get(group), dict):
                    section = settings.pop(group)
                    node = {"defaults": [*_bases(group, section, usual), "_self_"], **section}
                    ConfigStore.instance().store(group=group, name=_OPTION, node=node)
                    entry[group] = _OPTION
                elif isinstance(settings.get(group), str):  # As on the command line.
                    entry[group] = settings.pop(group)
        settings = OmegaConf.merge(root, settings)
    ConfigStore.instance().store(name=_STORED_NAME, node=settings)
    return _STORED_NAME


def _bases(group: str, section: dict[str, Any], usual: str) -> list[str]:
    """The option that gives the keys which the section leaves out."""
    if (group, "base") in SCHEMAS and group != "data":
        return ["base"]
    if group in ("optimizer", "schedule"):
        return [str(section.get("name", usual))]
    return [] if group != "data" and section.keys() & {"name", "type"} else [usual]


def _read(file: Path) -> Any:
    try:
        with file.open(encoding="utf-8-sig") as text:
            settings = OmegaConf.to_container(OmegaConf.load(text))
    except (OSError, UnicodeError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"{file} cannot be read as YAML in UTF-8: {error}") from error
    if not isinstance(settings, dict) or not settings:
        raise InputError(f"{file} holds no settings. Write them as --cfg prints them.")
    return settings
