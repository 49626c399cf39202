"""A run's checkpoints: saving them while it trains, keeping a few and the best, and resuming."""

import json
import logging
import os
import shlex
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Protocol, cast

import torch.distributed as dist

from recognition.aliases import as_named
from recognition.distributed import Group, failing_together, gather_json, rank, world_size
from recognition.errors import InputError, LeaseLost
from recognition.files import (
    naming_failures,
    partial_path,
    remove,
    write_text_atomically,
)
from recognition.models.folder import THRESHOLDS_FILE
from recognition.runs.best import BestSoFar
from recognition.runs.checkpoint_files import (
    MANIFEST,
    CheckpointReader,
    DamagedCheckpoint,
    Snapshot,
    changes,
    listed,
    write_manifest,
)
from recognition.runs.folder import AVERAGE, NO_PARENT, Parent, RunFolder, RunLayout
from recognition.runs.migration import migrated

logger = logging.getLogger(__name__)
KEPT_FILE = "kept.txt"
_KEPT_TEXT = "An earlier start kept this checkpoint. It is not pruned while this file is here.\n"


class BackgroundWriter:
    """Does one piece of work at a time on a thread. All ranks call each method together.

    `spare_bytes` tells how much more host memory this rank could take.
    """

    def __init__(self, spare_bytes: Callable[[], float], timeout_seconds: float) -> None:
        self._spare_bytes, self._timeout_seconds = spare_bytes, timeout_seconds
        self._fits: bool | None = None
        self._group: Group = None
        self._thread: threading.Thread | None = None
        self.error: Exception | None = None

    @property
    def is_busy(self) -> bool:
        """On this rank."""
        return self._thread is not None and self._thread.is_alive()

    def has_room(self, snapshot_bytes: int) -> bool:
        """Decided once. Half the spare memory is left for pages that training has yet to touch."""
        if self._fits is None:
            sizes = [snapshot_bytes, self._spare_bytes() / 2]
            needed, allowed = max(gather_json(sizes), key=lambda pair: pair[0] - pair[1])
            self._fits = needed <= allowed
            copy = f"a copy of {needed / 2**20:,.0f} MiB a rank"
            if not self._fits:
                logger.info(
                    f"Training will wait for each save. Saving in the background takes {copy}, "
                    f"and only {max(0, allowed) / 2**20:,.0f} MiB can be spared."
                )
                return False
            logger.info(f"Saves go on in the background, from {copy} in the host's memory.")
            if world_size() > 1:  # The step's own collectives run meanwhile.
                timeout = timedelta(seconds=self._timeout_seconds)
                self._group = cast(Group, dist.new_group(backend="gloo", timeout=timeout))
        return self._fits

    def start(self, work: Callable[[Group], None]) -> None:
        def attempt() -> None:
            try:
                work(self._group)
            except Exception as error:
                self.error = error

        self._thread = threading.Thread(target=attempt, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Raises what the work raised."""
        if self._thread is not None:
            self._thread.join()
        if self.error is not None:
            raise self.error

    def close(self) -> None:
        """Lets a save finish, even after training has failed."""
        if self._thread is not None:
            self._thread.join(self._timeout_seconds)


def newest_manifest(
    run: RunLayout, opener: Callable[[Path], CheckpointReader] = CheckpointReader
) -> dict[str, Any]:
    """The newest that rank 0 can read, or nothing. All ranks call it."""
    found = {}
    with failing_together():
        for folder in run.saved_checkpoints().values() if rank() == 0 else []:
            with suppress(DamagedCheckpoint):
                manifest = opener(folder).manifest
                found = {key: value for key, value in manifest.items() if key != "files"}
                break
    return gather_json(found)[0]


class Saved(Protocol):
    """What a checkpoint is made from, and read into."""

    @property
    def step(self) -> int: ...
    @property
    def snapshot_bytes(self) -> int: ...
    def reserve_copies(self) -> None: ...
    def snapshot(self, lasting: bool) -> Snapshot: ...
    def read(self, reader: CheckpointReader) -> None: ...


class Checkpoints:
    """All ranks call each method together.

    A checkpoint must agree with `settings`, and with the `content` digest of the images if it has
    one. Without a `writer`, training waits for every save. `notes` go into each manifest.
    """

    def __init__(
        self,
        run: RunFolder,
        settings: Mapping[str, Any],
        keep: int,
        content: str | None = None,
        writer: BackgroundWriter | None = None,
        keep_every: int = 0,
        parent: Parent = NO_PARENT,
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        self._keep_every, self.parent = keep_every, parent
        self._notes = notes or {}
        self._run, self._keep, self._content, self._writer = run, keep, content, writer
        self._settings = migrated(json.loads(json.dumps(settings)))
        self._saved_step: int | None = None  # or being saved
        self._best = BestSoFar()
        self._complete: Callable[[Path], None] | None = None
        self._is_writing = self._has_warned = False
        self._pruning = threading.RLock()
        names = [path.name for path in run.saved_checkpoints().values()]
        self._candidates = [run.checkpoints / name for name in gather_json(names)[0]]

    @property
    def has_failed(self) -> bool:
        """Whether this rank knows that a save in the background has. `wait` says why."""
        return self._writer is not None and self._writer.error is not None

    def is_new(self) -> bool:
        """Refuses other settings at once, before anything is built."""
        newest_manifest(self._run, self._open)
        return not self._candidates  # If every manifest is damaged, `resume` says so.

    def resume(self, state: Saved) -> None:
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
            self._saved_step = state.step
            logger.info(f"Resuming from step {self._saved_step:,}.")
            return
        raise InputError(
            f"Every checkpoint in {self._run.checkpoints} is damaged: "
            f"{'; '.join(damaged.values())}. Restore one from a copy, or choose another "
            "output_dir to start again."
        )

    def spare_those_kept_before(self) -> None:
        """A start with other settings must not delete what the last start meant to keep."""
        with failing_together():
            if rank() > 0:
                return
            earlier = self._run.stored_settings().get("checkpoint") or {}
            keep, every = earlier.get("keep") or 0, earlier.get("keep_every_steps")
            for age, (step, folder) in enumerate(self._run.saved_checkpoints().items()):
                was_among_more = self._keep <= age < keep
                was_for_good = every and step % every == 0
                if (was_among_more or was_for_good) and not self._is_for_good(step):
                    write_text_atomically(folder / KEPT_FILE, _KEPT_TEXT)

    def _is_for_good(self, step: int) -> bool:
        return bool(self._keep_every) and step % self._keep_every == 0

    def prepare(self, state: Saved) -> None:
        """Get the memory for saves in the background, while training goes on."""
        self.wait()
        if self._writer is not None and self._writer.has_room(state.snapshot_bytes):
            self._writer.start(lambda _: state.reserve_copies())

    def save(self, state: Saved, *, background: bool = False) -> None:
        """The checkpoint appears whole or not at all. A step is saved only once."""
        step, writer = state.step, self._writer
        if step != self._saved_step or not background:
            self.wait()
        if step == self._saved_step:
            return
        self._saved_step, self._is_writing = step, True
        if background and writer is not None and writer.has_room(state.snapshot_bytes):
            writer.start(partial(self._write, state.snapshot(lasting=True)))
        else:
            self._write(state.snapshot(lasting=False), None)

    def is_behind(self) -> bool:
        """Whether the last save is still being retried, on any rank."""
        is_busy = self._writer is not None and self._writer.is_busy
        return any(gather_json(is_busy and self._run.is_struggling))

    def wait(self) -> None:
        """Until a save in the background is done."""
        if self._writer is not None:
            self._writer.wait()

    def keep_best(self, best: BestSoFar, complete: Callable[[Path], None] | None = None) -> None:
        """Never prune its step. Once that is written, `complete` it and point `best` at it."""
        with self._pruning:
            self._best, self._complete = replace(best), complete
            if not self._is_writing:
                self._prune()

    def save_as_best(self, state: Saved, best: BestSoFar, complete: Callable[[Path], None]) -> None:
        """`complete` adds to the checkpoint what verification has found."""
        if state.step == self._saved_step:
            self.keep_best(best, complete)
            return
        self.wait()
        self._best, self._complete = replace(best), complete
        self.save(state, background=True)

    def _write(self, snapshot: Snapshot, group: Group) -> None:
        step = snapshot.values["step"]
        final = self._run.checkpoint(step)
        unfinished = final.with_name(f".partial-{final.name}")
        try:
            with failing_together(group):
                self._run.check_held()
            with failing_together(group):
                unfinished.mkdir(parents=True, exist_ok=True)
                with naming_failures(final):
                    written = snapshot.write(unfinished, self._run.class_names)
                self._run.store_part([unfinished / name for name in written], final)
            files = dict(item for part in gather_json(written, group) for item in part.items())
            with failing_together(group):
                if rank() == 0:
                    run = {
                        "settings": self._settings,
                        "content": self._content,
                        "ranks": world_size(),
                        "parent": self.parent._asdict(),
                        **self._notes,
                    }
                    with naming_failures(final):
                        self._complete_if_best(step, unfinished)
                        write_manifest(unfinished, {**snapshot.values, **run, "files": files})
                    self._run.finish_checkpoint(unfinished, final, files)
        except LeaseLost:
            raise
        except InputError as error:
            remove(unfinished)
            raise type(error)(
                f"Step {step:,} is not saved: {error}\nThe earlier checkpoints are whole, and the "
                "same command resumes from them."
            ) from error
        with failing_together(group):
            with self._pruning:
                self._is_writing = False
                self._prune()  # First, as it makes room on a full disk.
            if rank() == 0:
                write_text_atomically(self._run.saved_step, f"{step}\n")
                self._run.publish()

    def _complete_if_best(self, step: int, checkpoint: Path) -> None:
        with self._pruning:
            if step == self._best.step and self._complete:
                self._complete(checkpoint)
                self._complete = None

    def _prune(self) -> None:
        """Keep the newest ones, those at the multiples, the best, and any with a further file."""
        if rank() != 0:
            return
        found, best = self._run.saved_checkpoints(), self._best.step
        if best in found:
            self._complete_if_best(best, found[best])
            if problem := point_best_at(self._run, found[best], self._best, self._settings):
                if not self._has_warned:
                    logger.warning(
                        f"{problem} The best checkpoint is kept all the same: so far, step {best}."
                    )
                self._has_warned = True
        for step in list(found)[self._keep :]:
            if step != best and not self._is_for_good(step) and self._is_only_ours(found[step]):
                self._run.delete(found[step])

    def _is_only_ours(self, checkpoint: Path) -> bool:
        own = {MANIFEST, THRESHOLDS_FILE, AVERAGE}
        try:
            own.update(CheckpointReader(checkpoint).manifest["files"])
        except DamagedCheckpoint:
            return False
        # Hidden files are a file browser's, or unfinished ones of ours.
        return all(name in own or name.startswith(".") for name in self._run.names_in(checkpoint))

    def _open(self, folder: Path) -> CheckpointReader:
        reader = CheckpointReader(folder)
        advice = (
            f"new run, add continue_from={shlex.quote(as_named(folder))} and another output_dir."
        )
        if changed := changes(reader.manifest["settings"], self._settings):
            raise InputError(
                f"{folder} belongs to a run with other settings or data:\n{listed(changed)}\n"
                f"Restore them to resume. To go on with the changes in a {advice}"
            )
        if self._content and reader.manifest.get("content") not in (None, self._content):
            raise InputError(
                f"The data has changed since {folder} was saved: some images have other bytes, or "
                f"cannot be read. Restore them to resume. To go on with them in a {advice}"
            )
        return reader

    def _set_aside(self, damaged: Mapping[Path, str]) -> None:
        with failing_together():
            for folder, fault in damaged.items() if rank() == 0 else []:
                aside = folder.with_name(f"damaged-{os.urandom(2).hex()}-{folder.name}")
                self._run.move(folder, aside)
                logger.warning(
                    f"A checkpoint is damaged: {fault}. An older one is used. It is now {aside}, "
                    "which you can delete."
                )


def point_best_at(
    run: RunLayout, checkpoint: Path, best: BestSoFar, settings: object
) -> str | None:
    """Returns why the link could not be made, if it could not."""
    model = checkpoint / AVERAGE if (checkpoint / AVERAGE).exists() else checkpoint
    if best.figures:  # An earlier release's checkpoint has none, and its run's lines tell them.
        best.write(run.best_record, model.relative_to(run.path).as_posix())
    is_link = run.best.is_symlink()
    copied_step = None if is_link else _copied_step(run.best, settings)
    places = ("checkpoints/step-*", f"checkpoints/step-*/{AVERAGE}", run.inherited.name)
    is_ours = any(map(run.best.readlink().match, places)) if is_link else copied_step is not None
    if not is_ours and (is_link or run.best.exists()):
        return f"{run.best} is not this run's link, so it stays as it is."
    link = partial_path(run.best)
    try:
        link.symlink_to(model.relative_to(run.path))
        if copied_step is not None:  # A copy of the run has turned the link into a folder.
            if run.checkpoint(copied_step).exists():
                remove(run.best.rename(partial_path(run.best)))
            else:
                run.best.rename(run.checkpoint(copied_step))
        link.replace(run.best)
    except OSError as error:
        return f"The link {run.best} cannot be made ({error.strerror})."
    finally:
        link.unlink(missing_ok=True)
    return None


def _copied_step(folder: Path, settings: object) -> int | None:
    """The step, if the folder is one of this run's checkpoints and holds nothing else."""
    with suppress(InputError, OSError):
        manifest = CheckpointReader(folder).manifest
        names = {path.name for path in folder.iterdir()}
        is_whole = names <= {MANIFEST, THRESHOLDS_FILE, KEPT_FILE, *manifest["files"]}
        if manifest["settings"] == settings and is_whole:
            return manifest["step"]
    return None
