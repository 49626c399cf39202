"""From overrides and files to a checked config, through Hydra; and its errors in plain words."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from recognition.config import Config, DataConfig, flattened
from recognition.errors import InputError
from recognition.jobs import config_folder
from recognition.jobs.schemas import BASES, checked, not_a_setting
from recognition.runs.migration import migrated_file

_PATH_KEYS = (
    *("data.root", "data.exclude", "data.images", "eval.sets", "init_from", "output_dir"),
    *("teacher.model", "teacher.data", "train.frozen", "hydra.run.dir", "hydra.sweep.dir"),
    *("allow_code", "continue_from", "data.cache", "data.labels_from"),
)
_SECTIONS_WITH_TYPE = ("backbone", "augmentation", "loss", "optimizer")
_OPEN_SECTIONS = (
    "callbacks",
    "data.sampler",
    "head.sampler",
    "optimizer.lr_factors",
    "optimizer.arguments",
)
# A value in quotes, or a list with such an item.
_QUOTED_VALUE = re.compile(r"(\[(.*,)?)?\s*['\"]")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")
_HYDRAS_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OverflowError)
_OPTION_NAME = re.compile(r"[\w./-]{1,99}")
_STORED_NAME = "--config-name"
_OPTION = "from_file"
_TUNED_GROUPS = ("optimizer", "margin", "schedule", "backbone", "augmentation", "adapter", "loss")


def in_hydras_grammar(overrides: Sequence[str], sweeping: bool = False) -> list[str]:
    """In a sweep, a comma parts two paths. Otherwise it belongs to the path."""
    result, typed = [], keys_of(overrides)
    for override in overrides:
        key, equals, value = override.partition("=")
        section, dot, _ = key.partition(".")
        if dot and section in _SECTIONS_WITH_TYPE and f"{section}.type" in typed:
            key = f"++{key}"  # Only the user's class knows its keys.
        elif any(f"{key}.".startswith(f"{name}.") for name in _OPEN_SECTIONS) or key in (
            "backbone.width",
            "backbone.blocks",
        ):
            key = f"++{key}"
        is_sweep = sweeping and not key.startswith("hydra.")
        if key in _PATH_KEYS and not _QUOTED_VALUE.match(value):
            equals = "="
            if not (is_sweep and value.startswith("choice(")):
                values = _COMMA_OUTSIDE_BRACKETS.split(value) if is_sweep else [value]
                value = ",".join(_quoted_paths(key, item) for item in values)
        result.append(key + equals + value)
    return result


def keys_of(overrides: Iterable[str]) -> frozenset[str]:
    return frozenset(key_of(override) for override in overrides)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + (m[2] and "\\'"), text) + "'"


def _quoted_paths(key: str, value: str) -> str:
    """Hydra's grammar refuses "=", brackets and most non-ASCII letters in a bare path."""
    if value in ("null", "[]"):
        return value
    if value.startswith("[") and value.endswith("]"):
        paths = [path.strip() for path in value[1:-1].split(",")]
    elif key in ("eval.sets", "train.frozen", "allow_code"):
        paths = [value] if value else []
    else:
        return quoted(value)
    return f"[{','.join(path if path == 'null' else quoted(path) for path in paths)}]"


def explain(error: BaseException, overrides: Sequence[str], folders: Sequence[Path]) -> str:
    """Hydra's message without its internals."""
    text = str(error).split("Config search path:")[0].split("\nSee https://")[0].strip()
    if file := _file_without_package(text, overrides, folders):
        return _lacks_package(file)
    if "Multiple values for experiment" in text:
        return "experiment is a group already. Write experiment=NAME, without a plus."
    for override in overrides:
        if re.search(r"[=\[,]-?\d{300}", override):
            return f"{key_of(override)} is too large a number. Give a smaller one."
    if unknown := re.search(r"Could not override '([^']+)'", text):
        return not_a_setting(unknown[1])
    cause = error.__cause__
    if cause is not None and str(cause) not in text:
        text += f"\n{cause}"
    lines = [line.strip() for line in text.splitlines() if "_type=" not in line and line.strip()]
    return "The settings are not valid. " + "\n  ".join(lines)


