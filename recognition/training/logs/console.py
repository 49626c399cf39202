"""What a person sees: a progress bar on a terminal, and plain lines in a job's log."""

import logging
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tqdm import tqdm

from recognition.evaluation.seen import MARK, SEEN_KEY
from recognition.printing import printable_lines

logger = logging.getLogger(__name__)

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


@contextmanager
def printing_messages(is_first_rank: bool) -> Iterator[None]:
    """Show the package's messages once: every rank logs the same ones."""
    package = logging.getLogger("recognition")
    handler = _Handler() if is_first_rank else logging.NullHandler()
    previous = package.level, package.propagate
    package.addHandler(handler)
    package.setLevel(logging.INFO)
    package.propagate = False
    try:
        yield
    finally:
        package.removeHandler(handler)
        package.setLevel(previous[0])
        package.propagate = previous[1]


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
        if parts and not self._bar.disable:
            self._bar.set_postfix_str(", ".join(parts))
        elif parts and step > self._first_step:
            pace = (time.monotonic() - self._started) / (step - self._first_step)
            left = tqdm.format_interval(pace * (self._total_steps - step))
            logger.info(f"{position}: {', '.join(parts)}, ETA {left}")
        for key, accuracy in values.items():
            if key.startswith("eval/") and key.endswith("/accuracy"):
                name = key.removeprefix("eval/").removesuffix("/accuracy")
                deviation, auc = values[f"{key}_std"], values[f"eval/{name}/auc"]
                mark = f" ({MARK})" if f"eval/{name}/{SEEN_KEY}" in values else ""
                logger.info(
                    f"{position}: {name} verification accuracy {accuracy:.2%} ± {deviation:.2%}, "
                    f"AUC {auc:.4f}{mark}"
                )

    def close(self) -> None:
        self._bar.close()
