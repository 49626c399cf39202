"""Which of a run's identities an earlier run has centres for, or the teacher's images show.

A name stands for one person. A label that is only a number does so only within its set. So numbers
count where a set is the earlier one: by its fingerprint, or because its faces lie at the centres of
their numbers, as they still do when the set has been moved, packed or added to.
"""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.data import FaceDataset
from recognition.data.people import same_in_both
from recognition.data.views import FilteredDataset
from recognition.distributed import Shard, failing_together, gather_json, rank
from recognition.runs.checkpoint_files import CheckpointReader
from recognition.runs.fingerprints import DATA_FINGERPRINT

PROBED_CLASSES = 64
# By chance, one class is nearest to its own match, and this many less than once in 1,000 times.
FEWEST_HITS = 6
WHOLE_SETS = "whole_sets"  # in a manifest: each set's fingerprint before any exclusion


def faces_agree(nearest: Tensor, share: float) -> bool:
    """Probed class i is guessed to be match i, and lies nearest to match `nearest[i]`."""
    hits = int((nearest.cpu() == torch.arange(len(nearest))).sum())
    return hits >= max(FEWEST_HITS, share * len(nearest))


class _Match(NamedTuple):
    order: int  # a hash, by which a sample is the same on any number of ranks
    new: int
    old: int
    is_number: bool


def find_known(
    dataset: FaceDataset,
    shard: Shard,
    reader: CheckpointReader,
    mean_embeddings: Callable[[Sequence[int]], Tensor],
) -> tuple[dict[int, int], bool]:
    """The saved class of each of `shard`'s that has one, and whether any number was turned down.

    All ranks call it.
    """
    with failing_together():
        matches = _matches(dataset, shard, reader)
    samples: dict[tuple[int, int], list[_Match]] = defaultdict(list)
    smallest = [(sets, heapq.nsmallest(PROBED_CLASSES, found)) for sets, found in matches.items()]
    for of_rank in gather_json(smallest):
        for (new, old), found in of_rank:
            samples[new, old] += [_Match(*match) for match in found]
    same = []
    with failing_together():
        if rank() == 0:
            for sets, found in sorted(samples.items()):
                sample = heapq.nsmallest(PROBED_CLASSES, found)
                if _is_unchanged(dataset, reader, *sets) or _lie_at_centers(
                    sample, reader, mean_embeddings
                ):
                    same.append(sets)
    same = [tuple(sets) for sets in gather_json(same)[0]]

    known: dict[int, int] = {}
    # A name that occurs in several sets goes with the set that is the same, or has its place.
    for sets in sorted(matches, key=lambda sets: (sets not in same, sets[0] != sets[1], sets)):
        for match in matches[sets]:
            if sets in same or not (match.is_number or any(sets[1] == old for _, old in same)):
                known.setdefault(match.new, match.old)
    refused = any(
        match.is_number
        for (new, old), found in samples.items()
        for match in found
        if not any(new == pair[0] or old == pair[1] for pair in same)
    )
    return known, refused


def saved_rows(reader: CheckpointReader, rows: Tensor, targets: Mapping[str, Tensor]) -> None:
    """Copy the saved `rows` to the `targets` of the same names, but for those that are -1."""
    for block, name in reader.blocks():
        (wanted,) = ((rows >= block.start) & (rows < block.stop)).nonzero(as_tuple=True)
        if len(wanted):
            saved = reader.tensors(name)
            for key, target in targets.items():
                target[wanted] = saved[key][rows[wanted] - block.start].to(target)


def _matches(
    dataset: FaceDataset, shard: Shard, reader: CheckpointReader
) -> dict[tuple[int, int], list[_Match]]:
    """The classes of equal name, by the numbers of their new and their old set."""
    matches = defaultdict(list)
    own = range(shard.start, shard.stop)
    for match in same_in_both(dataset.class_names, reader.class_names(), own):
        order = zlib.crc32(match.ours.to_bytes(8))
        matches[match.person.set, match.their_set].append(
            _Match(order, match.ours, match.theirs, match.person.is_number)
        )
    return matches


def whole_fingerprints(dataset: FaceDataset) -> list[str]:
    """Of each set, as it is stored. Leaving images out does not change whom a number means."""
    return [whole.fingerprint for whole in dataset.wholes()]


def _is_unchanged(dataset: FaceDataset, reader: CheckpointReader, new: int, old: int) -> bool:
    wholes = whole_fingerprints(dataset)
    if earlier := reader.manifest.get(WHOLE_SETS):
        # A name such as "7:ann" in a single set looks like one of a seventh set.
        return wholes[min(new, len(wholes)) - 1] == earlier[min(old, len(earlier)) - 1]
    saved = reader.manifest["settings"].get(DATA_FINGERPRINT)
    unfiltered = dataset.whole if isinstance(dataset, FilteredDataset) else dataset
    if saved in (dataset.fingerprint, unfiltered.fingerprint):
        return new == old
    return saved in wholes[new - 1 : new]


def _lie_at_centers(
    sample: Sequence[_Match],
    reader: CheckpointReader,
    mean_embeddings: Callable[[Sequence[int]], Tensor],
) -> bool:
    if len(sample) < FEWEST_HITS:
        return False
    embeddings = mean_embeddings([match.new for match in sample]).cpu()
    per_class = reader.manifest["settings"]["head.sub_centers"]
    rows = torch.tensor([match.old for match in sample])[:, None] * per_class + torch.arange(
        per_class
    )
    centers = embeddings.new_zeros(rows.numel(), embeddings.shape[1])
    saved_rows(reader, rows.flatten(), {"centers": centers})
    nearest = (embeddings @ functional.normalize(centers).T).argmax(1) // per_class
    return faces_agree(nearest, share=1 / 2)


def same_people(
    dataset: FaceDataset,
    other: FaceDataset,
    mean_embeddings: Callable[[FaceDataset, Sequence[int]], Tensor],
) -> np.ndarray:
    """For each class of `dataset`, that person's class in `other`, or -1.

    A name stands for one person. Equal numbers, or equal places in sets with as many identities,
    do so only if the faces bear that out.
    """
    by_label, by_name = np.full((2, dataset.num_classes), -1)
    for match in same_in_both(dataset.class_names, other.class_names):
        by_label[match.ours] = match.theirs
        if not match.person.is_number:
            by_name[match.ours] = match.theirs
    guesses = [by_label] if (by_label != by_name).any() else []
    if by_name.max() < 0 and dataset.num_classes == other.num_classes:
        guesses.append(np.arange(dataset.num_classes))
    for guess in guesses:
        (guessed,) = np.nonzero(guess != by_name)
        probed = guessed[:: -(-len(guessed) // PROBED_CLASSES)]
        means = mean_embeddings(dataset, probed.tolist())
        nearest = (means @ mean_embeddings(other, guess[probed].tolist()).T).argmax(1)
        # Far from all need be right, as these are faces that the model finds hard.
        if faces_agree(nearest, share=1 / 4):
            return guess
    return by_name
