"""The `recognition` command."""

import argparse
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from recognition.cli.arguments import make_parser
from recognition.errors import StoreUnavailable, explanation
from recognition.terminal import PrintableFormatter, printable_lines

_SECONDS_FOR_FIRST_RANK = 10


def main(argv: Sequence[str] | None = None) -> int:
    status = _run_and_explain(_parse(argv))
    if status and "WORLD_SIZE" in os.environ:
        from recognition.distributed import exit_if_group_is_open

        exit_if_group_is_open(status)
    return status


def _run_and_explain(arguments: argparse.Namespace) -> int:
    if logging.lastResort is not None:
        logging.lastResort.setFormatter(PrintableFormatter())
        if os.environ.get("RANK", "0") == "0":  # It says what is fetched, and whence the labels.
            logging.lastResort.setLevel(logging.INFO)
            for room in ("data", "storage"):
                logging.getLogger(f"recognition.{room}").setLevel(logging.INFO)
    try:
        with _exiting_on_signals():
            return _run(arguments) or 0
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (words := explanation(error)) is None:
            raise
        if os.environ.get("RANK", "0") != "0":
            # If rank 0 has the error too, it prints it, and torchrun ends this process first.
            time.sleep(_SECONDS_FOR_FIRST_RANK)
        print(printable_lines(f"error: {words}"), file=sys.stderr)
        return os.EX_TEMPFAIL if isinstance(error, StoreUnavailable) else 1
    except KeyboardInterrupt:
        return 130


def _run(arguments: argparse.Namespace) -> int | None:
    from recognition.backbones import allowing_code  # Only now, as it brings PyTorch.
    from recognition.storage import copying_to

    with allowing_code(getattr(arguments, "allow_code", ())), copying_to():
        module, function = arguments.run.split(".")
        return getattr(import_module(f"recognition.cli.{module}"), function)(arguments)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By default they end Python at once, and its unfinished files stay."""
    numbers = [
        number
        for number in (signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) == signal.SIG_DFL
    ]
    numbers = numbers if threading.current_thread() is threading.main_thread() else []
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser()
    arguments, left_over = parser.parse_known_args(argv)
    # argparse ends a list of positional arguments at the first option.
    lists = [name for name in ("sets", "folders", "overrides") if name in arguments]
    if lists and not any(word.startswith("-") for word in left_over):
        setattr(arguments, lists[0], [*getattr(arguments, lists[0]), *left_over])
    elif left_over:
        parser.error(f"unrecognized arguments: {' '.join(left_over)}")
    return arguments
