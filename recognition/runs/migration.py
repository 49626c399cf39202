"""All that the runs of earlier releases need, to go on by the same command."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recognition.data import FaceDataset, ImageSet
from recognition.data.files import ImageFiles, LabelledFiles
from recognition.data.index.cache import Index, digest_of
from recognition.data.index.names import LabelCollector, NamePacker, composed, in_class_order
from recognition.data.people import is_number
from recognition.data.sources import TreeReader, read_tree
from recognition.data.text.columns import ListOptions
from recognition.data.trees.folders import entries_of
from recognition.data.trees.labels import UnclearLabels
from recognition.data.trees.sets import FolderImages, LabelledFolder
from recognition.data.trees.tree import Tree
from recognition.data.views import Relabelled, UnlabelledDataset, shared_people
from recognition.distributed import failing_together, gather_json
from recognition.errors import InputError, about

# Keys that a resumed run must match, each with the value that runs from before it in effect had.
KEYS_ADDED_LATER: dict[str, Any] = {
    "continue_from": None,
    "adapter.name": "none",
    "adapter.rank": 8,
    "adapter.alpha": 16.0,
    "augmentation.type": None,
    "augmentation.mask": 0.0,
    "augmentation.tiny": 0.0,
    "head.weight": 1.0,
    "head.pair_weight": 0.0,
    "loss.type": None,
    "loss.weight": 1.0,
    "optimizer.type": None,
    "pace.name": "plain",
    "pace.share": None,
    "pace.lr_factor": 1.0,
    "schedule.min_warmup_steps": 0,
    "teacher.weight": 40.0,
    "teacher.batch_size": 32,
    "teacher.blend": 0.0,
    "teacher.sees_originals": False,
    "train.frozen": [],
}
REMOVED_KEYS = ("augmentation.batched",)
# Up to ee93380, a margin had the exact gradient unless this key was true. These had no such key.
GRADIENT_KEY = "margin.straight_through"
_KEYLESS_MARGINS = ("SphereFace", "AdaFace", "ElasticFace", "MagFace", "CurricularFace")
# head.scale in experiment=small: today, and up to ee93380.
SMALL_SCALE, EARLIER_SMALL_SCALE = 20.0, 32.0
# In a manifest. It is true, or missing, if the run began with those earlier defaults.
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


def migrated_file(settings: dict[str, Any]) -> dict[str, Any]:
    """The sections of a run's config.yaml, as this release would have written them."""
    for section, key in (removed.split(".") for removed in REMOVED_KEYS):
        if isinstance(settings.get(section), dict):
            settings[section].pop(key, None)
    with suppress(LookupError, TypeError, AttributeError):
        if "large_every_steps" in settings["eval"] and settings["head"]["pair_weight"]:
            settings["eval"].setdefault("all_pairs", True)  # The loss on pairs used to imply it.
    return settings


