"""A run's checkpoints: saving them atomically, keeping a few, and resuming from the newest."""

import json
import logging
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from recognition.config import KEYS_ADDED_LATER
from recognition.distributed import Group, failing_together, gather_json, rank, world_size
from recognition.errors import InputError
from recognition.files import flush_to_disk, naming_failures, remove, write_text_atomically
from recognition.models import Threshold
from recognition.models.folder import add_thresholds
from recognition.run_layout import RunLayout
from recognition.training.checkpoint.background import BackgroundWriter
from recognition.training.checkpoint.best import point_best_at
from recognition.training.checkpoint.format import (
    CheckpointReader,
    DamagedCheckpoint,
    write_manifest,
)
from recognition.training.checkpoint.state import RunState, Snapshot

logger = logging.getLogger(__name__)


def saved_settings(run: RunLayout) -> dict[str, Any] | None:
    """Those of the newest checkpoint that can be read. All ranks call it."""
    return _newest_manifest(run, CheckpointReader).get("settings")


def _newest_manifest(run: RunLayout, opener: Callable[[Path], CheckpointReader]) -> dict[str, Any]:
    """Its step and settings, as rank 0 finds them."""
    found = {}
    with failing_together():
        for folder in run.saved_checkpoints().values() if rank() == 0 else []:
            with suppress(DamagedCheckpoint):
                manifest = opener(folder).manifest
                found = {key: manifest[key] for key in ("step", "settings")}
                break
    return gather_json(found)[0]


