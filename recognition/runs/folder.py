"""A run's folder: its layout, and the checks that it is this job's alone and seen by all hosts."""

import json
import logging
import os
import re
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml  # type: ignore[import-untyped]
from filelock import FileLock, Timeout

from recognition.distributed import failing_together, gather_json, rank, world_size
from recognition.errors import InputError, PassingError
from recognition.files import atomic_path, remove, write_text_atomically
from recognition.models.folder import (
    BEST,
    BEST_RECORD,
    CHECKPOINTS,
    DESCRIPTION_FILE,
    FINAL_MODEL,
    checkpoints_in,
    latest_model_folder,
    read_model_folder,
)
from recognition.models.recommended import METRICS_FILE
from recognition.runs.checkpoint_files import MANIFEST

logger = logging.getLogger(__name__)
_CONFIG_HEADER = "# The settings of this run's latest start.\n"
# A job that was just stopped may still be saving, and a network file system may lag.
_PATIENCE_SECONDS = 10.0
_NEVER_SAVED = "none"
AVERAGE = "average"  # the averaged model, in a run or in the checkpoint at which it was best


class Parent(NamedTuple):
    """The checkpoint that a run continues. The run's own checkpoints repeat this."""

    checkpoint: str = ""
    step: int = 0
    data_shift: int = 0  # step k takes batch k + this, as the batch or the set may have changed
    joint: tuple[int, float] | None = None  # of the schedule
    changes: Mapping[str, list[Any]] = {}  # the earlier value and the new, by key

    @staticmethod
    def of(manifest: Mapping[str, Any]) -> "Parent":
        return Parent(**manifest.get("parent", {}))


NO_PARENT = Parent()


class RunLayout:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / METRICS_FILE
        self.class_names = path / "classes.jsonl"
        self.unreadable = path / "unreadable.txt"
        self.checkpoints = path / CHECKPOINTS
        self.best = path / BEST
        self.best_record = path / BEST_RECORD
        self.incidents = path / "incidents.jsonl"
        self.inherited = path / "inherited"  # the best model of a fine-tune that this run continues
        self.model = path / FINAL_MODEL
        self.average = path / AVERAGE
        self.parent = path / "parent.json"
        self.lock = path / ".recognition.lock"
        self.saved_step = path / ".saved-step"  # that of the newest checkpoint, wherever that is

    @staticmethod
    def around(folder: Path) -> "RunLayout":
        """The run whose final model or checkpoint `folder` is, or else `folder` as a run."""
        folder = _holder(folder)
        run, outer = RunLayout(folder.parent), RunLayout(folder.parent.parent)
        if folder.parent == outer.checkpoints:
            return outer
        return run if folder in (run.model, run.inherited) else RunLayout(folder)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def earlier_metrics(self, attempt: int) -> Path:
        return self.path / f"metrics-attempt-{attempt}.jsonl"

    def stored_settings(self) -> dict[str, Any]:
        """Those of the latest start, or nothing."""
        with suppress(OSError, yaml.YAMLError):
            if isinstance(settings := yaml.safe_load(self.config.read_bytes()), dict):
                return settings
        return {}

    def saved_checkpoints(self) -> dict[int, Path]:
        """By step, the newest first."""
        return checkpoints_in(self.path)


def _holder(folder: Path) -> Path:
    """The run or checkpoint that holds an averaged model. Any other folder stands for itself."""
    is_average = folder.name == AVERAGE and (folder / DESCRIPTION_FILE).is_file()
    return folder.parent if is_average else folder


def checkpoint_of(source: str | Path) -> Path | None:
    """The one that a run, a model in it or `best` stands for. A run's is its newest."""
    if (folder := latest_model_folder(source)) is None:
        return None
    folder = _holder(folder.resolve())
    if (folder / MANIFEST).is_file():
        return folder
    run = RunLayout.around(folder)
    is_final = folder in (run.path, run.model)
    return next(iter(run.saved_checkpoints().values()), None) if is_final else None


def _sign(lock: int) -> None:
    os.write(lock, f"process {os.getpid()} on {socket.gethostname()}".encode())


