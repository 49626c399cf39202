"""Running the `recognition` command inside the test's process, or a rank's."""

import contextlib
import io
from typing import NamedTuple

from recognition.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*arguments):
    """What the command prints."""
    result = command(*arguments)
    assert result.status == 0, result.err
    return result.out


def refusal(*arguments):
    """The command's error message."""
    result = command(*arguments)
    assert result.status in (1, 2), result.out
    return result.err