class Checkpoints:
    """All ranks call each method together.

    A checkpoint must agree with `settings`, and with the `content` digest of the images if it has
    one. Without a `writer`, training waits for every save.
    """

    def __init__(
        self,
        run: RunLayout,
        settings: Mapping[str, Any],
        keep: int,
        content: str | None = None,
        writer: BackgroundWriter | None = None,
    ) -> None:
        self._run, self._keep, self._content, self._writer = run, keep, content, writer
        self._settings = json.loads(json.dumps(settings))
        self._saved_step: int | None = None  # or being saved
        self._best_step: int | None = None
        self._thresholds: tuple[Threshold, ...] = ()  # the best's, until they are written
        self._is_writing = self._has_warned = False
        self._pruning = threading.Lock()
        names = [path.name for path in run.saved_checkpoints().values()]
        self._candidates = [run.checkpoints / name for name in gather_json(names)[0]]

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows that a save in the background has. `wait` says why."""
        return self._writer is not None and self._writer.error is not None

    def newest_step(self) -> int | None:
        """Refuses other settings at once, before anything is built. None if the run is new."""
        step = _newest_manifest(self._run, self._open).get("step", 0)
        # If every manifest is damaged, `resume` says so.
        return step if self._candidates else None

    def resume(self, state: RunState) -> None:
        """Load the newest whole checkpoint."""
        damaged: dict[Path, str] = {}
        for folder in self._candidates:
            fault = None
            with failing_together():
                try:
                    state.read(self._open(folder))
                except DamagedCheckpoint as error:
                    fault = str(error)
            if faults := [found for found in gather_json(fault) if found]:
                damaged[folder] = faults[0]
                continue
            self._set_aside(damaged)
            self._saved_step = state.trainer.steps_done
            logger.info(f"Resuming from step {self._saved_step:,}.")
            return
        raise InputError(
            f"Every checkpoint in {self._run.checkpoints} is damaged: "
            f"{'; '.join(damaged.values())}. Restore one from a copy, or choose another "
            "output_dir to start again."
        )

    def prepare(self, state: RunState) -> None:
        """Get the memory for saves in the background, while training goes on."""
        self.wait()
        if self._writer is not None and self._writer.has_room(state.snapshot_bytes):
            self._writer.start(lambda _: state.reserve_copies())

    def save(self, state: RunState, *, background: bool = False) -> None:
        """The checkpoint appears whole or not at all. A step is saved only once."""
        step, writer = state.trainer.steps_done, self._writer
        if step != self._saved_step or not background:
            self.wait()
        if step == self._saved_step:
            return
        self._saved_step, self._is_writing = step, True
        if background and writer is not None and writer.has_room(state.snapshot_bytes):
            writer.start(partial(self._write, state.snapshot(lasting=True)))
        else:
            self._write(state.snapshot(lasting=False), None)

    def wait(self) -> None:
        """Until a save in the background is done."""
        if self._writer is not None:
            self._writer.wait()

    def keep_best(self, step: int | None, thresholds: tuple[Threshold, ...] = ()) -> None:
        """Never prune this step, and point the run's `best` at it once it is written."""
        with self._pruning:
            self._best_step, self._thresholds = step, thresholds
            if not self._is_writing:
                self._prune()

    def _write(self, snapshot: Snapshot, group: Group) -> None:
        step = snapshot.values["step"]
        final = self._run.checkpoint(step)
        unfinished = final.with_name(f".partial-{final.name}")
        try:
            with failing_together(group):
                unfinished.mkdir(parents=True, exist_ok=True)
                with naming_failures(final):
                    own_files = snapshot.write(unfinished, self._run.class_names)
            files = {
                name: file for own in gather_json(own_files, group) for name, file in own.items()
            }
            with failing_together(group):
                if rank() == 0:
                    run = {
                        "settings": self._settings,
                        "content": self._content,
                        "ranks": world_size(),
                    }
                    with naming_failures(final):
                        write_manifest(unfinished, {**snapshot.values, **run, "files": files})
                    unfinished.rename(final)
                    flush_to_disk(final.parent)
        except InputError as error:
            remove(unfinished)
            raise type(error)(
                f"Step {step:,} is not saved: {error}\nThe earlier checkpoints are whole, and the "
                "same command resumes from them."
            ) from error
        with failing_together(group), self._pruning:
            self._is_writing = False
            self._prune()  # First, as it makes room on a full disk.
            if rank() == 0:
                write_text_atomically(self._run.saved_step, f"{step}\n")

    def _prune(self) -> None:
        """Keep the newest ones and the best."""
        if rank() != 0:
            return
        found, best = self._run.saved_checkpoints(), self._best_step
        if best in found and self._thresholds:
            add_thresholds(found[best], self._thresholds)
            self._thresholds = ()
        problem = point_best_at(self._run, found[best], self._settings) if best in found else None
        if problem and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{problem} The best checkpoint is kept all the same: so far, step {best}."
            )
        for step in list(found)[self._keep :]:
            if step != best:
                # Renamed first, so that a half-deleted one is never taken for a checkpoint.
                remove(found[step].rename(found[step].with_name(f".partial-old-{step}")))

    def _open(self, folder: Path) -> CheckpointReader:
        reader = CheckpointReader(folder)
        saved = KEYS_ADDED_LATER | reader.manifest["settings"]
        own = KEYS_ADDED_LATER | self._settings
        differences = [
            f"  {key}: {_shown(saved, key)} in the checkpoint, {_shown(own, key)} now"
            for key in sorted(saved.keys() | own.keys())
            if saved.get(key) != own.get(key)
        ]
        if differences:
            raise InputError(
                f"{folder} belongs to a run with other settings or data:\n"
                + "\n".join(differences)
                + "\nRestore them to resume. To start a new run, choose another output_dir; "
                "init_from can name this one."
            )
        if self._content and reader.manifest.get("content") not in (None, self._content):
            raise InputError(
                f"The data has changed since {folder} was saved: some images have other bytes, or "
                "cannot be read. Restore them to resume. To train on them as they are, choose "
                "another output_dir; init_from can name this one."
            )
        return reader

    def _set_aside(self, damaged: Mapping[Path, str]) -> None:
        with failing_together():
            for folder, fault in damaged.items() if rank() == 0 else []:
                aside = folder.with_name(f"damaged-{os.urandom(2).hex()}-{folder.name}")
                folder.rename(aside)
                logger.warning(
                    f"A checkpoint is damaged: {fault}. An older one is used. It is now {aside}, "
                    "which you can delete."
                )


def _shown(settings: Mapping[str, Any], key: str) -> str:
    return json.dumps(settings[key], ensure_ascii=False) if key in settings else "absent"
