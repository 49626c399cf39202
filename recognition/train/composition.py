"""Hydra's composition, and the checked config that comes of it.

Hydra and the schema are imported late, as --help lists the groups and must not wait for PyTorch.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recognition.errors import InputError
from recognition.train.overrides import in_hydras_grammar, keys_of

if TYPE_CHECKING:
    from recognition.config import Config


def config_folder() -> Path:
    """The checkout's configs, or else the wheel's."""
    package = Path(__file__).resolve().parents[1]
    in_checkout = (package.parent / "train.py").is_file() and (package.parent / "configs").is_dir()
    return (package.parent if in_checkout else package) / "configs"


def compose_config(overrides: Sequence[str], extra_folder: Path | None = None) -> "Config":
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
        import yaml  # type: ignore[import-untyped]
        from hydra import version
        from hydra._internal.hydra import Hydra
        from hydra._internal.utils import create_config_search_path
        from hydra.core.config_search_path import SearchPathQuery
        from hydra.core.config_store import ConfigStore
        from hydra.core.hydra_config import HydraConfig
        from hydra.errors import HydraException
        from omegaconf.errors import OmegaConfBaseException

        from recognition.config import SCHEMAS
        from recognition.train import mistakes, settings_file

        version.setbase("1.3")
        for (group, name), schema in SCHEMAS.items():
            ConfigStore.instance().store(group=group, name=name, node=schema)
        # As @hydra.main does it. That would also have every rank make a folder and a log.
        search_path = create_config_search_path(str(config_folder()))
        for folder in self.folders:
            search_path.prepend("command-line", f"file://{folder}", SearchPathQuery("schema"))
        outer = HydraConfig.instance().cfg
        try:
            root = config_folder() / "train.yaml"
            name = settings_file.store(self.file, root) if self.file else root.stem
            yield Hydra("train", settings_file.Loader(search_path)), name
        except InputError:
            raise
        except (
            HydraException,
            OmegaConfBaseException,
            yaml.YAMLError,
            ValueError,
            OverflowError,
        ) as error:
            message = mistakes.explain(error, overrides, [*self.folders, config_folder()])
            raise InputError(f"{self.file}: {message}" if self.file else message) from error
        finally:
            HydraConfig.instance().cfg = outer

    def single_run(self, overrides: Sequence[str]) -> tuple["Config", Any]:
        """The checked config, and Hydra's own section."""
        from hydra.core.hydra_config import HydraConfig
        from hydra.types import RunMode
        from omegaconf import open_dict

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
            return checked(composed, typed), section


def checked(composed: Any, typed_keys: frozenset[str]) -> "Config":
    """From composed settings without Hydra's section."""
    from omegaconf import OmegaConf, open_dict

    from recognition.backbones import BACKBONE_NAMES
    from recognition.config import Config, flattened
    from recognition.train.mistakes import not_a_setting

    if "backbone.type" in typed_keys and composed.backbone.get("name") in BACKBONE_NAMES:
        # The class replaces the group's option, of which only the sizes still mean something.
        kept = typed_keys | {"backbone.embedding_dim", "backbone.image_size"}
        with open_dict(composed):
            for key in [own for own in composed.backbone if f"backbone.{own}" not in kept]:
                del composed.backbone[key]
    config = OmegaConf.to_object(composed)
    assert isinstance(config, Config)
    # With "+", Hydra adds any key, even one that nothing will read.
    given: Any = OmegaConf.to_container(composed)
    if unknown := sorted(flattened(given).keys() - flattened(asdict(config)).keys()):
        raise InputError(not_a_setting(unknown[0]))
    config.typed_keys = typed_keys
    return config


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
    for key in keys if int(os.environ.get("WORLD_SIZE", "1")) > 1 else ():
        if "${now:" in str(as_written(composed, key)):
            raise InputError(
                f"{key} holds ${{now:...}}, which each process would read from its own clock. "
                "Let the shell fill in the time, as in $(date +%F-%H%M)."
            )


def as_written(composed: Any, key: str) -> Any:
    """A setting with its ${...} left in."""
    from omegaconf import OmegaConf

    parent, _, name = key.rpartition(".")
    return dict(OmegaConf.select(composed, parent).items_ex(resolve=False)).get(name)
