"""A run's checkpoints: saving them atomically, keeping a few, and resuming from the newest."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from recognition.config import KEYS_ADDED_LATER
from recognition.distributed import failing_together, gather_json, rank, world_size
from recognition.errors import InputError
from recognition.files import flush_to_disk, remove
from recognition.run_layout import RunLayout
from recognition.training.checkpoint.format import (
    CheckpointReader,
    DamagedCheckpoint,
    write_manifest,
)
from recognition.training.checkpoint.state import RunState

logger = logging.getLogger(__name__)


def saved_settings(run: RunLayout) -> dict[str, Any] | None:
    """Those of the newest checkpoint that can be read. All ranks call it."""
    settings = None
    with failing_together():
        for folder in run.saved_checkpoints().values() if rank() == 0 else []:
            with suppress(DamagedCheckpoint):
                settings = CheckpointReader(folder).manifest["settings"]
                break
    return gather_json(settings)[0]


class Checkpoints:
    """All ranks call each method together. `settings` is what a checkpoint must agree with."""

    def __init__(self, run: RunLayout, settings: Mapping[str, Any], keep: int) -> None:
        self._run, self._keep = run, keep
        self._settings = json.loads(json.dumps(settings))
        self._saved_step: int | None = None
        names = [path.name for path in run.saved_checkpoints().values()]
        self._candidates = [run.checkpoints / name for name in gather_json(names)[0]]

    def newest_step(self) -> int | None:
        """Refuses other settings at once, before anything is built. None if the run is new."""
        step = None
        with failing_together():
            for folder in self._candidates if rank() == 0 else []:
                with suppress(DamagedCheckpoint):
                    step = self._open(folder).manifest["step"]
                    break
        # If every manifest is damaged, `resume` says so.
        return (gather_json(step)[0] or 0) if self._candidates else None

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

    def save(self, state: RunState) -> None:
        """The checkpoint appears whole or not at all. A step is saved only once."""
        if self._saved_step == (step := state.trainer.steps_done):
            return
        final = self._run.checkpoint(step)
        partial = final.with_name(f".partial-{final.name}")
        try:
            with failing_together():
                partial.mkdir(parents=True, exist_ok=True)
                own_files, values = state.write(partial, self._run.class_names)
            files = {name: record for own in gather_json(own_files) for name, record in own.items()}
            with failing_together():
                if rank() == 0:
                    content = {"settings": self._settings, "ranks": world_size(), "files": files}
                    write_manifest(partial, values | content)
                    partial.rename(final)
                    flush_to_disk(final.parent)
        except InputError as error:
            remove(partial)
            raise InputError(
                f"{final} could not be written: {error}\nThe earlier checkpoints are whole. If the "
                "disk is full, free some space and run the same command again."
            ) from error
        self._saved_step = step

    def prune(self, best_step: int | None) -> None:
        """Keep the newest ones and the best, and point the run's `best` at that one."""
        if rank() != 0:
            return
        found = self._run.saved_checkpoints()
        if best_step in found:
            link = self._run.path / ".partial-best"
            with suppress(OSError):  # Not every file system has links.
                link.unlink(missing_ok=True)
                link.symlink_to(found[best_step].relative_to(self._run.path))
                link.replace(self._run.best)
        for step in list(found)[self._keep :]:
            if step != best_step:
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
