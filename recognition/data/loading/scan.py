"""Reading a whole set once, in order and in parallel."""

from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeVar

from recognition.data.loading.workers import available_cores, map_in_workers
from recognition.errors import InputError
from recognition.progress import progress

Result = TypeVar("Result")
_CHUNK_IMAGES = 128


def scan(
    function: Callable[[int], Result], count: int, description: str, workers: int | None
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
        return [attempt(index) for index in range(start, min(start + _CHUNK_IMAGES, count))]

    if workers is None:
        workers = available_cores() if count > _CHUNK_IMAGES else 0
    chunks = map_in_workers(chunk, range(0, count, _CHUNK_IMAGES), workers)
    with closing(chunks), progress(description, count) as bar:
        for results in chunks:
            yield from results
            bar.update(len(results))
