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
# Up to ee93380, a margin had the exact gradient unless this key was true. These had no such key.
GRADIENT_KEY = "margin.straight_through"
_KEYLESS_MARGINS = ("SphereFace", "AdaFace", "ElasticFace", "MagFace", "CurricularFace")
# In a manifest. It is true, or missing, if the run began when the exact gradient was the default.
EARLIER_DEFAULTS = "has_earlier_defaults"


def _margin_name(settings: Mapping[str, Any]) -> str | None:
    """That of a built-in margin."""
    module, _, name = str(settings.get("margin.type")).rpartition(".")
    return name if module.partition(".")[0] == "recognition" else None


def migrated(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Stored settings by dotted key, as this release would have stored them."""
    kept = {key: value for key, value in settings.items() if key not in REMOVED_KEYS}
    if _margin_name(kept) in (*_KEYLESS_MARGINS, "ArcFace", "CombinedMargin"):
        kept.setdefault(GRADIENT_KEY, False)
    return kept | {key: value for key, value in KEYS_ADDED_LATER.items() if key not in kept}


def default_output_dir(name: str, settings: Mapping[str, Any]) -> Path:
    """A later key at its earlier value is left out of the hash, so that no run's folder moves."""
    hashed = dict(item for item in settings.items() if item not in KEYS_ADDED_LATER.items())
    if _margin_name(hashed) in _KEYLESS_MARGINS and hashed.get(GRADIENT_KEY) is False:
        del hashed[GRADIENT_KEY]
    digest = hashlib.sha256(json.dumps(hashed, sort_keys=True).encode()).hexdigest()
    return Path("runs", f"{name}-{digest[:8]}")


def began_with_exact_gradient(manifest: Mapping[str, Any]) -> bool:
    """Whether it did so by default. A command that leaves the gradient open resumes such a run."""
    is_exact = manifest.get("settings", {}).get(GRADIENT_KEY) is False
    return is_exact and manifest.get(EARLIER_DEFAULTS, True)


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
