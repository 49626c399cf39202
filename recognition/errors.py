"""The error that bad input raises, and the checks and optional imports that raise it."""

import errno
import importlib
import math
import operator
import re
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from numbers import Real
from types import ModuleType

from recognition.aliases import as_named

_LOST_RANK = re.compile(
    "Connection (closed|reset) by (remote )?peer|Broken pipe|Timed out waiting|Socket closed"
    "|ncclRemoteError|Watchdog caught collective operation timeout|retrieving ncclUniqueId"
)
# gloo's words are for an interface that does not exist.
_BACKEND_FAULT = re.compile("NCCL error|Unable to find address for")


class InputError(ValueError):
    """A fault that the user can fix. The message names the file or setting, the cause and the fix.

    Commands print it without a traceback.
    """


class PassingError(InputError):
    """A fault that may be gone at the next attempt, so that a launcher should try again."""


class StoreUnavailable(PassingError):
    """A bucket has stayed away for longer than we wait."""


class LeaseLost(InputError):
    """Another job has taken over the run. To start this one again would not help."""


KINDS = (StoreUnavailable, PassingError, LeaseLost, InputError)


class SlowPathWarning(RuntimeWarning):
    """A fast path cannot be used here, and a slower one takes over."""


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Put a file or a setting before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise kind_of(error)(f"{subject}: {error}") from error


def kind_of(error: Exception | None) -> type[InputError]:
    """Among those that a launcher tells apart."""
    return next((kind for kind in KINDS if isinstance(error, kind)), InputError)


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch raises a plain RuntimeError on a CPU."""
    words = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    is_told = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return is_told or isinstance(error, MemoryError)


def is_lost_rank(error: Exception) -> bool:
    """The store's errors have types. gloo's have none, and NCCL has one for all that goes wrong."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    is_typed = "DistError" in kinds and "DistBackendError" not in kinds
    return is_typed or (isinstance(error, RuntimeError) and bool(_LOST_RANK.search(str(error))))


def is_full_disk(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def explanation(error: Exception) -> str | None:
    """What to print in place of a traceback, unless the error is a fault of this program."""
    if is_full_disk(error):
        assert isinstance(error, OSError)
        place = error.filename or f"A scratch file in {tempfile.gettempdir()} (TMPDIR) or the cache"
        return (
            f"{place} could not be written: {error.strerror}. Free some space, and run this again."
        )
    if isinstance(error, InputError | OSError):
        return as_named(error)
    if is_out_of_memory(error):
        return f"Out of memory. {error}".strip()
    # NCCL gives the cause on its last line, and PyTorch may add a C++ stack after that.
    said = str(error).partition("\nException raised from")[0].strip() or type(error).__name__
    if is_lost_rank(error):
        return (
            "Another rank has died or does not answer. Its host's log may say why. The "
            f"connection said: {said}"
        )
    if isinstance(error, RuntimeError) and _BACKEND_FAULT.search(said):
        return (
            f"The ranks cannot communicate. {said}\nCheck NCCL_SOCKET_IFNAME and "
            "GLOO_SOCKET_IFNAME, the size of /dev/shm, and that each rank has a GPU of its own. "
            "NCCL_DEBUG=INFO shows more."
        )
    return None


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that one of the package's extras provides."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} cannot be imported ({error}). It comes with the '{extra}' extra: "
            f'run pip install -e ".[{extra}]" in the checkout.'
        ) from error


def check_range(
    name: str,
    value: object,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> None:
    """Refuse anything but a finite number within the given limits."""
    limits = {
        "at least": (at_least, operator.ge),
        "above": (above, operator.gt),
        "at most": (at_most, operator.le),
        "below": (below, operator.lt),
    }
    given = [(words, limit, holds) for words, (limit, holds) in limits.items() if limit is not None]
    if not (
        isinstance(value, Real)
        and math.isfinite(value)
        and all(holds(value, limit) for _, limit, holds in given)
    ):
        wanted = " and ".join(f"{words} {limit:g}" for words, limit, _ in given) or "finite"
        raise InputError(f"{name} is {value!r}, but must be a number that is {wanted}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}. Choose from: {', '.join(map(str, choices))}.")
