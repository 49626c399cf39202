"""The user's edits of a merge. They are kept apart from its result, and outlast every rerun.

After a line with the version, edits.jsonl has a line for each. It names no file, so it holds
nothing of an image that has left the sources but a digest.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from recognition.curation.merging.catalogue import ImageKey
from recognition.errors import InputError
from recognition.files import write_text_atomically

EDITS_FILE, EDITS_VERSION = "edits.jsonl", 1
KEEP, MOVE, DROP, UNDO = "keep", "move", "drop", "undo"


@dataclass(frozen=True)
class Edit:
    image: ImageKey
    action: str  # keep it under its own label, move it, or drop it
    identity: str = ""  # where it moves
    # Images of that person, as a name may pass to a namesake. A new person has none.
    beside: tuple[ImageKey, ...] = ()
    overrules_against: bool = False  # It was kept in the knowledge that it shows a test person.


class Edits:
    def __init__(self, edits: Iterable[Edit] = ()) -> None:
        self._by_image = {_slot(edit.image): edit for edit in edits}

    def all(self) -> list[Edit]:
        return list(self._by_image.values())

    def of(self, image: ImageKey) -> Edit | None:
        return self._by_image.get(_slot(image)) or self._by_image.get((image.content, None))

    def add(self, edit: Edit) -> None:
        """The same edit again changes nothing, so it goes on meaning the same person."""
        earlier = self.of(edit.image)
        if earlier:
            if replace(edit, image=earlier.image, beside=earlier.beside) == earlier:
                return
            del self._by_image[_slot(earlier.image)]
        if edit.action != UNDO:
            self._by_image[_slot(edit.image)] = edit

    def write(self, path: Path) -> None:
        if self._by_image or path.exists():
            lines = [{"version": EDITS_VERSION}, *map(asdict, self.all())]
            write_text_atomically(path, "".join(f"{json.dumps(line)}\n" for line in lines))

    @staticmethod
    def read(path: Path) -> "Edits":
        if not path.exists():
            return Edits()
        try:
            header, *lines = map(json.loads, filter(bytes.strip, path.read_bytes().splitlines()))
            if header["version"] != EDITS_VERSION:
                raise ValueError(f"its version is {header['version']}, not {EDITS_VERSION}")
            return Edits(map(_parsed, lines))
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{path} does not hold a merge's edits ({error}). Restore it, or move it away."
            ) from error


def _slot(image: ImageKey) -> tuple[int, int | None]:
    return image.content, None if image.is_unique else image.place


def _parsed(line: dict) -> Edit:
    if line["action"] not in (KEEP, MOVE, DROP):
        raise ValueError(f"{line['action']!r} is no action")
    beside = tuple(ImageKey(*key) for key in line["beside"])
    image = ImageKey(*line["image"])
    return Edit(image, line["action"], line["identity"], beside, line["overrules_against"])
