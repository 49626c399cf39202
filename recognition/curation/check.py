"""Finding out what a data set is, and what is wrong with it."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any, Literal

import numpy as np

from recognition.data.dataset import FaceDataset, ImageSet
from recognition.data.formats.built_in import is_demo
from recognition.data.loading.workers import scan
from recognition.data.pairs.drawing import FOLDS
from recognition.data.pairs.pair_set import PairSet
from recognition.data.sources import Source, is_list_file, resolve_source
from recognition.data.text.pair_lists import is_cfp_split, looks_like_pair_list
from recognition.errors import InputError


def kind_of(source: Source, images: Source | None = None) -> Literal["training", "pairs"]:
    if is_demo(source):
        return "training"
    path = resolve_source(source)
    if path.is_dir():
        return "pairs" if is_cfp_split(path) else "training"
    if not is_list_file(path):
        return "training"
    folder = resolve_source(images) if images else None
    is_pairs = path.suffix.lower() == ".bin" or looks_like_pair_list(path, folder)
    return "pairs" if is_pairs else "training"


def check_dataset(dataset: FaceDataset, workers: int | None = None) -> dict[str, Any]:
    """A report that is ready for JSON."""
    counts = np.bincount(dataset.labels)
    report, duplicates = _check_images(dataset, workers)
    groups = []
    for indices in duplicates:
        names, files = list(map(dataset.image_name, indices)), list(map(dataset.origin, indices))
        people = [dataset.class_names[label] for label in dataset.labels[indices]]
        groups.append({"images": names, "identities": people})
        if files != names:
            groups[-1]["files"] = files
    return report | {
        "classes": dataset.num_classes,
        "images_per_class": {
            "min": int(counts.min()),
            "median": float(np.median(counts)),
            "mean": float(counts.mean()),
            "max": int(counts.max()),
        },
        "classes_with_one_image": int(np.count_nonzero(counts == 1)),
        "duplicates": groups,
        "duplicates_across_identities": sum(len(set(group["identities"])) > 1 for group in groups),
    }


def check_pair_set(pair_set: PairSet, workers: int | None = None) -> dict[str, Any]:
    """A report that is ready for JSON."""
    report, duplicates = _check_images(pair_set.images, workers)
    first_copy = np.arange(len(pair_set.images))
    for group in duplicates:
        first_copy[group] = group[0]
    pairs = np.sort(first_copy[pair_set.pairs], axis=1)
    distinct = len(np.unique(pairs, axis=0))
    return report | {
        "pairs": len(pair_set),
        "genuine": int(pair_set.same.sum()),
        "genuine_per_fold": [int(fold.sum()) for fold in np.array_split(pair_set.same, FOLDS)],
        "groups": dict(Counter(pair_set.groups or ())),
        "duplicates": [
            {"images": [pair_set.images.image_name(i) for i in group]} for group in duplicates
        ],
        "pairs_of_one_image": int(np.count_nonzero(pairs[:, 0] == pairs[:, 1])),
        "repeated_pairs": len(pairs) - distinct,
        "contradictory_pairs": len(np.unique(np.c_[pairs, pair_set.same], axis=0)) - distinct,
    }


def _check_images(images: ImageSet, workers: int | None) -> tuple[dict[str, Any], list[list[int]]]:
    """The part of the report that all sets share, and the groups of images with equal pixels."""

    def inspect(index: int) -> tuple[tuple[int, int], bytes]:
        picture = images.picture(index)
        digest = hashlib.sha256(b"%d:" % picture.width + picture.tobytes()).digest()
        return picture.size, digest[:16]

    digests, readable = bytearray(), np.ones(len(images), bool)
    sizes: Counter[tuple[int, int]] = Counter()
    unreadable = []
    with closing(scan(inspect, len(images), "Checking", workers)) as results:
        for index, result in enumerate(results):
            if isinstance(result, InputError):
                readable[index] = False
                unreadable.append({"image": images.image_name(index), "reason": str(result)})
            else:
                sizes[result[0]] += 1
                digests += result[1]
    report = {
        "source": images.source,
        "format": images.format,
        "images": len(images),
        "sizes": {f"{width}x{height}": count for (width, height), count in sizes.most_common()},
        "unreadable": unreadable,
    }
    if images.reading:
        report["text"] = images.reading
    return report, _equal_groups(np.frombuffer(digests, "S16"), np.flatnonzero(readable))


def _equal_groups(digests: np.ndarray, indices: np.ndarray) -> list[list[int]]:
    order = np.argsort(digests, kind="stable")
    ordered = digests[order]
    groups: dict[bytes, list[int]] = {}
    for position in np.flatnonzero(ordered[1:] == ordered[:-1]):
        group = groups.setdefault(ordered[position], [int(indices[order[position]])])
        group.append(int(indices[order[position + 1]]))
    return sorted(groups.values())


def exclusions_of(report: dict[str, Any]) -> Sequence[str]:
    """Unreadable images, later copies, and every copy of an image filed under several people."""
    names = [entry["image"] for entry in report["unreadable"]]
    for group in report["duplicates"]:
        if len(set(group["identities"])) > 1:
            names += group["images"]
        else:  # A list may name one file twice, and excluding that name would drop both.
            names += [name for name in group["images"] if name != group["images"][0]]
    return list(dict.fromkeys(names))
