"""Weights & Biases. No other module knows it, and none of its failures stops training."""

import logging
import os
import queue
import re
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from recognition.files import write_text_atomically

logger = logging.getLogger(__name__)
Rocs = Mapping[str, Sequence[tuple[float, float]]]  # (log10 FAR, TAR) points, by key
_SECONDS_TO_CONNECT = 30
_LARGEST_BACKLOG = 10_000


def is_under_agent() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


def resolve_mode(mode: str | None) -> str:
    """Online only if the user says so, gives a key, or has started `wandb agent`."""
    named = {"online": "online", "offline": "offline", "dryrun": "offline", "disabled": "disabled"}
    from_environment = named.get(os.environ.get("WANDB_MODE", "").lower())
    is_expected = os.environ.get("WANDB_API_KEY") or is_under_agent()
    return mode or from_environment or ("online" if is_expected else "offline")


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
        first_step: int,
        project: str | None = None,
        entity: str | None = None,
    ) -> None:
        self.is_active = mode != "disabled"
        self._folder, self._first_step = folder, first_step
        self._calls: queue.Queue[Callable[[], object] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        self._added_variables: list[str] = []
        if not self.is_active:
            return
        project = project or os.environ.get("WANDB_PROJECT") or "recognition"
        options = {"project": project, "entity": entity, "config": dict(config)}
        try:
            # Not on the thread: loader workers are forked next, and must not inherit a half-made
            # import.
            import wandb
        except Exception as error:
            self._give_up(error)
            return
        # Tables and models wait there for their upload. A job's home folder may not last.
        for name in {"WANDB_DATA_DIR", "WANDB_CACHE_DIR"} - os.environ.keys():
            os.environ[name] = str(folder / "wandb")
            self._added_variables.append(name)
        self._wandb: Any = wandb
        self._calls.put(lambda: self._start(mode, options))
        self._thread.start()

    def log(
        self,
        step: int,
        values: Mapping[str, float],
        pictures: Mapping[str, Image.Image],
        rocs: Rocs,
    ) -> None:
        if self.is_active and self._calls.qsize() < _LARGEST_BACKLOG:
            self._calls.put(lambda: self._send(step, values, pictures, rocs))

    def summarize(self, values: Mapping[str, float]) -> None:
        if self.is_active:
            self._calls.put(lambda: self._run.summary.update(dict(values)))

    def log_model(self, model: Path) -> None:
        if self.is_active:
            name = re.sub(r"[^\w.-]", "_", f"model-{self._folder.name}"[:128], flags=re.ASCII)
            self._calls.put(lambda: self._run.log_artifact(str(model), name=name, type="model"))

    def close(self, *, failed: bool, patience_seconds: float, stop_signal: int = 0) -> None:
        if self._thread.is_alive():
            self._calls.put(lambda: self._finish(failed, stop_signal))
            self._calls.put(None)
            self._thread.join(patience_seconds)
            if self._thread.is_alive():
                logger.warning("W&B did not finish in time. metrics.jsonl has every value.")
        for name in self._added_variables:
            os.environ.pop(name, None)

    def _serve(self) -> None:
        try:
            while call := self._calls.get():
                call()
        except Exception as error:
            self._give_up(error)
            with suppress(Exception):  # Or a sweep's next job would log into this run.
                self._wandb.teardown(exit_code=1)

    def _give_up(self, error: Exception) -> None:
        self.is_active = False
        logger.warning(
            f"W&B failed, and training goes on without it: {error} metrics.jsonl has every value."
        )

    def _start(self, mode: str, options: Mapping[str, Any]) -> None:
        if mode == "online":
            try:
                self._go_online(options)
                logger.info(f"W&B run: {self._run.url}")
                return
            except Exception as error:
                logger.warning(f"W&B could not go online, so it logs to {self._folder}: {error}")
                self._wandb.teardown()
        # `wandb sync` would join two attempts of one id.
        given = os.environ.get("WANDB_RUN_ID", "")
        earlier = self._folder.glob("wandb/offline-run-*")
        is_free = given and not any(path.name.endswith(f"-{given}") for path in earlier)
        self._init("offline", id=given if is_free else _new_id(), **options)

    def _go_online(self, options: Mapping[str, Any]) -> None:
        path, given = self._folder / "wandb" / "run-id", os.environ.get("WANDB_RUN_ID")
        stored = path.read_text().strip() if path.is_file() else None
        if is_under_agent():
            run_id = given
        elif self._first_step > 0:
            run_id = stored or given
        else:
            run_id = None if given == stored else given
        run_id = run_id or _new_id()
        write_text_atomically(path, run_id)
        self._init("online", id=run_id, resume="allow", **options)
        if self._first_step == 0 and self._next_step > 0:
            logger.warning(
                f"The W&B run {run_id} has steps of an earlier attempt, and this one starts at "
                "step 0. It logs to a new W&B run, outside any W&B sweep."
            )
            self._finish(failed=True, stop_signal=0)
            for name in ("WANDB_SWEEP_ID", "WANDB_RUN_ID"):  # In a sweep, the client takes no id.
                os.environ.pop(name, None)
            write_text_atomically(path, run_id := _new_id())
            self._init("online", id=run_id, resume="allow", **options)

    def _init(self, mode: str, **options: Any) -> None:
        settings = self._wandb.Settings(
            silent=True, console="off", init_timeout=_SECONDS_TO_CONNECT, login_timeout=1
        )
        name = os.environ.get("WANDB_NAME") or self._folder.name
        group = os.environ.get("WANDB_RUN_GROUP") or self._folder.name
        self._run: Any = self._wandb.init(
            dir=self._folder, name=name, group=group, mode=mode, settings=settings, **options
        )
        self._next_step = self._run.step

    def _send(
        self,
        step: int,
        values: Mapping[str, float],
        pictures: Mapping[str, Image.Image],
        rocs: Rocs,
    ) -> None:
        # After a resume, the server already has the steps since the checkpoint.
        if step < self._next_step:
            return
        media = {key: self._wandb.Image(picture) for key, picture in pictures.items()}
        for key, points in rocs.items():
            # W&B draws the charts of one key on one pair of axes, a line for each run.
            table = self._wandb.Table(["log10 FAR", "TAR"], [list(point) for point in points])
            media[key] = self._wandb.plot.line(table, *table.columns, title=key)
        self._run.log({**values, **media}, step=step, commit=True)

    def _finish(self, failed: bool, stop_signal: int) -> None:
        # A sweep queues a pre-empted run again, which nobody wants of Ctrl-C.
        if stop_signal and stop_signal != signal.SIGINT:
            self._run.mark_preempting()
        self._run.finish(exit_code=128 + stop_signal if stop_signal else int(failed))
        self._wandb.teardown()


def _new_id() -> str:
    return os.urandom(6).hex()
