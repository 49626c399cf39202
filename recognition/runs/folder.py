"""A run's folder: its layout, and what a job does in it."""

import json
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import yaml  # type: ignore[import-untyped]

from recognition.distributed import failing_together, gather_json, rank
from recognition.errors import InputError
from recognition.files import atomic_path, flush_to_disk, remove, write_text_atomically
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
from recognition.models.remote import model_path
from recognition.runs.checkpoint_files import MANIFEST
from recognition.storage import fetched
from recognition.storage.lease import LEASE_FILE, Lease

logger = logging.getLogger(__name__)
_CONFIG_HEADER = "# The settings of this run's latest start.\n"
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


class RunFolder(RunLayout):
    """On a disk. In other storage, `MirroredRunFolder` has its own ways to change files."""

    def __init__(self, path: Path, lease: Lease | None = None) -> None:
        super().__init__(path)
        self.name, self._lease = str(path), lease

    @property
    def is_struggling(self) -> bool:
        """Whether a write has failed, and is being tried again."""
        return False

    def check_held(self) -> None:
        """Raises if another job has taken over."""
        if self._lease and rank() == 0:
            self._lease.check()

    def holds(self, path: Path) -> bool:
        return path.exists()

    def names_in(self, folder: Path) -> set[str]:
        return {path.name for path in folder.glob("*")}

    def delete(self, path: Path) -> None:
        if path.parent == self.checkpoints:  # A half-deleted one must never be taken for whole.
            path = path.rename(path.with_name(f".partial-old-{path.name.removeprefix('step-')}"))
        remove(path)

    def move(self, path: Path, destination: Path) -> None:
        path.rename(destination)

    def store_part(self, written: Collection[Path], checkpoint: Path) -> None:
        """Make this rank's files of a checkpoint last. On a disk, they do already."""

    def finish_checkpoint(self, unfinished: Path, final: Path, names: Iterable[str]) -> None:
        """`names` are those of all ranks' files."""
        self.check_held()
        unfinished.rename(final)
        flush_to_disk(final.parent)

    def publish(self) -> None:
        """Make all that was written last. On a disk, it does already."""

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
                fetched(self.model)  # A store that is away is no damage.
                with suppress(InputError, FileNotFoundError, NotADirectoryError):
                    is_whole = bool(read_model_folder(self.model))
                if not is_whole:
                    aside = self.path / f"damaged-{os.urandom(2).hex()}-model"
                    self.move(self.model, aside)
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
                self.publish()

    def inherit(self, parent: Parent) -> None:
        """With the parent's lines, this folder alone holds the whole history."""
        with failing_together():
            if rank() == 0:
                write_text_atomically(self.parent, json.dumps(parent._asdict(), indent=1) + "\n")
                if (earlier := RunLayout.around(model_path(parent.checkpoint)).metrics).is_file():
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
            if self.holds(path):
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
            aside = next(
                path for path in map(self.earlier_metrics, count(1)) if not self.holds(path)
            )
            self.move(self.metrics, aside)
            logger.warning(
                f"An earlier start ended at about step {logged:,} without a checkpoint, so the "
                f"run starts again. Its lines are now in {aside}."
            )

    def remove_leftovers(self) -> None:
        """Only what a killed job of ours can have left."""
        own = [path.name for path in vars(RunLayout(self.path)).values() if path != self.path]
        names = "|".join(map(re.escape, [*own, LEASE_FILE, "trial"]))
        patterns = {
            self.path: rf"[0-9a-f]{{8}}-({names})|seen-[0-9a-f]{{16}}",
            self.checkpoints: r"(step|old)-[0-9]+",
        }
        for folder, pattern in patterns.items():
            for path in folder.glob(".partial-*"):
                if re.fullmatch(pattern, path.name.removeprefix(".partial-")):
                    remove(path)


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