def _lacks_package(file: Path) -> str:
    return (
        f'{file} does not start with the line "# @package _global_", so Hydra puts its '
        f"settings under {file.parent.name}, where nothing reads them. Make that its first "
        "line, with no byte order mark before it."
    )


def _file_without_package(
    message: str, overrides: Sequence[str], folders: Sequence[Path]
) -> Path | None:
    """Among the files that the command or the message names, and whose group is no section."""
    named = re.findall(r"'(\w+)/([\w./-]+)'", message)
    for override in overrides:
        values = override.partition("=")[2].split(",")
        named += [(key_of(override), value) for value in values if _OPTION_NAME.fullmatch(value)]
    for group, option in named:
        if group in Config.__dataclass_fields__ or group.startswith("hydra"):
            continue
        for file in (folder / group / f"{option.removesuffix('.yaml')}.yaml" for folder in folders):
            if file.is_file():
                start = file.read_text(encoding="utf-8", errors="replace")[:512]
                if ConfigSource._get_header_dict(start)["package"] is None:
                    return file
    return None


class Loader(ConfigLoaderImpl):
    """A recipe's values go with the option that they were chosen for, if a command replaces it."""

    _replaced: frozenset[str] = frozenset()

    def load_configuration(
        self, config_name: Any, overrides: list[str], run_mode: Any, *more: Any, **named: Any
    ) -> Any:
        self._replaced = frozenset()
        if typed := keys_of(overrides).intersection(_TUNED_GROUPS):
            untyped = [override for override in overrides if key_of(override) not in typed]
            meant, chosen = (
                self.compute_defaults_list(config_name, given, run_mode).overrides.known_choices
                for given in (untyped, overrides)
            )
            self._replaced = frozenset(
                group for group in typed if meant.get(group) != chosen.get(group)
            )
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
    settings: Any = migrated_file(_read(file))
    if "defaults" not in settings:
        root = _read(root_file)
        for entry in root["defaults"]:
            if isinstance(entry, dict):
                for group, usual in entry.items():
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
    if (group, "base") in BASES and group != "data":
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


def compose_config(overrides: Sequence[str], extra_folder: Path | None = None) -> Config:
    return Composer.find(None, extra_folder).single_run(overrides)[0]


