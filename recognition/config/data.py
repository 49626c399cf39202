"""The settings of the training set, and of how batches are drawn from it."""

from dataclasses import dataclass, field
from typing import Any

from recognition.config.checks import HUGE, check_keys, check_paths
from recognition.config.own_classes import OwnClass
from recognition.errors import InputError, check_choice, check_range


@dataclass(frozen=True)
class DataConfig:
    root: Any = None
    """The training set, or a list of sets to mix. Without it, the run trains on the demo."""
    exclude: Any = None
    """A file that lists images and people to leave out. For a mix, you may give one file for each
    set."""
    images: Any = None
    """If the set is a list: the folder that its paths start in. For a mix, you may give one folder
    for each set."""
    path_column: str | None = None
    """If the set is a list: its column of paths, by header or by number from 1."""
    label_column: str | None = None
    """If the set is a list: its column of labels, by header or by number from 1."""
    labels_from: Any = None
    """Where the labels of a folder or an archive come from: a depth of folders, `parent`, `files`
    or a table's path. For a mix, you may give one value for each set."""
    same_names: str | None = None
    """What it means if a name occurs in several sets of a mix. With `join` it is one person, and
    with `apart` it is a different person in each set."""
    weights: list[float] | None = None
    """For each set of a mix, a factor on how often its images are drawn."""
    balance: float = 0.0
    """From 0, which draws every image equally often, to 1, which draws every person equally
    often."""
    images_per_identity: int | None = None
    """K, for batches of P people with K images each. P is `train.batch_size` / K."""
    sampler: dict[str, Any] = field(default_factory=dict)
    """`data.sampler.type` names a class of yours that chooses each step's images."""
    aligned: bool = False
    """Set this to say that the images are aligned faces, although they are larger than 112×112 and
    than the model's input."""
    workers: int | None = None
    """The number of loader processes for each rank. By default there are none on a CPU, and up to 8
    on a GPU."""
    cache: str | None = None
    """The folder in which a host keeps its copy of data from a URL. The default is
    `~/.cache/recognition`."""
    max_unreadable_share: float = 0.01
    """The run stops if more than this share of the images is unreadable."""
    synthetic_classes: int | None = None
    """With `data=synthetic`: the number of made-up people."""
    synthetic_images: int = 100_000
    """With `data=synthetic`: the number of made-up images."""

    def __post_init__(self) -> None:
        for name in ("root", "exclude", "images"):
            check_paths(f"data.{name}", getattr(self, name))
        if self.same_names is not None:
            check_choice("data.same_names", self.same_names, ("join", "apart"))
        sets = len(self.root) if isinstance(self.root, list) else 1
        if self.weights is not None and len(self.weights) != sets:
            raise InputError(f"data.weights is {self.weights}. Give one for each of {sets} set(s).")
        for weight in self.weights or []:
            check_range("each of data.weights", weight, above=0, at_most=HUGE)
        check_keys("data", self, "workers", at_least=0, at_most=256)
        check_keys("data", self, "max_unreadable_share", "balance", at_least=0, at_most=1)
        check_keys("data", self, "synthetic_classes", "synthetic_images", at_least=1)
        check_keys("data", self, "images_per_identity", at_least=1)
        ways_to_draw = {
            "data.sampler.type": self.own_sampler,
            "data.images_per_identity": self.images_per_identity,
            "data.weights or data.balance": self.weights or self.balance,
        }
        if len(chosen := [key for key, value in ways_to_draw.items() if value]) > 1:
            raise InputError(f"{chosen[0]} and {chosen[1]} both choose the batches. Give one.")

    @property
    def own_sampler(self) -> OwnClass | None:
        return OwnClass.of("data.sampler", self.sampler)
