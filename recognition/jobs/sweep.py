"""--multirun, through Hydra's own sweepers and launchers."""

import hashlib
import os
import re
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from recognition.config import LONGEST_WAIT, flattened, must_match
from recognition.distributed import choose_device, process_group
from recognition.errors import InputError
from recognition.jobs.composition import (
    Composer,
    as_written,
    check_composed,
    check_same_on_all_ranks,
    in_hydras_grammar,
    key_of,
    keys_of,
    quoted,
)
from recognition.jobs.endings import keeping_signal_handlers
from recognition.jobs.job import Job
from recognition.runs.best import Metric
from recognition.runs.folder import RunLayout
from recognition.runs.migration import default_output_dir
from recognition.storage import is_url
from recognition.terminal import remark

_LONGEST_NAME = 100


def wants_sweep(composer: Composer, overrides: Sequence[str]) -> bool:
    """Whether hydra.mode asks for one. Only the user's own files can hide that."""
    if composer.folders or "hydra.mode" in keys_of(overrides):
        with suppress(InputError), composer.opened(overrides) as (hydra, name):
            return hydra.get_mode(name, in_hydras_grammar(overrides, True)) == RunMode.MULTIRUN
    return False


def run_sweep(composer: Composer, overrides: Sequence[str], processes: int) -> Any:
    """Returns what the sweeper does. Under torchrun, all ranks go through the jobs together."""
    typed = keys_of(overrides)
    if "hydra.run.dir" in typed:
        raise InputError("hydra.run.dir names one run's folder. For a sweep, set hydra.sweep.dir.")
    overrides = [*in_hydras_grammar(overrides, sweeping=True), "hydra.mode=MULTIRUN"]
    with composer.opened(overrides) as (hydra, name), keeping_signal_handlers():
        parsed = OverridesParser.create(hydra.config_loader).parse_overrides(overrides)
        fixed = keys_of(
            str(override.input_line) for override in parsed if not override.is_sweep_override()
        )
        OmegaConf.register_new_resolver("job_folder", partial(_job_folder, fixed), replace=True)
        common = hydra.compose_config(name, overrides, RunMode.MULTIRUN)
        check_composed(common)
        check_same_on_all_ranks(common, "output_dir", "hydra.sweep.dir", "hydra.sweep.subdir")
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            _check_ranks_can_share(common.hydra, processes)
        overrides += _direction(common, typed)
        if os.environ.get("RANK", "0") != "0":
            overrides.append("hydra.hydra_logging.root.level=ERROR")
        if is_url(common.hydra.sweep.dir):
            raise InputError("hydra.sweep.dir is a local folder. Give the URL as output_dir.")
        url = as_written(common, "output_dir")
        shared_url = url.rstrip("/") if is_url(url) and "${" not in url else None
        if not (folder := common.hydra.sweep.dir):
            folder = _sweep_folder(common)
            overrides.append(f"hydra.sweep.dir={quoted(folder)}")
        if not as_written(common, "hydra.sweep.subdir"):
            overrides.append("hydra.sweep.subdir=${job_folder:}")
        # A launcher answers KeyboardInterrupt by killing its jobs, before they have saved.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        device = choose_device(common.train.device if "WORLD_SIZE" in os.environ else "cpu")
        with process_group(device, min(common.train.timeout_seconds, LONGEST_WAIT)):
            job = Job(composer, processes, os.getpid(), shared_url)
            results = hydra.multirun(name, job, overrides)
    has_runs = any(map(Path.is_dir, Path(folder).glob("*")))  # Not if output_dir is swept.
    place = shared_url or (folder if has_runs else "FOLDER")
    remark(f"The sweep has ended. To compare: recognition runs {place}")
    return results


def _direction(common: Any, typed: frozenset[str]) -> list[str]:
    """Sweepers minimise unless they are told."""
    saving = common.checkpoint
    is_lower_better = Metric.named(saving.best_metric or "", saving.best_direction).is_lower_better
    settings = {
        "hydra.sweeper.direction": "minimize" if is_lower_better else "maximize",  # Optuna
        "hydra.sweeper.optim.maximize": not is_lower_better,  # Nevergrad
        "hydra.sweeper.ax_config.experiment.minimize": is_lower_better,
    }
    return [
        f"{key}={value}"
        for key, value in settings.items()
        if key not in typed and OmegaConf.select(common, key) is not None
    ]


def _check_ranks_can_share(section: Any, processes: int) -> None:
    choices = section.runtime.choices
    if processes > 1 or {choices["hydra/launcher"], choices["hydra/sweeper"]} != {"basic"}:
        raise InputError(
            "Under torchrun, every process would launch jobs of its own. Start this sweep with "
            "python train.py --multirun --nproc-per-node=N, which gives each job N processes."
        )


def _sweep_folder(common: Any) -> str:
    """The same for the same command, and when values are added to the sweep."""
    written = as_written(common, "output_dir")
    is_folder = written and "${" not in written and not is_url(written)
    if is_folder and not RunLayout(Path(written)).config.exists():
        return os.path.expanduser(written)  # noqa: PTH111
    settings: Any = OmegaConf.to_container(common)
    del settings["hydra"]
    flat = flattened(settings)
    # Sets are told apart by path here, as no job has opened them yet.
    paths = ("data.root", "data.exclude", "data.synthetic_classes", "teacher.model", "teacher.data")
    identity = must_match(flat) | {key: flat.get(key) for key in paths}
    return str(default_output_dir("sweep", identity))


def _job_folder(fixed_keys: frozenset[str], *, _root_: Any) -> str:
    """Named after the swept values, and not the job's number or the time, so that it resumes."""
    swept = sorted(
        override for override in _root_.hydra.overrides.task if key_of(override) not in fixed_keys
    )
    written = str(as_written(_root_, "output_dir"))
    is_own = "output_dir" in keys_of(swept) or ("${" in written and "${hydra:" not in written)
    if is_own and not is_url(written):
        return str(Path(_root_.output_dir).expanduser().absolute())
    # Without "=" and ",", which would need quotes when the folder is named in a command.
    name = "_".join(override.lstrip("+").replace("=", "-", 1) for override in swept) or "job"
    plain = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII)[:_LONGEST_NAME].strip("_")
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:8]
    return name if plain == name else f"{plain}-{digest}"
