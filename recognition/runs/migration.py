"""All that the runs of earlier releases need, to go on by the same command."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from recognition.data import FaceDataset
from recognition.distributed import gather_json
from recognition.errors import InputError

# Keys that a resumed run must match, each with the value that runs from before it in effect had.
KEYS_ADDED_LATER: dict[str, Any] = {
    "continue_from": None,
    **{"head.weight": 1.0, "head.pair_weight": 0.0},
    **{"train.frozen": [], "schedule.min_warmup_steps": 0},
    **{"augmentation.type": None, "loss.type": None, "loss.weight": 1.0},
    **{"teacher.weight": 40.0, "teacher.batch_size": 32, "teacher.blend": 0.0},
    "teacher.sees_originals": False,
    **{"augmentation.mask": 0.0, "augmentation.tiny": 0.0},
    **{"adapter.name": "none", "adapter.rank": 8, "adapter.alpha": 16.0},
}
REMOVED_KEYS = ("augmentation.batched",)


def migrated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings by dotted key, as this release would have stored them."""
    kept = {key: value for key, value in settings.items() if key not in REMOVED_KEYS}
    return kept | {key: value for key, value in KEYS_ADDED_LATER.items() if key not in kept}


def default_output_dir(name: str, settings: Mapping[str, Any]) -> Path:
    """A later key at its earlier value is left out of the hash, so that no run's folder moves."""
    hashed = dict(item for item in settings.items() if item not in KEYS_ADDED_LATER.items())
    digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()
    return Path("runs", f"{name}-{digest[:8]}")


def as_first_listed(
    dataset: FaceDataset,
    without_later_types: Callable[[], FaceDataset],
    has_run: Callable[[FaceDataset], bool],
) -> FaceDataset:
    """A run that began when TIFF and HEIC files were passed over goes on without them."""
    if not any(gather_json(dataset.has_later_types)):
        return dataset
    earlier = dataset
    with suppress(InputError):  # Without them, there may be no set at all.
        earlier = without_later_types()
    return earlier if has_run(earlier) else dataset
