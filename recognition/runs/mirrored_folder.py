"""A run that lives in a bucket, or on a mount that is not like a disk.

Each rank works in a private local folder. That holds the run's small files, and a large one only
until it is stored.
"""

import re
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from recognition.files import remove
from recognition.models.folder import BEST, BEST_RECORD, DESCRIPTION_FILE
from recognition.models.remote import outline_of
from recognition.runs.checkpoint_files import MANIFEST
from recognition.runs.folder import RunFolder
from recognition.storage import fetched
from recognition.storage.lease import Lease
from recognition.storage.mirror import Mirror

# A file that vouches for others is stored after them, and deleted before them.
_TURNS = {DESCRIPTION_FILE: 1, MANIFEST: 2, BEST_RECORD: 3, ".saved-step": 3}
_FURTHER_SMALL_FILES = ("incidents.jsonl", "unreadable.txt", ".saved-step", "wandb/run-id")
_LOGS = re.compile(r"(metrics|incidents)\.jsonl|tensorboard/.*")
_IN_CHECKPOINT = re.compile(
    r"checkpoints/step-([0-9]+)/(average/)?"
    r"((model|trainer|rank-[0-9]+|centers-[0-9-]+)\.safetensors|(model|thresholds)\.json"
    r"|model\.onnx|classes\.jsonl)"
)
_UNFINISHED = re.compile(r"(.*/)?\.partial-([0-9a-f]{8}|step|old)-.*")
_UPLOADS_AT_ONCE = 4


def _turn_of(key: str) -> int | None:
    if key.startswith("wandb/") and not key.startswith(("wandb/offline-", "wandb/run-id")):
        return None  # W&B's server has those.
    return _TURNS.get(PurePosixPath(key).name, 0)


class MirroredRunFolder(RunFolder):
    def __init__(self, mirror: Mirror, lease: Lease) -> None:
        super().__init__(mirror.folder, lease)
        self._mirror, self.name = mirror, mirror.store.name

    @property
    def is_struggling(self) -> bool:
        return self._mirror.store.is_struggling

    def pull(self) -> None:
        def small_files(keys: Iterable[str]) -> list[str]:
            # A copy of a local run has a folder in place of the link, and best.json outranks that.
            keys = [key for key in keys if not key.startswith(f"{BEST}/")]
            return [*outline_of(keys), *(key for key in keys if key in _FURTHER_SMALL_FILES)]

        self._mirror.pull(small_files)

    def remove_leftovers(self) -> None:
        """The files of checkpoints that were never finished, or were being deleted."""
        whole = self.saved_checkpoints()
        saved = self.saved_step.read_text().strip() if self.saved_step.exists() else ""
        for key in self._mirror.keys_in(self.path):
            step = int(match[1]) if (match := _IN_CHECKPOINT.fullmatch(key)) else None
            if step is not None and step not in whole and str(step) == saved:
                self.checkpoint(step).mkdir(parents=True, exist_ok=True)  # It counts as damaged.
            elif (step is not None and step not in whole) or _UNFINISHED.fullmatch(key):
                self._mirror.delete_later([key])
        self.publish()

    def check_held(self) -> None:
        """Each write to the store checks for itself."""
        if self._lease and self._lease.is_lost:
            self._lease.check()

    def holds(self, path: Path) -> bool:
        return path.exists() or bool(self._mirror.keys_in(path))

    def names_in(self, folder: Path) -> set[str]:
        stored = (self.path / key for key in self._mirror.keys_in(folder))
        return super().names_in(folder) | {path.relative_to(folder).parts[0] for path in stored}

    def delete(self, path: Path) -> None:
        remove(path)
        self._delete_stored(path)

    def move(self, path: Path, destination: Path) -> None:
        fetched(path).rename(destination)
        self._delete_stored(path)
        self.publish()

    def store_part(self, written: Collection[Path], checkpoint: Path) -> None:
        def store(file: Path) -> None:
            self._mirror.send(file, checkpoint / file.name)
            file.unlink()

        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as pool:
            list(pool.map(store, [file for file in written if file.name not in _TURNS]))

    def finish_checkpoint(self, unfinished: Path, final: Path, names: Iterable[str]) -> None:
        self._mirror.note_stored(final / name for name in names)
        unfinished.rename(final)
        self.publish()

    def publish(self) -> None:
        self._mirror.publish(_turn_of)

    def publish_logs(self) -> None:
        self._mirror.publish_only(lambda key: bool(_LOGS.fullmatch(key)))

    def _delete_stored(self, path: Path) -> None:
        keys = self._mirror.keys_in(path)
        self._mirror.delete_later(sorted(keys, key=lambda key: -(_turn_of(key) or 0)))
