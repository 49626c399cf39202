"""What a run prints: its messages, and a line or a bar for its progress. Only rank 0 prints."""

import logging
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from recognition.errors import SlowPathWarning
from recognition.runs.results import ALL_PAIRS_KEY, MARK, SEEN_KEY
from recognition.terminal import printable_lines

logger = logging.getLogger(__name__)
_unshared_warnings: deque[str] = deque(maxlen=100)
_FORMATS = {
    "train/loss": "loss {:.3f}",
    "train/loss_teacher": "distance to teacher {:.3f}",
    "train/accuracy": "accuracy {:.1%}",
    "train/lr": "lr {:.2g}",
    "train/samples_per_second": "{:,.0f} samples/s",
}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        stream = sys.stderr if is_warning else sys.stdout
        try:
            tqdm.write(
                f"{'warning: ' if is_warning else ''}{printable_lines(record.getMessage())}", stream
            )
            stream.flush()
        except (OSError, UnicodeError):
            pass  # A closed terminal must not end a run.


class _WarningKeeper(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _unshared_warnings.append(record.getMessage())


def take_warnings() -> list[str]:
    """This rank's since the last call, so that rank 0 can show those that it has not had itself."""
    return [_unshared_warnings.popleft() for _ in range(len(_unshared_warnings))]


@contextmanager
def printing_messages(is_first_rank: bool) -> Iterator[None]:
    """Show the package's messages once, as most are logged by every rank."""
    package = logging.getLogger("recognition")
    handlers: list[logging.Handler] = [_WarningKeeper(logging.WARNING)]
    if is_first_rank:
        handlers.append(_Handler())
    level, propagate, show_warning = package.level, package.propagate, warnings.showwarning

    def show_or_log(message: Any, category: type[Warning], *place: Any, **more: Any) -> None:
        if category is SlowPathWarning:
            logger.warning(message)
        else:
            show_warning(message, category, *place, **more)

    _unshared_warnings.clear()
    for handler in handlers:
        package.addHandler(handler)
    package.setLevel(logging.INFO)
    package.propagate, warnings.showwarning = False, show_or_log
    try:
        yield
    finally:
        for handler in handlers:
            package.removeHandler(handler)
        package.setLevel(level)
        package.propagate, warnings.showwarning = propagate, show_warning


class Console:
    def __init__(self, first_step: int, total_steps: int) -> None:
        self._first_step, self._total_steps = first_step, total_steps
        self._started = time.monotonic()
        self._bar = tqdm(
            total=total_steps, initial=first_step, unit="step", disable=None, dynamic_ncols=True
        )

    def advance(self) -> None:
        self._bar.update()

    def show(self, step: int, values: Mapping[str, float]) -> None:
        position = f"step {step:,}/{self._total_steps:,}"
        parts = [text.format(values[key]) for key, text in _FORMATS.items() if key in values]
        if skipped := values.get("train/skipped_steps"):
            parts.append(f"{skipped:,.0f} step(s) skipped")
        if parts and not self._bar.disable:
            self._bar.set_postfix_str(", ".join(parts))
        elif parts and step > self._first_step:
            pace = (time.monotonic() - self._started) / (step - self._first_step)
            left = tqdm.format_interval(pace * (self._total_steps - step))
            logger.info(f"{position}: {', '.join(parts)}, ETA {left}")
        for key, accuracy in values.items():
            if key.endswith(("/tar_at_nearest_far_1e-4", "/rank_1", ALL_PAIRS_KEY)):
                logger.info(f"{position}: {key.removeprefix('eval/')} {accuracy:.2%}")
            if key.startswith("eval/") and f"{key}_std" in values and key.endswith("/accuracy"):
                name = key.removeprefix("eval/").removesuffix("/accuracy")
                deviation, auc = values[f"{key}_std"], values[f"eval/{name}/auc"]
                mark = f" ({MARK})" if f"eval/{name}/{SEEN_KEY}" in values else ""
                logger.info(
                    f"{position}: {name} verification accuracy {accuracy:.2%} ± {deviation:.2%}, "
                    f"AUC {auc:.4f}{mark}"
                )

    def close(self) -> None:
        self._bar.close()
