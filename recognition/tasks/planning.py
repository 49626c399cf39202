"""What a run will cost, and the smallest change that makes one fit."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

# Above this share of a rank's memory, the estimate's own error could decide.
TIGHT_SHARE = 0.85
Change = dict[str, Any]  # new values, by the key or the option that takes them


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Its fields are the keys of `recognition plan --json`. Memory is that of the fullest rank."""

    device: str
    ranks: int
    images: int
    identities: int
    steps: int
    batch_size: int
    memory_bytes: int
    memory_items: dict[str, int]
    capacity_bytes: int
    recomputes_activations: bool
    fits: bool
    changes: list[Change]  # Each makes the run fit, and the first disturbs it least.
    checkpoint_bytes: int
    checkpoints_kept: int  # at most, at one time
    saving_bytes: int  # of the host's memory, for a rank's copy during a save in the background
    operations: dict[str, int]  # floating-point, of the whole run, by part
    images_loaded: int  # over the whole run
    images_per_second: float | None  # that the loaders must deliver, at the user's speed
    seconds: float | None  # at that speed
    notes: list[str]  # what the figures leave out

    @property
    def is_tight(self) -> bool:
        return self.memory_bytes > TIGHT_SHARE * self.capacity_bytes


def smallest_changes(
    ladders: Mapping[str, Sequence[Any]], fits: Callable[[Change], bool]
) -> list[Change]:
    """The ways to fit that change the fewest settings, each by as little as it can.

    `ladders` has the values that each setting could take, from the mildest to the one that saves
    most. The settings that disturb a run least come first.
    """
    keys = [key for key, values in ladders.items() if values]
    for count in range(1, len(keys) + 1):
        utmost = ({key: ladders[key][-1] for key in own} for own in combinations(keys, count))
        if found := [_mildest(change, ladders, fits) for change in utmost if fits(change)]:
            return found
    return []


def _mildest(
    change: Change, ladders: Mapping[str, Sequence[Any]], fits: Callable[[Change], bool]
) -> Change:
    """The setting that disturbs most is eased first."""

    def eased(key: str) -> Any:
        values = ladders[key]
        return values[bisect_left(values, True, key=lambda value: fits(change | {key: value}))]

    for key in reversed(list(change)):
        change = change | {key: eased(key)}
    return change
