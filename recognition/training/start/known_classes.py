"""Which of a run's classes an earlier run's checkpoint already has centres for.

A name stands for one person. A label that is only a number does so only within its set. So numbers
count where a set is the earlier one: by its fingerprint, or because its faces lie at the centres of
their numbers, as they still do when the set has been moved, packed or added to.
"""

import heapq
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from recognition.data import FaceDataset
from recognition.data.views import MixedDataset
from recognition.distributed import Shard, failing_together, gather_json, rank
from recognition.training.checkpoint.format import CheckpointReader
from recognition.training.start.agreement import FEWEST_HITS, PROBED_CLASSES, faces_agree

DATA_FINGERPRINT = "data (fingerprint of names, labels and content)"
# A mix puts each set's number before its names.
_SET_AND_NAME = re.compile(r"(?:([0-9]+):)?(.*)", re.DOTALL)
_NUMBER = re.compile(r"-?[0-9]+")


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
    own = [(sets, heapq.nsmallest(PROBED_CLASSES, found)) for sets, found in matches.items()]
    for of_rank in gather_json(own):
        for (new, old), found in of_rank:
            samples[new, old] += [_Match(*match) for match in found]
    same = []
    with failing_together():
        for sets, found in sorted(samples.items()) if rank() == 0 else []:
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


def saved_rows(reader: CheckpointReader, rows: Tensor, targets: Tensor) -> None:
    """Copy the saved centres `rows` to `targets`, but for those that are -1."""
    for block, name in reader.blocks():
        (wanted,) = ((rows >= block.start) & (rows < block.stop)).nonzero(as_tuple=True)
        if len(wanted):
            centers = reader.tensors(name)["centers"][rows[wanted] - block.start]
            targets[wanted] = centers.to(targets.device)


def _split(name: str) -> tuple[int, str]:
    match = _SET_AND_NAME.fullmatch(name)
    assert match is not None
    return int(match[1] or 1), match[2]


def _matches(
    dataset: FaceDataset, shard: Shard, reader: CheckpointReader
) -> dict[tuple[int, int], list[_Match]]:
    """The classes of equal name, by the numbers of their new and their old set."""
    own = defaultdict(list)
    for label in range(shard.start, shard.stop):
        number, name = _split(dataset.class_names[label])
        own[name].append((number, label))
    matches = defaultdict(list)
    for old, (old_number, name) in enumerate(map(_split, reader.class_names())):
        for number, new in own.get(name, ()):
            order = zlib.crc32(new.to_bytes(8))
            matches[number, old_number].append(
                _Match(order, new, old, bool(_NUMBER.fullmatch(name)))
            )
    return matches


def _is_unchanged(dataset: FaceDataset, reader: CheckpointReader, new: int, old: int) -> bool:
    saved = reader.manifest["settings"].get(DATA_FINGERPRINT)
    if dataset.fingerprint == saved:
        return new == old
    return isinstance(dataset, MixedDataset) and dataset.parts[new - 1].fingerprint == saved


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
    saved_rows(reader, rows.flatten(), centers)
    nearest = (embeddings @ functional.normalize(centers).T).argmax(1) // per_class
    return faces_agree(nearest, share=1 / 2)
