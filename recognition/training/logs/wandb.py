"""Weights & Biases. No other module knows it, and none of its failures stops training."""

import logging
import os
import queue
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image

from recognition.files import write_text_atomically

logger = logging.getLogger(__name__)

_SECONDS_TO_CONNECT = 30
_LARGEST_BACKLOG = 10_000


def resolve_mode(mode: str | None) -> str:
    """Online only if the user says so or gives a key."""
    named = {"online": "online", "offline": "offline", "dryrun": "offline", "disabled": "disabled"}
    from_environment = named.get(os.environ.get("WANDB_MODE", "").lower())
    return mode or from_environment or ("online" if os.environ.get("WANDB_API_KEY") else "offline")


class Tracker:
    """The client runs on a thread of its own, so that even a hang in it costs training nothing.

    Online, a resumed run continues one W&B run. Offline runs cannot resume, so each attempt is a
    run of its own, in one group.
    """

    def __init__(
        self,
        folder: Path,
        config: Mapping[str, Any],
        *,
        mode: str,
        project: str | None = None,
        entity: str | None = None,
    ) -> None:
        self.is_active = mode != "disabled"
        self._folder = folder
        self._calls: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        if not self.is_active:
            return
        if mode != "online":
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        project = project or os.environ.get("WANDB_PROJECT") or "recognition"
        options = {"project": project, "entity": entity, "config": dict(config)}
        try:
            # Not on the thread: loader workers are forked next, and must not inherit a half-made
            # import.
            import wandb
        except Exception as error:
            self._give_up(error)
            return
        self._wandb: Any = wandb
        self._calls.put(lambda: self._start(mode, options))
        self._thread.start()

    def log(
        self, step: int, values: Mapping[str, float], pictures: Mapping[str, Image.Image]
    ) -> None:
        if self.is_active and self._calls.qsize() < _LARGEST_BACKLOG:
            self._calls.put(lambda: self._send(step, values, pictures))

    def close(self, *, failed: bool, patience_seconds: float) -> None:
        if self._thread.is_alive():
            self._calls.put(lambda: self._finish(failed))
            self._calls.put(None)
            self._thread.join(patience_seconds)
            if self._thread.is_alive():
                logger.warning("W&B did not finish in time. metrics.jsonl has every value.")

    def _serve(self) -> None:
        try:
            while call := self._calls.get():
                call()
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        self.is_active = False
        logger.warning(
            f"W&B failed, and training goes on without it: {error} metrics.jsonl has every value."
        )

    def _start(self, mode: str, options: Mapping[str, Any]) -> None:
        if mode == "online":
            try:
                self._init("online", id=self._lasting_id(), resume="allow", **options)
                logger.info(f"W&B run: {self._run.url}")
                return
            except Exception as error:
                logger.warning(f"W&B could not go online, so it logs to {self._folder}: {error}")
                self._wandb.teardown()
        self._init("offline", **options)

    def _init(self, mode: str, **options: Any) -> None:
        settings = self._wandb.Settings(
            silent=True, console="off", init_timeout=_SECONDS_TO_CONNECT, login_timeout=1
        )
        name = self._folder.name
        self._run: Any = self._wandb.init(
            dir=self._folder, name=name, group=name, mode=mode, settings=settings, **options
        )
        self._next_step = self._run.step

    def _lasting_id(self) -> str:
        path = self._folder / "wandb" / "run-id"
        if not path.is_file():
            write_text_atomically(path, os.environ.get("WANDB_RUN_ID") or os.urandom(6).hex())
        return path.read_text().strip()

    def _send(
        self, step: int, values: Mapping[str, float], pictures: Mapping[str, Image.Image]
    ) -> None:
        # After a resume, the server already has the steps since the checkpoint.
        if step >= self._next_step:
            images = {key: self._wandb.Image(picture) for key, picture in pictures.items()}
            self._run.log({**values, **images}, step=step, commit=True)

    def _finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
        self._wandb.teardown()