class RunFolder(RunLayout):
    def __init__(self, path: Path) -> None:
        super().__init__(path.expanduser().resolve())

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """All ranks enter. Rank 0 holds a lock, which the system frees however the job ends."""
        with ExitStack() as stack:
            with failing_together():
                if rank() == 0:
                    self._lock(stack)
                    self._remove_leftovers()
            if world_size() > 1:
                self._check_all_ranks_see_it()
            yield

    def check_apart_from(self, source: str) -> None:
        if self.path == RunLayout.around(Path(source).expanduser().resolve()).path:
            raise InputError(
                f"output_dir {self.path} is the run of continue_from, which is never changed. "
                "Choose another output_dir."
            )

    def check_unused(self) -> None:
        """For a run with no checkpoint: starting it must not overwrite anything of value."""
        with failing_together():
            if rank() == 0:
                self._check_unused()

    def has_whole_model(self) -> bool:
        """A damaged one is moved out of the way. All ranks call it."""
        is_whole = False
        with failing_together():
            if rank() == 0 and self.model.exists():
                with suppress(InputError, FileNotFoundError, NotADirectoryError):
                    is_whole = bool(read_model_folder(self.model))
                if not is_whole:
                    aside = self.model.rename(self.path / f"damaged-{os.urandom(2).hex()}-model")
                    logger.warning(
                        f"{self.model} is not a whole model, so the run goes on from its "
                        f"checkpoint. That folder is now {aside}, which you can delete."
                    )
        return gather_json(is_whole)[0]

    def describe(self, config_yaml: str, class_names: Iterable[str]) -> None:
        with failing_together():
            if rank() == 0:
                write_text_atomically(self.config, _CONFIG_HEADER + config_yaml)
                with atomic_path(self.class_names) as partial:
                    write_class_names(partial, class_names)

    def inherit(self, parent: Parent) -> None:
        """With the parent's lines, this folder alone holds the whole history."""
        with failing_together():
            if rank() == 0:
                write_text_atomically(self.parent, json.dumps(parent._asdict(), indent=1) + "\n")
                if (earlier := RunLayout.around(Path(parent.checkpoint)).metrics).is_file():
                    write_text_atomically(self.metrics, earlier.read_text("utf-8", "replace"))

    def _check_unused(self) -> None:
        is_ours = self.config.is_file() and self.config.read_bytes().startswith(
            _CONFIG_HEADER.encode()
        )
        written = self.config, self.metrics, self.class_names, self.unreadable, self.parent
        ours_to_replace = (
            [] if is_ours else [*written, self.inherited, self.best_record, self.incidents]
        )
        for path in (self.model, self.average, *ours_to_replace):
            if path.exists():
                raise InputError(
                    f"{path} exists, but there is no checkpoint to resume from. Choose another "
                    "output_dir, or move it away."
                )
        lines = records(self.metrics) if self.metrics.exists() else ()
        logged = max((record["step"] for record in lines), default=0)
        saved = self.saved_step.read_text().strip() if self.saved_step.exists() else _NEVER_SAVED
        if saved != _NEVER_SAVED:
            raise InputError(
                f"This run has saved step {saved}, but {self.checkpoints} holds no checkpoint. "
                "Mount or move them back to resume. To start again, choose another output_dir."
            )
        if logged:
            aside = next(path for path in map(self.earlier_metrics, count(1)) if not path.exists())
            self.metrics.rename(aside)
            logger.warning(
                f"An earlier start ended at about step {logged:,} without a checkpoint, so the "
                f"run starts again. Its lines are now in {aside}."
            )

    def _remove_leftovers(self) -> None:
        """Only what a killed job of ours can have left."""
        names = "|".join(re.escape(path.name) for path in vars(self).values() if path != self.path)
        patterns = {
            self.path: rf"[0-9a-f]{{8}}-({names})|seen-[0-9a-f]{{16}}",
            self.checkpoints: r"(step|old)-[0-9]+",
        }
        for folder, pattern in patterns.items():
            for path in folder.glob(".partial-*"):
                if re.fullmatch(pattern, path.name.removeprefix(".partial-")):
                    remove(path)

    def _lock(self, stack: ExitStack) -> None:
        file = self.lock
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file.open("a").close()
        except OSError as error:
            raise InputError(
                f"output_dir {self.path} cannot be written ({error.strerror}). "
                "Choose another folder."
            ) from error
        try:
            # A soft lock would outlive a killed job, and bar its restart.
            stack.enter_context(
                FileLock(file, _PATIENCE_SECONDS, fallback_to_soft=False, on_acquired=_sign)
            )
        except Timeout:
            raise PassingError(
                f"Another job ({file.read_text()}) is already running in {self.path}. "
                "Wait for it, or choose another output_dir. If its host is gone, a network file "
                f"system can keep its lock for minutes: try again, or delete {file}."
            ) from None
        except OSError as error:
            logger.warning(
                f"{self.path} cannot be locked ({error.strerror}), so a second job in it "
                "would go unnoticed."
            )

    def _check_all_ranks_see_it(self) -> None:
        token = f".partial-seen-{os.urandom(8).hex()}"
        with failing_together():
            if rank() == 0:
                (self.path / token).touch()
        probe, deadline = self.path / gather_json(token)[0], time.monotonic() + _PATIENCE_SECONDS
        try:
            with failing_together():
                while not probe.exists():
                    if time.monotonic() > deadline:
                        raise InputError(
                            f"output_dir {self.path} on rank {rank()} ({socket.gethostname()}) is "
                            "not the folder that rank 0 sees. Every rank writes its part of a "
                            "checkpoint, so choose a file system that all hosts share."
                        )
                    time.sleep(0.1)
        finally:
            if rank() == 0:
                probe.unlink(missing_ok=True)


def records(path: Path, warns: bool = True) -> Iterator[dict[str, Any]]:
    """The lines of a metrics.jsonl."""
    skipped = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                record = json.loads(line)
            except ValueError:
                record = None
            if isinstance(record, dict) and isinstance(record.get("step"), int | float):
                yield record
            elif line.strip():
                skipped.append(number)
    if skipped and warns:
        logger.warning(
            f"{path}: the curves leave out {len(skipped):,} line(s), such as line {skipped[0]}, "
            "that are not a JSON object with a step."
        )


def write_class_names(path: Path, names: Iterable[str]) -> None:
    with path.open("w", encoding="ascii") as file:
        file.writelines(f"{json.dumps(name)}\n" for name in names)
