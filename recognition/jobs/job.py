"""One job: alone, or as a part of a sweep in whichever process the launcher has put it."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override

from recognition.backbones import allowing_code
from recognition.config import Config, as_yaml
from recognition.distributed import failing_together, gather_json, rank
from recognition.errors import InputError
from recognition.jobs.composition import Composer
from recognition.jobs.endings import (
    Ending,
    catching_stop_signals,
    keeping_signal_handlers,
    reporting_once,
    tell_launcher,
)
from recognition.jobs.launcher import main as launch
from recognition.jobs.schemas import checked
from recognition.models.remote import model_path
from recognition.runs.results import read_run
from recognition.storage import is_url
from recognition.terminal import remark
from recognition.training.run import train


@dataclass(frozen=True)
class Job:
    composer: Composer
    processes: int
    sweeper_pid: int
    shared_url: str | None = None  # the `output_dir` below which all jobs have their runs

    def __call__(self, composed: Any) -> float | None:
        """Start or resume the run, and return its best figure, or None if it has no eval.sets."""
        section = HydraConfig.get()
        folder, parent = Path(section.runtime.output_dir), multiprocessing.parent_process()
        in_pool = parent is not None and parent.pid == self.sweeper_pid
        group = os.environ.get("WANDB_RUN_GROUP") or Path(section.sweep.dir).absolute().name
        try:
            with reporting_once(), env_override({"WANDB_RUN_GROUP": group}):
                if self.shared_url:
                    composed.output_dir = f"{self.shared_url}/{folder.name}"
                elif not is_url(composed.output_dir):
                    composed.output_dir = str(folder)
                with self.composer.opened(section.overrides.task):
                    config = checked(
                        composed, self.composer.stated_keys(section.overrides.task, section)
                    )
                with _following(self.sweeper_pid) if in_pool else nullcontext():
                    is_alone = self.processes == 1
                    status = run_job(config) if is_alone else _launch(config, self.processes)
        except SystemExit as failure:  # Its cause has been shown.
            status = failure.code if isinstance(failure.code, int) else 1
        if status == 128 + signal.SIGUSR2 and callable(signal.getsignal(signal.SIGUSR2)):
            signal.raise_signal(signal.SIGUSR2)  # The run is saved, so submitit may queue it again.
        # An exit ends the sweep, and in a pool it would also kill the other jobs.
        if status > 128 and not in_pool:
            raise SystemExit(status)
        if status:
            raise InputError(
                f"The job in {composed.output_dir} did not finish, for the reason shown above. "
                "The same command resumes it, and skips the jobs that did."
            )
        value = None
        with failing_together():
            best = read_run(model_path(composed.output_dir)).best if rank() == 0 else None
            if best and (value := best.value) is not None:
                remark(f"The best {best.metric} is {value:.4f}, at step {best.step:,}.")
        return gather_json(value)[0]


def run_job(config: Config) -> int:
    """Returns the exit status: 0, or 128 + the signal that stopped the run."""
    with allowing_code(config.allowed_classes):
        stop_signal = train(config, catching_stop_signals).stop_signal
    if stop_signal:
        tell_launcher(Ending.INTERRUPTED if stop_signal == signal.SIGINT else Ending.SAVED)
    return 128 + stop_signal if stop_signal else 0


@contextmanager
def _following(sweeper_pid: int) -> Iterator[None]:
    """Save and stop if the sweeper dies. A pool's worker would live on, and keep the run's lock."""
    ended = threading.Event()

    def is_orphan() -> bool:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(sweeper_pid).status() == psutil.STATUS_ZOMBIE
        return True

    def watch() -> None:
        while not ended.wait(0.1):
            if is_orphan():
                os.kill(os.getpid(), signal.SIGTERM)
                return

    try:
        if not is_orphan():
            threading.Thread(target=watch, name="follow-sweeper", daemon=True).start()
            yield
    finally:
        ended.set()
        if is_orphan():
            sys.stdout.flush()
            os._exit(128 + signal.SIGTERM)


def _launch(config: Config, processes: int) -> int:
    """Be the job's torchrun, so that its processes save and stop if this one is killed."""
    # Said again, as a file of all the settings does not show that a default was stated.
    settings = {f"backbone.{key}": value for key, value in config.backbone.items()}
    settings["optimizer.lr"] = config.optimizer.lr
    overrides = [
        f"{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in settings.items()
        if config.states(key) or (key == "backbone.name" and config.states("backbone"))
    ]
    environment = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    with tempfile.TemporaryDirectory() as scratch, keeping_signal_handlers():
        file = Path(scratch, "job.yaml")
        file.write_text(as_yaml(config), encoding="utf-8")
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
        command = ["-m", "recognition.train", f"--config-name={file}", *overrides]
        with env_override(environment):
            return launch([*options, *command])
