"""Names and paths in a list: how they are written so as to read back, and where they start."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

from recognition.data.images import find_file, has_image_suffix, starts_like_image
from recognition.errors import InputError
from recognition.storage import fetched

# What a reader would take for a line end, a folder's slash, padding or an escape, or cannot decode.
_NEVER_PLAIN = r"[\0-\x1f\\\ud800-\udfff\ufeff]"
_UNSAFE = _NEVER_PLAIN + r"|\A\s|\s\Z|%(?=\{)"
_HAS_CODE = re.compile(_NEVER_PLAIN + r"|[\s%;]")
_ESCAPE = re.compile(r"%\{([0-9a-f]{2,4})\}")
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_SEARCHED_FOLDERS, _WRAPPED_FOLDERS = 64, 4
_REMEMBERED_MISSES = 256
NAME_THE_FOLDER = (
    "Put the list in their folder, or name that folder with --images where a command has it (in "
    "training, data.images)."
)


def format_rows(rows: Iterable[Sequence[str]], separator: str = "\t") -> str:
    """Text that `Table` reads back. A character that it could not hold is written as %{code}."""
    unsafe = re.compile(_UNSAFE + "|;" * (separator == ","))
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows(
        [unsafe.sub(lambda found: f"%{{{ord(found[0]):02x}}}", field) for field in fields]
        for fields in rows
    )
    return buffer.getvalue()


def unescaped(field: str) -> str:
    return _ESCAPE.sub(_character_of, field) if "%" in field else field


def _character_of(code: re.Match[str]) -> str:
    """A code that we never write, such as "%{41}", is part of the name."""
    character = chr(int(code[1], 16))
    return character if _HAS_CODE.match(character) else code[0]


def listed_path(path: str) -> str:
    """A spreadsheet would take "=..." for a formula, and a reader "#..." for a comment."""
    return path if path[0].isalnum() or path.startswith(("../", "/")) else f"./{path}"


def portable_path(field: str) -> str:
    """A path from a list, with forward slashes and no leading "./"."""
    return unescaped(field.replace("\\", "/").removeprefix("./"))


def spreadsheet_text(text: str) -> str:
    """What a spreadsheet would run as a formula is written after an apostrophe."""
    return f"'{text}" if _FORMULA.match(text) and not re.fullmatch(r"-[0-9.]+", text) else text


def from_spreadsheet(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


class Places:
    """The folder `images`, or else the folders near the list `path`."""

    def __init__(self, path: Path, images: Path | None = None) -> None:
        if images is not None and not images.is_dir():
            raise InputError(f"{images} is not a folder. Name the folder of {path.name}'s images.")
        if images is None:
            fetched(path.parent)
        self._path, self._images = path, images
        self.missed: list[Path] = []  # Were one of these there, the list would read otherwise.

    def holds(self, field: str) -> bool:
        """Whether a field is the path of an image that exists."""
        name = portable_path(field)
        for root in self._roots:
            file = find_file(root / name)
            if file and (has_image_suffix(name) or starts_like_image(file)):
                return True
            if has_image_suffix(name) and len(self.missed) < _REMEMBERED_MISSES:
                self.missed.append(root / name)
        return False

    def root(
        self,
        names: Sequence[str],
        find: Callable[[Path, str], object] = lambda root, name: find_file(root / name),
    ) -> Path | None:
        """The likeliest folder in which `find` finds any of a sample of the names."""
        sample = names[:: max(1, len(names) // 16)]

        def has_images(root: Path) -> bool:
            return any(find(root, name) for name in sample)

        found: list[Path] = []
        for roots in self._groups():
            if found := list(filter(has_images, roots)):
                break
        if self._images is None and not {self._path.parent, self._path.with_suffix("")} & {*found}:
            # A download often unpacks a level deeper, and may be a copy with the same names.
            found += _wrapped_in(self._beside, has_images)
        if len(found) > 1:
            raise InputError(
                f"The images of {self._path} could be those in {found[0]} or in {found[1]}. "
                + NAME_THE_FOLDER
            )
        return next(iter(found), None)

    @cached_property
    def _beside(self) -> list[Path]:
        return _folders_in(self._path.parent, _SEARCHED_FOLDERS)

    @cached_property
    def _roots(self) -> list[Path]:
        return [root for root in dict.fromkeys(chain(*self._groups())) if root.is_dir()]

    def _groups(self) -> Iterator[list[Path]]:
        """Groups of equally likely folders, the likeliest first."""
        if self._images is not None:
            yield [self._images]
            return
        folder = self._path.parent
        yield [folder]
        yield [self._path.with_suffix("")]
        yield self._beside
        yield [folder.parent]
        # RFW keeps txts/African/African_pairs.txt for data/African.
        yield [folder.parent.parent / "data" / folder.name]


def _folders_in(folder: Path, most: int) -> list[Path]:
    """None, if there are more than `most`."""
    folders = list(islice((entry for entry in folder.glob("[!.]*") if entry.is_dir()), most + 1))
    return sorted(folders) if len(folders) <= most else []


def _wrapped_in(
    folders: Iterable[Path], has_images: Callable[[Path], bool], depth: int = 2
) -> Iterator[Path]:
    """The folders with the images that lie up to `depth` levels inside those without."""
    for folder in folders:
        if depth and not has_images(folder):
            inner = _folders_in(folder, _WRAPPED_FOLDERS)
            yield from filter(has_images, inner)
            yield from _wrapped_in(inner, has_images, depth - 1)


def with_whole_path(fields: Sequence[str], start: int = 0) -> list[str]:
    """The fields, with the path at `start` joined again if it was cut at its spaces."""
    ends = (i + 1 for i in range(start, len(fields)) if has_image_suffix(fields[i]))
    end = next(ends, start + 1)
    return [*fields[:start], " ".join(fields[start:end]), *fields[end:]]


def leading_path(fields: Sequence[str]) -> str:
    return with_whole_path(fields)[0]