def migrated_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Up to ee93380, the loop kept in `progress` what the callbacks now keep."""
    manifest["settings"] = migrated(manifest["settings"])
    if progress := manifest.pop("progress", None):
        manifest["window"] = progress["window"]
        manifest["regression"] = {"first_accuracies": progress.get("first_accuracies", {})}
        manifest["best"] = {key: progress.get(f"best_{key}") for key in ("metric", "merit", "step")}
        manifest["best"]["is_lower_better"] = str(progress.get("best_metric")).endswith("/eer")
    return manifest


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


def began_with_earlier_scale(manifest: Mapping[str, Any]) -> bool:
    has_it = manifest.get("settings", {}).get("head.scale") == EARLIER_SMALL_SCALE
    return has_it and manifest.get(EARLIER_DEFAULTS, True)


class DataRules(NamedTuple):
    """How a release reads a folder, and whom it joins in a mix."""

    read_tree: TreeReader
    shared_people: Callable[[FaceDataset, bool], Sequence[Collection[int]]]


TODAYS_RULES = DataRules(read_tree, shared_people)
# The first release passed over all these in a folder, and the next two over the last.
_LATER_TYPES = (".heic", ".heif", ".tif", ".tiff", ".hif")


class _TopFolders(LabelledFiles):
    """Up to ee93380, each folder directly in a set was a person, whatever else the set held."""

    is_by_folder = True
    refusal: UnclearLabels | None = None  # what a new run is told

    def __init__(self, tree: Tree, passed_over: tuple[str, ...]) -> None:
        by_folder: dict[str, NamePacker] = defaultdict(NamePacker)
        for path in tree.images:
            if "/" in path and not path.lower().endswith(passed_over):
                by_folder[path.partition("/")[0]].append(path)
        names, labels, later_types = NamePacker(), LabelCollector(), 0
        for folder in in_class_order(entries_of(str(tree.source))[1]):
            for path in by_folder[folder].names():
                names.append(path)
                labels.append(folder)
                later_types += path.lower().endswith(_LATER_TYPES)
        arrays = names.arrays("images") | labels.arrays()
        if later_types:  # Their number was a part of the fingerprint.
            arrays["later_types"] = np.array([later_types])
        facts = {"origin": "its top folders, as when the run began"}
        super().__init__(tree.source, Index(arrays, [], digest_of(arrays), facts), tree.source)


def _read_as_before(
    passed_over: tuple[str, ...], tree: Tree, options: ListOptions | None
) -> ImageSet:
    if tree.archives is not None:
        return read_tree(tree, options)
    if options is not None:
        return _TopFolders(tree, passed_over)
    kept = NamePacker(path for path in tree.images if not path.lower().endswith(passed_over))
    return ImageFiles(tree.source, kept.names())


def _exactly_shared(dataset: FaceDataset, numbers: bool) -> list[list[int]]:
    """Up to ee93380, only names that were spelt alike were joined."""
    groups = defaultdict(list)
    for group in shared_people(dataset, numbers):
        for label, person in group.items():
            groups[composed(person.name)].append(label)
    return [labels for labels in groups.values() if len(labels) > 1]


def _read_or_put_off_refusal(tree: Tree, options: ListOptions | None) -> ImageSet:
    try:
        return read_tree(tree, options)
    except UnclearLabels as refusal:
        if tree.archives is not None:
            raise
        earlier = _TopFolders(tree, _LATER_TYPES[-1:])
        if earlier.num_classes < 2:
            raise
        earlier.refusal = refusal
        return earlier


# A folder whose labels are unclear may have a stored run. `as_first_read` refuses it otherwise.
UNTIL_A_RUN_IS_FOUND = DataRules(_read_or_put_off_refusal, shared_people)
_EARLIER_RULES = [
    DataRules(partial(_read_as_before, passed_over), _exactly_shared)
    for passed_over in (_LATER_TYPES[-1:], _LATER_TYPES)
]


def _may_have_changed(whole: FaceDataset) -> bool:
    if isinstance(whole, UnlabelledDataset):
        return isinstance(whole.images, FolderImages) and ".hif" in whole.images.tree.suffixes
    if not isinstance(whole, LabelledFolder):
        return isinstance(whole, _TopFolders)
    if not whole.is_by_top_folder or whole.tree.suffixes & {*_LATER_TYPES}:
        return True
    # A folder without images could keep numbered people from being listed by their numbers.
    return is_number(whole.class_names[0]) and not all(map(is_number, entries_of(whole.source)[1]))


def as_first_read(
    dataset: FaceDataset,
    reopen: Callable[[DataRules], FaceDataset],
    has_run: Callable[[FaceDataset], bool],
) -> FaceDataset:
    """A stored run goes on with the images and the people that it began with. All ranks call it."""
    wholes = dataset.wholes()
    may_differ = isinstance(dataset, Relabelled) or any(map(_may_have_changed, wholes))
    if not any(gather_json(may_differ)) or has_run(dataset):
        return dataset
    for rules in _EARLIER_RULES:
        earlier = dataset
        with suppress(InputError):  # By those rules, there may be no set at all.
            earlier = reopen(rules)
        if has_run(earlier):
            return earlier
    with failing_together(), about("data.root"):
        for whole in wholes:
            if isinstance(whole, _TopFolders) and whole.refusal:
                raise whole.refusal
    return dataset
