"""Writing a checkpoint while training goes on."""

import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import cast

import torch.distributed as dist

from recognition.distributed import Group, gather_json, world_size

logger = logging.getLogger(__name__)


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
            own = [snapshot_bytes, self._spare_bytes() / 2]
            needed, allowed = max(gather_json(own), key=lambda pair: pair[0] - pair[1])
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
