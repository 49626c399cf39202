"""Files of settings as Hydra gets them: that of --config-name, and recipes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recognition.config import SCHEMAS
from recognition.errors import InputError
from recognition.train.overrides import key_of

_STORED_NAME = "--config-name"
_OPTION = "from_file"
_TUNED_GROUPS = ("optimizer", "margin", "schedule", "backbone", "augmentation", "adapter", "loss")


class Loader(ConfigLoaderImpl):
    """A recipe's values go with the option that they were chosen for, if a command replaces it."""

    _replaced: frozenset[str] = frozenset()

    def load_configuration(
        self, config_name: Any, overrides: list[str], run_mode: Any, *more: Any, **named: Any
    ) -> Any:
        self._replaced = frozenset()
        if typed := {key_of(own) for own in overrides}.intersection(_TUNED_GROUPS):
            untyped = [own for own in overrides if key_of(own) not in typed]
            meant, chosen = (
                self.compute_defaults_list(config_name, own, run_mode).overrides.known_choices
                for own in (untyped, overrides)
            )
            self._replaced = frozenset(own for own in typed if meant.get(own) != chosen.get(own))
        return super().load_configuration(config_name, overrides, run_mode, *more, **named)

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        loaded = super()._load_single_config(default, repo)
        if default.package or default.config_path == "schema" or not self._replaced:
            return loaded
        kept = [str(key) for key in loaded.config if key not in self._replaced]
        return replace(loaded, config=OmegaConf.masked_copy(loaded.config, kept))  # type: ignore[arg-type]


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
