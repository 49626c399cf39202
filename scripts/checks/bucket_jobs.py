"""Jobs whose ranks are "hosts": each has its own working folder, home and cache."""

import multiprocessing
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from recognition import train
from recognition.storage import staging
from scripts.checks.bucket_server import servers

# The ranks are forked from a server that has these, which spares each start ten seconds.
PRELOADED = ["recognition.training.run", "recognition.jobs.job", "hydra", "torch._dynamo", "boto3"]


def be_rank(home: Path, environment: dict[str, str], overrides: Sequence[str], log: Path) -> None:
    os.setsid()  # So that one signal reaches its loader workers too.
    with log.open("a") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    home.mkdir(parents=True)
    os.chdir(home)
    os.environ.update(environment, HOME=str(home), XDG_CACHE_HOME=str(home / "cache"))
    staging.RANGE_BYTES = 16 * 2**20  # So that a small set, too, comes in several ranges.
    sys.exit(train.main(overrides))


class Job:
    """It starts at once, on empty hosts in `folder`. They reach any store at `port`."""

    def __init__(
        self, folder: Path, overrides: Sequence[str], port: int | None = None, hosts: int = 2
    ) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self.folder, self._log = folder, folder / "job.log"
        self._log.touch()
        forking = multiprocessing.get_context("forkserver")
        forking.set_forkserver_preload(PRELOADED)
        shared = {
            **(servers.environment_for(port) if port else {}),
            "WORLD_SIZE": str(hosts),
            "LOCAL_RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(servers.free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self.ranks = [
            forking.Process(
                target=be_rank,
                args=(folder / f"host-{rank}", shared | {"RANK": str(rank)}, overrides, self._log),
            )
            for rank in range(hosts)
        ]
        for process in self.ranks:
            process.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        self.status()

    @property
    def printed(self) -> str:
        return self._log.read_text()

    def send(self, number: int, hosts: Sequence[int] | None = None) -> None:
        for rank, process in enumerate(self.ranks):
            if process.pid and process.is_alive() and (hosts is None or rank in hosts):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, number)

    def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            if not all(process.is_alive() for process in self.ranks):
                sys.exit(f"The job ended too early:\n{self.printed}")
            time.sleep(0.005)

    def status(self) -> int:
        """Waits for its end."""
        for process in self.ranks:
            process.join()
        return max((process.exitcode or 0 for process in self.ranks), key=abs)

    def finish(self) -> str:
        """Returns what it printed."""
        with self:
            if self.status():
                sys.exit(f"The job failed:\n{self.printed}")
        return self.printed
