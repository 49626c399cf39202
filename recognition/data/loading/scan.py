"""Reading a whole set once, in order and in parallel."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from recognition.data.loading.workers import available_cores, map_in_workers
from recognition.errors import InputError
from recognition.progress import progress

Result = TypeVar("Result")
# Images a task. Photographs take long, so that larger tasks would leave workers idle at the end.
FACES_AT_ONCE, PHOTOS_AT_ONCE = 128, 8


def scan(
    function: Callable[[int], Result],
    count: int,
    description: str,
    workers: int | None,
    at_once: int = FACES_AT_ONCE,
) -> Generator[Result | InputError, None, None]:
    """`function(i)` for each i below `count`, or the InputError that it raised.

    `workers=None` uses every core.
    """
    if workers is not None and workers < 0:
        raise InputError(f"The number of workers is {workers}. Give 0 or more.")

    def attempt(index: int) -> Result | InputError:
        try:
            return function(index)
        except InputError as error:
            return InputError(str(error))  # without the traceback, which holds the image

    def chunk(start: int) -> list[Result | InputError]:
        return [attempt(index) for index in range(start, min(start + at_once, count))]

    if workers is None:
        workers = available_cores() if count > at_once else 0
    chunks = map_in_workers(chunk, range(0, count, at_once), workers)
    with closing(chunks), progress(description, count) as bar:
        for results in chunks:
            yield from results
            bar.update(len(results))
