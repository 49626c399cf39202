"""The training command: Hydra overrides in, a run's folder out."""

import argparse
import difflib
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recognition.errors import InputError
from recognition.training.stopping import follow_launcher

if TYPE_CHECKING:
    from recognition.config import Config

_PATH_KEYS = (
    *("data.root", "data.exclude", "data.images", "eval.sets", "init_from", "output_dir"),
    *("teacher.model", "teacher.data", "train.frozen"),
)
# A value in quotes, or a list with such an item.
_QUOTED_VALUE = re.compile(r"(\[(.*,)?)?\s*['\"]")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_intermixed_args(argv)
    if arguments.cfg and "job" in arguments.overrides:  # Hydra's own spelling is --cfg job.
        arguments.overrides.remove("job")
    follow_launcher()
    # After the arguments, so that --help does not wait for PyTorch.
    from recognition.config import as_yaml
    from recognition.training.failure import reporting_once
    from recognition.training.run import train

    with reporting_once():
        config = compose_config(arguments.overrides, arguments.config_dir)
        if arguments.cfg:
            print(as_yaml(config), end="")
            return 0
        return train(config)


def config_folder() -> Path:
    """The checkout's configs, or else the wheel's."""
    package = Path(__file__).resolve().parent
    in_checkout = (package.parent / "train.py").is_file() and (package.parent / "configs").is_dir()
    return (package.parent if in_checkout else package) / "configs"


def compose_config(overrides: Sequence[str], extra_folder: Path | None = None) -> "Config":
    """Hydra's composition alone: its output folder and logging would be made by every rank."""
    from hydra import compose, initialize_config_dir
    from hydra.core.config_store import ConfigStore
    from hydra.errors import HydraException
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    from recognition.config import SCHEMAS, Config, flattened

    for (group, name), schema in SCHEMAS.items():
        ConfigStore.instance().store(group=group, name=name, node=schema)
    quoted = [_with_quoted_paths(override) for override in overrides]
    if extra_folder is not None:
        if not extra_folder.is_dir():
            raise InputError(f"--config-dir {extra_folder.absolute()} is not a folder.")
        quoted.append(f"hydra.searchpath=[{_quoted(f'file://{extra_folder.resolve()}')}]")
    try:
        with initialize_config_dir(str(config_folder()), version_base="1.3"):
            composed = compose("train", quoted)
            config = OmegaConf.to_object(composed)
    except InputError:
        raise
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        raise InputError(_explain(error)) from error
    assert isinstance(config, Config)
    # With "+", Hydra adds any key, even one that nothing will read.
    given: Any = OmegaConf.to_container(composed)
    if unknown := sorted(flattened(given).keys() - flattened(asdict(config)).keys()):
        raise InputError(_not_a_setting(unknown[0]))
    config.typed_keys = frozenset(own.partition("=")[0].lstrip("+~") for own in overrides)
    return config


def _with_quoted_paths(override: str) -> str:
    """Hydra's grammar refuses "=", brackets and most non-ASCII letters in a bare path."""
    key, _, value = override.partition("=")
    if key not in _PATH_KEYS or value in ("null", "[]") or _QUOTED_VALUE.match(value):
        return override
    if value.startswith("[") and value.endswith("]"):
        paths = [path.strip() for path in value[1:-1].split(",")]
    elif key in ("eval.sets", "train.frozen"):
        paths = [value] if value else []
    else:
        return f"{key}={_quoted(value)}"
    return f"{key}=[{','.join(path if path == 'null' else _quoted(path) for path in paths)}]"


def _quoted(text: str) -> str:
    return "'" + re.sub(r"(\\*)('|$)", lambda m: 2 * m[1] + (m[2] and "\\'"), text) + "'"


def _explain(error: BaseException) -> str:
    """Hydra's message without its internals."""
    text = str(error).split("Config search path:")[0].split("\nSee https://")[0].strip()
    if unknown := re.search(r"Could not override '([^']+)'", text):
        return _not_a_setting(unknown[1])
    if error.__cause__ is not None and str(error.__cause__) not in text:
        text += f"\n{error.__cause__}"
    lines = [line.strip() for line in text.splitlines() if "_type=" not in line and line.strip()]
    return "The settings are not valid. " + "\n  ".join(lines)


def _not_a_setting(name: str) -> str:
    from recognition.config import SCHEMAS

    keys = {key for (group, _), schema in SCHEMAS.items() for key in _keys(schema, group)}
    close = difflib.get_close_matches(name, keys - {name}, n=1, cutoff=0.75)
    hint = f" Did you mean {close[0]}?" if close else ""
    return f"{name} is not a setting of this run.{hint} Add --cfg to list them all."


def _keys(schema: Any, prefix: str | None) -> Iterator[str]:
    for name, field in getattr(schema, "__dataclass_fields__", {}).items():
        key = f"{prefix}.{name}" if prefix else name
        yield key
        yield from _keys(field.type, key)


def _parser() -> argparse.ArgumentParser:
    groups = sorted(folder for folder in config_folder().iterdir() if folder.is_dir())
    choices = [
        f"  {group.name}={'|'.join(sorted(file.stem for file in group.glob('*.yaml')))}"
        for group in groups
    ]
    parser = argparse.ArgumentParser(
        prog="train.py",
        description="Train a face embedding model. With no overrides, train the demo.\n"
        "The same command again resumes the run.",
        epilog="groups:\n" + "\n".join(choices),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.root=PATH")
    parser.add_argument("--cfg", action="store_true", help="print all settings, and exit")
    parser.add_argument("--config-dir", type=Path, help="a folder with more options for the groups")
    return parser


if __name__ == "__main__":
    sys.exit(main())
