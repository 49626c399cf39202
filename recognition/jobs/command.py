"""The arguments of train.py, and what each of its modes does."""

import argparse
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from recognition.errors import InputError
from recognition.jobs import config_folder

if TYPE_CHECKING:
    from recognition.jobs.composition import Composer

_CFG_PARTS = ("job", "hydra", "all")
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    follow_launcher()
    # After the arguments, so that --help does not wait for PyTorch.
    from recognition.jobs.composition import Composer
    from recognition.jobs.endings import reporting_once

    with reporting_once():
        composer = Composer.find(arguments.config_name, arguments.config_dir, arguments.config_path)
        if arguments.shell_completion or arguments.info or arguments.cfg:
            _show(composer, arguments)
            return 0
        return _train(composer, arguments)


def _train(composer: "Composer", arguments: argparse.Namespace) -> int:
    from hydra.core.utils import env_override

    from recognition.jobs.job import run_job
    from recognition.jobs.sweep import run_sweep, wants_sweep

    overrides = arguments.overrides
    if arguments.multirun or wants_sweep(composer, overrides):
        run_sweep(composer, overrides, arguments.nproc_per_node or 1)
        return 0
    if arguments.nproc_per_node:
        raise InputError(
            "--nproc-per-node is for the jobs of --multirun. Start one run with: torchrun "
            f"--standalone --nproc-per-node={arguments.nproc_per_node} train.py"
        )
    config, hydra = composer.single_run(overrides)
    with env_override(hydra.job.env_set):
        return run_job(config)


def _show(composer: "Composer", arguments: argparse.Namespace) -> None:
    from omegaconf import OmegaConf

    from recognition.config import as_yaml
    from recognition.jobs.composition import in_hydras_grammar

    if arguments.cfg == "job" and not arguments.package:
        print(as_yaml(composer.single_run(arguments.overrides)[0]), end="")
        return
    overrides = in_hydras_grammar(arguments.overrides)
    with composer.opened(overrides) as (hydra, name):
        if arguments.shell_completion:
            if not OmegaConf.from_dotlist(overrides).keys() & {"install", "uninstall", "query"}:
                raise InputError(
                    'Name the shell, as in: eval "$(python train.py -sc install=bash)"'
                )
            hydra.shell_completion(name, overrides)
        elif arguments.info:
            hydra.show_info(arguments.info, name, overrides)
        else:
            hydra.show_cfg(name, overrides, arguments.cfg, arguments.package, arguments.resolve)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, words = _parser(), list(argv)
    if os.environ.get("WANDB_SWEEP_ID"):  # `wandb agent` writes a setting as --key=value.
        words = [word[2:] if re.match(r"--(?!cfg=)\+*[\w./]+=", word) else word for word in words]
    for place, word in enumerate(words):
        following = words[place + 1 : place + 2]
        if word in ("--cfg", "-c") and not set(following) & set(_CFG_PARTS):
            words[place] = "--cfg=job"  # Or the first override would be taken for the part.
    arguments = parser.parse_intermixed_args(words)
    if arguments.allow_code:
        arguments.overrides.append(f"allow_code=[{','.join(arguments.allow_code)}]")
    if not arguments.cfg and (arguments.resolve or arguments.package):
        parser.error("--resolve and --package go with --cfg")
    if arguments.nproc_per_node is not None and not 1 <= arguments.nproc_per_node <= 1024:
        parser.error("--nproc-per-node takes a number from 1 to 1024")
    return arguments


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
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.root=PATH")
    mode("--multirun", "-m", action="store_true", help="sweep, as in: -m seed=0,1")
    add("--nproc-per-node", type=int, metavar="N", help="with --multirun: processes for each job")
    meaning = "print all settings, and exit"
    mode("--cfg", "-c", nargs="?", const="job", choices=_CFG_PARTS, help=meaning)
    add("--resolve", action="store_true", help="with --cfg: fill in every ${...}")
    add("--package", "-p", metavar="KEY", help="with --cfg: print only this section")
    meaning = "the settings to start from, such as a run's config.yaml"
    add("--config-name", "-cn", metavar="FILE", help=meaning)
    meaning = "a folder with more options for the groups"
    add("--config-dir", "-cd", type=Path, metavar="FOLDER", help=meaning)
    meaning = "the folder that holds --config-name"
    add("--config-path", "-cp", type=Path, metavar="FOLDER", help=meaning)
    meaning = "let init_from and teacher.model be models of this class; may be repeated"
    add("--allow-code", action="append", metavar="MODULE.CLASS", help=meaning)
    meaning = "show how Hydra composes the settings, and exit"
    mode("--info", "-i", nargs="?", const="all", choices=_INFO_TOPICS, help=meaning)
    meaning = 'for tab completion: eval "$(python train.py -sc install=bash)"'
    mode("--shell-completion", "-sc", action="store_true", help=meaning)
    return parser


def follow_launcher() -> None:
    """Take torchrun's death for a SIGTERM. SIGKILL, and by default SIGUSR1, end only torchrun."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, name="follow-launcher", daemon=True).start()