@dataclass(frozen=True)
class Composer:
    """Where settings come from. A sweep's launcher may send it to another process."""

    folders: tuple[Path, ...]  # the user's
    file: Path | None  # that of --config-name

    @staticmethod
    def find(name: str | None, extra: Path | None, holder: Path | None = None) -> "Composer":
        for flag, folder in (("--config-dir", extra), ("--config-path", holder)):
            if folder is not None and not folder.is_dir():
                raise InputError(f"{flag} {folder.absolute()} is not a folder.")
        folders = tuple(folder.resolve() for folder in (holder, extra) if folder is not None)
        if name is None and holder is not None:
            raise InputError("--config-path needs --config-name, such as: --config-name config")
        if name is None or (name in ("train", "train.yaml") and holder is None):
            return Composer(folders, None)
        places = [*folders, Path.cwd(), config_folder()]
        for place in places:
            path = place / Path(name).expanduser()
            for file in (path, Path(f"{path}.yaml")):
                if file.is_file():
                    return Composer((*folders, file.resolve().parent), file.resolve())
        raise InputError(
            f"--config-name {name} is not a file in {' or '.join(map(str, places))}. Give the "
            "path of a YAML file, such as a run's config.yaml."
        )

    @contextmanager
    def opened(self, overrides: Sequence[str]) -> Iterator[tuple[Any, str]]:
        """Hydra, and the name of the config to start from. Its errors become InputErrors."""
        version.setbase("1.3")
        for (group, name), schema in BASES.items():
            ConfigStore.instance().store(group=group, name=name, node=schema)
        # As @hydra.main does it. That would also have every rank make a folder and a log.
        search_path = create_config_search_path(str(config_folder()))
        for folder in self.folders:
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery("schema"))
        outer = HydraConfig.instance().cfg
        try:
            root = config_folder() / "train.yaml"
            name = store(self.file, root) if self.file else root.stem
            yield Hydra("train", Loader(search_path)), name
        except InputError as error:
            if file := _file_without_package("", overrides, self.folders):
                raise InputError(_lacks_package(file)) from error
            raise
        except _HYDRAS_ERRORS as error:
            message = explain(error, overrides, [*self.folders, config_folder()])
            raise InputError(f"{self.file}: {message}" if self.file else message) from error
        finally:
            HydraConfig.instance().cfg = outer

    def single_run(self, overrides: Sequence[str]) -> tuple[Config, Any]:
        """The checked config, and Hydra's own section."""
        typed = keys_of(overrides)
        with self.opened(overrides) as (hydra, name):
            composed = hydra.compose_config(name, in_hydras_grammar(overrides), RunMode.RUN)
            section = composed.hydra
            check_composed(composed)
            if section.callbacks:
                raise InputError("hydra.callbacks run only in a sweep. Add --multirun.")
            if {"output_dir", "hydra.run.dir"} <= typed:
                raise InputError("output_dir and hydra.run.dir mean the same. Give one of them.")
            check_same_on_all_ranks(composed, "output_dir", "hydra.run.dir")
            HydraConfig.instance().set_config(composed)  # For ${hydra:...}
            folder = section.run.dir
            with open_dict(composed):
                del composed["hydra"]
            if folder and "output_dir" not in typed:
                composed.output_dir = folder
            return checked(composed, self.stated_keys(overrides, section)), section

    def stated_keys(self, overrides: Sequence[str], hydra_section: Any) -> frozenset[str]:
        """Those in the command and in the user's own files, and not in our recipes."""
        stated = set(keys_of(overrides))
        if self.file:
            stated |= _stated_in(_read(self.file))
        for group, option in hydra_section.runtime.choices.items():
            files = (folder / group / f"{option}.yaml" for folder in self.folders)
            if (file := next(filter(Path.is_file, files), None)) and file.stat().st_size:
                is_section = group in Config.__dataclass_fields__
                settings = OmegaConf.to_container(OmegaConf.load(file))
                assert isinstance(settings, dict)
                is_section = is_section and group not in settings
                stated |= {group, *_stated_in({group: settings} if is_section else settings)}
        return frozenset(stated)


def _stated_in(settings: Mapping[Any, Any]) -> set[str]:
    """A file that lists every setting, as --cfg prints them, states only what is no default."""
    flat = flattened(settings)
    for entry in settings.get("defaults", ()):
        if isinstance(entry, dict):  # It chooses an option, as in "override /backbone: ir".
            flat |= {key.split()[-1].lstrip("/"): option for key, option in entry.items()}
    if not settings.keys() >= {"seed", "backbone", "checkpoint", "log", "wandb"}:
        return set(flat)
    backbone = _read(config_folder() / "backbone" / "small.yaml")
    optimizers = (config_folder() / "optimizer").glob(f"{flat.get('optimizer.name')}.yaml")
    defaults = flattened({"backbone": backbone, "optimizer": next(map(_read, optimizers), {})})
    defaults["data.synthetic_images"] = DataConfig.synthetic_images
    return {key for key, value in flat.items() if key not in defaults or defaults[key] != value}


def check_composed(composed: Any) -> None:
    if not {"output_dir", "train"} <= set(composed):
        raise InputError(
            "The file of --config-name has a defaults list that does not build on the trainer's "
            "settings. Start that list with: - train"
        )
    if composed.hydra.job.chdir:
        raise InputError(
            "hydra.job.chdir=true would change what relative paths mean. Leave it out: a run "
            "writes only to its own folder anyway."
        )


def check_same_on_all_ranks(composed: Any, *keys: str) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        for key in keys:
            if "${now:" in str(as_written(composed, key)):
                raise InputError(
                    f"{key} holds ${{now:...}}, which each process would read from its own clock. "
                    "Let the shell fill in the time, as in $(date +%F-%H%M)."
                )


def as_written(composed: Any, key: str) -> Any:
    """A setting with its ${...} left in."""
    parent, _, name = key.rpartition(".")
    return dict(OmegaConf.select(composed, parent).items_ex(resolve=False)).get(name)
