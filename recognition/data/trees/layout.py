"""Which of a tree's folders are its people.

After any wrappers, they are the top folders, each with all the images below it. But the parts of a
download, with people in each, look just like people with a folder for each video. So folders
within a top folder cast doubt on it, unless their names or their numbers show what they are.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

from recognition.data.people import is_number

_SPLITS = r"train|training|val|valid|validation|dev|test|testing|gallery|probes?"
_CONTAINERS = r"images?|imgs?|data|dataset|faces|photos|pictures|files|aligned|crops"
_PARTS = r"part|shard|batch|chunk|split|set|subset|vol|volume|disk|folder|archive|subjects"
_NO_PERSON = re.compile(rf"(?i)({_SPLITS}|{_CONTAINERS}|{_PARTS})([ _.-]?[0-9].*|[ _.-][a-z])?")
_SPLIT = re.compile(rf"(?i)({_SPLITS})")
# Large sets spread their files over folders such as 000 or 3f. Small ones number people so.
_BUCKET = re.compile(r"(?i)[0-9]{1,5}|[0-9a-f]{2}|[a-z]")
_DATE = re.compile(r"(19|20)[0-9]{2}([ _.-].*|[01][0-9][0-3][0-9])?")
# People outnumber their videos so many times over. Parts never outnumber their people so.
_MANY = 10
# One preview among so many folders does not make a part of a download a person.
_FOLDERS_TO_AN_IMAGE = 4


@dataclass
class Folder:
    """One that has images in or below it."""

    name: str
    images: int = 0  # directly in it
    folders: dict[str, "Folder"] = field(default_factory=dict)

    @property
    def branches(self) -> list[str]:
        """The folders in it, or in the one folder that is all it holds."""
        if not self.images and len(self.folders) == 1:
            return next(iter(self.folders.values())).branches
        return list(self.folders)

    @property
    def depth_of_branches(self) -> int:
        if not self.images and len(self.folders) == 1:
            return 1 + next(iter(self.folders.values())).depth_of_branches
        return 1 if self.folders else 0

    @property
    def may_hold_people(self) -> bool:
        branches = self.branches
        if names_no_person(self.name):
            return bool(self.folders) and not all(map(_DATE.fullmatch, self.folders))
        if len(branches) < 2 or _FOLDERS_TO_AN_IMAGE * self.images >= len(branches):
            return False
        return not all(map(self._is_occasion, branches))

    def _is_occasion(self, branch: str) -> bool:
        """Whether a branch is a date, or repeats the person's name as ann_2 does."""
        repeats = self.name.isalpha() and re.match(rf"{self.name}[ _.-]?[0-9]", branch)
        return bool(repeats or _DATE.fullmatch(branch))


def names_no_person(name: str) -> bool:
    return _NO_PERSON.fullmatch(name) is not None


class Layout:
    """`wrappers` is the path, ending in a slash, of the folders that only wrap the rest."""

    def __init__(self, paths: Iterable[str]) -> None:
        root = Folder("")
        for folder, count in Counter(path.rpartition("/")[0] for path in paths).items():
            place = root
            if folder:
                for name in folder.split("/"):
                    place = place.folders.setdefault(name, Folder(name))
            place.images = count
        self.wrappers = ""
        while len(root.folders) == 1 and _is_wrapper(only := next(iter(root.folders.values()))):
            root, self.wrappers = only, f"{self.wrappers}{only.name}/"
        self.tops = list(root.folders.values())

    @property
    def splits(self) -> list[str]:
        """Those among the top folders, if there are several."""
        found = [top.name for top in self.tops if _SPLIT.fullmatch(top.name)]
        return found if len(found) > 1 and 2 * len(found) >= len(self.tops) else []

    @property
    def has_no_people(self) -> bool:
        """Whether the images lie loose, or only in folders such as `images` or `2019`."""
        is_by_date = len(self.tops) > 1 and all(_DATE.fullmatch(top.name) for top in self.tops)
        is_generic = all(names_no_person(top.name) for top in self.tops)
        return (is_by_date or is_generic) and not any(top.may_hold_people for top in self.tops)

    @property
    def is_in_buckets(self) -> bool:
        return all(_BUCKET.fullmatch(top.name) for top in self.tops)

    def doubtful_top(self) -> Folder | None:
        """A top folder that may be no person, but hold several."""
        holders = [top for top in self.tops if top.may_hold_people]
        generic = [top for top in holders if names_no_person(top.name)]
        if generic or not holders:
            return next(iter(generic), None)
        if self.is_in_buckets and not any(top.images for top in self.tops):
            return holders[0]
        branches = [top.branches for top in holders]
        usual_count = median(map(len, branches))
        are_many = len(holders) >= _MANY * usual_count and 2 * len(holders) > len(self.tops)
        # Everybody has a folder `frontal`. No person is in most parts of a download.
        uses = Counter(name for top in self.tops for name in top.branches)
        recur = all(2 * sum(uses[name] > 1 for name in own) > len(own) for own in branches)
        return None if are_many or (recur and len(self.tops) > usual_count) else holders[0]

    def folders_of(self, path: str) -> list[str]:
        """The folders of an image below the wrappers. One that lies in a wrapper has none."""
        return path[len(self.wrappers) :].split("/")[:-1] if path.startswith(self.wrappers) else []

    def labels(self, paths: Sequence[str], depth: int | None) -> Iterator[str | None]:
        """Each image's folder at `depth`, from 1, or else the one that it lies in.

        A name is one person wherever it stands, and a number is one only within its folder.
        """

        def home(path: str) -> list[str]:
            folders = self.folders_of(path)
            return folders if depth is None or len(folders) <= depth else folders[:depth]

        homes = set() if depth == 1 else {tuple(home(path)) for path in paths}
        uses = Counter(folders[-1] for folders in homes if folders)
        for folders in map(home, paths):
            if not folders:
                yield None
            elif uses[folders[-1]] > 1 and is_number(folders[-1]):
                yield "/".join(folders)
            else:
                yield folders[-1]


def _is_wrapper(folder: Folder) -> bool:
    has_one_folder = not folder.images and len(folder.folders) == 1
    is_dated = has_one_folder and _DATE.fullmatch(next(iter(folder.folders)))
    return folder.may_hold_people or (has_one_folder and not is_dated)
