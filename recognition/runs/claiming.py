"""Making a run this job's own: its storage is tried, its lease taken, and all hosts must see it."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from recognition.aliases import as_named
from recognition.distributed import failing_together, gather_json, rank, world_size
from recognition.errors import InputError, PassingError, is_full_disk
from recognition.files import partial_path
from recognition.models.remote import model_path, run_outline
from recognition.runs.checkpoints import newest_manifest
from recognition.runs.folder import RunFolder, RunLayout
from recognition.runs.mirrored_folder import MirroredRunFolder
from recognition.storage import is_url
from recognition.storage.lease import Lease
from recognition.storage.mirror import Mirror
from recognition.storage.mounts import MountStore, is_like_a_disk, refusal
from recognition.storage.s3 import S3Store
from recognition.storage.store import Conflict, Store
from recognition.storage.urls import parse_url

logger = logging.getLogger(__name__)
# A job that was just stopped may still be saving, and a network file system may lag.
_PATIENCE_SECONDS = 10.0
_SECONDS_BETWEEN_LOG_UPLOADS = 60.0


class RunPlace:
    """The folder or URL of `output_dir`. All ranks call each method together."""

    def __init__(self, place: str | Path) -> None:
        self._url = parse_url(str(place)) if is_url(place) else None
        self.name = str(place).rstrip("/") if self._url else str(Path(place).expanduser().resolve())

    def newest_manifest(self) -> dict[str, Any]:
        """It may be another job's run, so nothing is written."""
        folder = Path(self.name)
        with failing_together():
            if self._url and rank() == 0:
                folder = run_outline(self.name) or folder
        return newest_manifest(RunLayout(folder))

    def check_apart_from(self, source: str) -> None:
        with failing_together():
            run = None
            with suppress(InputError):  # A run that has its own checkpoint needs no parent.
                run = RunLayout.around(model_path(source).resolve()).path
            if as_named(run) == self.name:
                raise InputError(
                    f"output_dir {self.name} is the run of continue_from, which is never changed. "
                    "Choose another output_dir."
                )

    @contextmanager
    def claimed(self, patience: float = 300) -> Iterator[RunFolder]:
        """`patience` is how long a store may stay away, in seconds."""
        job, is_direct = gather_json(os.urandom(8).hex())[0], False
        with ExitStack() as stack:
            with failing_together():
                store = S3Store(self._url, patience) if self._url else MountStore(Path(self.name))
                lease = Lease(store, job)
                if rank() == 0:
                    is_direct = self._take(store, lease, stack)
            if gather_json(is_direct)[0]:
                yield self._direct(lease)
            else:
                with self._mirrored(store, lease) as folder:
                    yield folder

    def _take(self, store: Store, lease: Lease, stack: ExitStack) -> bool:
        """Returns whether the run can work directly in its folder."""
        folder, is_direct = Path(self.name), False
        try:
            if not self._url:
                folder.mkdir(parents=True, exist_ok=True)
                is_direct = is_like_a_disk(folder)
            if is_direct:
                _lock(RunLayout(folder), stack)
            else:
                _try_out(store)
            stack.enter_context(lease.held())
            if not (self._url or is_direct):
                _drop_link(RunLayout(folder))
        except OSError as error:
            if is_full_disk(error):
                raise
            raise refusal(folder, error) from error
        return is_direct

    def _direct(self, lease: Lease) -> RunFolder:
        folder, token = RunFolder(Path(self.name), lease), f".partial-seen-{os.urandom(8).hex()}"
        with failing_together():
            if rank() == 0:
                folder.remove_leftovers()
                (folder.path / token).touch()
        try:
            self._check_all_ranks_see((folder.path / gather_json(token)[0]).exists)
        finally:
            (folder.path / token).unlink(missing_ok=True)
        return folder

    @contextmanager
    def _mirrored(self, store: Store, lease: Lease) -> Iterator[RunFolder]:
        self._check_all_ranks_see(lease.is_ours)
        with ExitStack() as stack:
            with failing_together():
                folder = MirroredRunFolder(stack.enter_context(Mirror.opened(store, lease)), lease)
                folder.pull()
                if rank() == 0:
                    folder.remove_leftovers()
            try:
                with _uploading_logs(folder):
                    yield folder
            except Exception as error:
                if not (isinstance(error, PassingError) or folder.is_struggling):
                    with suppress(InputError, OSError):  # They may show what went wrong.
                        folder.publish_logs()
                raise
            with failing_together():
                folder.publish()

    def _check_all_ranks_see(self, is_seen: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with failing_together():
            while world_size() > 1 and not is_seen():
                if time.monotonic() > deadline:
                    raise InputError(
                        f"output_dir {self.name} on rank {rank()} ({socket.gethostname()}) is "
                        "not the folder that rank 0 sees. Every rank writes its part of a "
                        "checkpoint, so choose a file system that all hosts share, or a bucket: "
                        "output_dir=s3://BUCKET/PATH"
                    )
                time.sleep(0.1)


def _try_out(store: Store) -> None:
    """All that a save will need."""
    key = partial_path(Path("trial")).name
    for content in (b"first", b"second"):
        with suppress(Conflict):  # If an answer is lost, the retry meets the first try's file.
            present = store.entry(key)
            store.write(key, content, present.version if present else None)
    found = store.read(key)
    store.delete([key])
    if found is None or found[0] != b"second":
        raise InputError(
            f"output_dir {store.name} does not give back what was just written to it. If it is a "
            "mounted bucket, give its URL instead: output_dir=s3://BUCKET/PATH"
        )


def _drop_link(run: RunLayout) -> None:
    if run.best.is_symlink() and run.best.readlink().parts[:1] == (run.checkpoints.name,):
        run.best.unlink()  # It would go stale. From now on best.json says the same.


def _lock(run: RunLayout, stack: ExitStack) -> None:
    """The system frees this lock however the job ends. Some file systems have none."""

    def sign(lock: int) -> None:
        os.write(lock, f"process {os.getpid()} on {socket.gethostname()}".encode())

    run.lock.open("a").close()
    try:
        # A soft lock would outlive a killed job, and bar its restart.
        stack.enter_context(
            FileLock(run.lock, _PATIENCE_SECONDS, fallback_to_soft=False, on_acquired=sign)
        )
    except Timeout:
        raise PassingError(
            f"Another job ({run.lock.read_text()}) is already running in {run.path}. "
            "Wait for it, or choose another output_dir. If its host is gone, a network file "
            f"system can keep its lock for minutes: try again, or delete {run.lock}."
        ) from None
    except OSError:
        return  # The lease is enough.


@contextmanager
def _uploading_logs(folder: MirroredRunFolder) -> Iterator[None]:
    """So that `recognition runs` can follow a run between its checkpoints."""
    ended = threading.Event()

    def upload() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOG_UPLOADS):
            with suppress(InputError, OSError):  # The next save reports it.
                folder.publish_logs()

    threading.Thread(target=upload, name="logs", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
