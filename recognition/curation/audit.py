"""Finding mislabelled images, duplicate identities and identities shared with a test set.

Embeddings are taken relative to the set's mean, which removes what all its faces have in common.
Memory holds the identities' centres and a few numbers an image; embeddings wait in a file.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.data import FaceDataset, ImageSet, PairSet, open_dataset, open_pair_set
from recognition.data.copies import linked_groups
from recognition.data.formats.recordio import find_rec
from recognition.data.text.pair_lists import is_cfp_split
from recognition.distributed import failing_together, gather_rows, rank, world_size
from recognition.errors import InputError
from recognition.evaluation.protocols.ijb import is_ijb, open_ijb_images
from recognition.inference.embedder import Embedder
from recognition.inference.gallery import nearest
from recognition.terminal import progress

_ROWS_AT_ONCE = 1024
# Scores differ from model to model, so a limit lies this many deviations above the usual score.
_DEVIATIONS = 4.0
_SAME_PERSON_RANGE = (0.5, 0.9)
_MARGIN_RANGE = (0.2, 0.6)
# From a tile's rows and columns, the entries that must not be chosen.
_Barred = Callable[[slice, slice], Tensor]


@dataclass(frozen=True)
class Nearest:
    """For each row, the nearest candidate and the cosine to it; -inf where there is none."""

    cosine: np.ndarray
    index: np.ndarray


@dataclass(frozen=True)
class LabelledImages:
    images: ImageSet
    labels: np.ndarray  # per image: its place in `names`
    names: Sequence[str]


def open_people(source: str) -> LabelledImages:
    path = Path(source).expanduser().absolute()
    if is_ijb(path):
        images, templates = open_ijb_images(path)
        return LabelledImages(images, templates.of_image, [f"template {i}" for i in templates.ids])
    if is_cfp_split(path) or (path.is_file() and not find_rec(path)):
        return _linked_by_genuine_pairs(open_pair_set(source))
    dataset = open_dataset(source)
    return LabelledImages(dataset, np.asarray(dataset.labels), dataset.class_names)


def _linked_by_genuine_pairs(pair_set: PairSet) -> LabelledImages:
    """A person is the images that genuine pairs connect, named after the first of them."""
    labels = linked_groups(len(pair_set.images), *pair_set.pairs[pair_set.same].T)
    images = np.unique(labels, return_index=True)[1]
    names = [f"image {pair_set.images.image_name(int(index))}" for index in images]
    return LabelledImages(pair_set.images, labels, names)


@dataclass(frozen=True)
class Audit:
    own_cosine: np.ndarray  # per image: to the rest of its identity; NaN if it is the only one
    other: Nearest  # per image: among the other identities
    duplicate: Nearest  # per identity: among those with more images, so one of a kind is left
    shared: dict[str, Nearest]  # per test set and identity: among the set's people
    same_person: float  # two centres above this cosine are taken for one person
    margin: float  # an image above this suspicion is taken for mislabelled

    @property
    def suspicion(self) -> np.ndarray:
        """Per image: how much nearer it is to another identity than to its own."""
        return self.other.cosine - self.own_cosine


def audit(
    embedder: Embedder,
    dataset: FaceDataset,
    test_sets: Mapping[str, LabelledImages],
    same_person: float | None = None,
    margin: float | None = None,
) -> Audit:
    """All ranks share the work and get the result. A limit that is None is estimated."""
    if dataset.num_classes < 2:
        raise InputError(f"{dataset.source} holds one identity. An audit compares two or more.")
    device = embedder.device
    labels = torch.tensor(np.asarray(dataset.labels), dtype=torch.int64)
    counts = labels.bincount(minlength=dataset.num_classes)
    with tempfile.TemporaryFile() as file:
        store = _Store(file, embedder)
        sums = torch.zeros(len(counts), embedder.embedding_dim)
        for start, features in embedder.stream(dataset):
            embeddings = functional.normalize(features)
            sums.index_add_(0, labels[start : start + len(features)], embeddings)
            store.append(start, embeddings)
        mean = sums.mean(dim=0) * len(counts) / len(labels)
        lengths = sums.sub_(counts[:, None] * mean).norm(dim=1)
        centers = sums.div_(lengths.clamp(min=1e-12)[:, None]).to(device)

        # Ties in size go to the earlier identity.
        seniority = counts.argsort(descending=True, stable=True).argsort().to(device)
        duplicate = _search(
            centers, centers, embedder, lambda rows, cols: seniority[rows, None] <= seniority[cols]
        )
        if same_person is None:
            same_person = _unusually_high(duplicate.cosine, _SAME_PERSON_RANGE)
        (copies,) = np.nonzero(duplicate.cosine > same_person)
        persons = torch.tensor(
            linked_groups(len(counts), copies, duplicate.index[copies]), device=device
        )

        parts = []
        for start, embeddings in store.read("Comparing"):
            part_labels = labels[start : start + len(embeddings)]
            parts.append(
                _judge_images(
                    start, embeddings - mean, part_labels, centers, lengths[part_labels], persons
                )
            )
    _, own_cosine, other_cosine, other = _in_order(parts, 4, embedder).T
    own_cosine[(counts[labels] == 1).numpy()] = np.nan
    if margin is None:
        margin = _unusually_high(other_cosine - own_cosine, _MARGIN_RANGE)
    shared = {
        name: _search(centers, _centers(embedder, people, mean, name).to(device), embedder)
        for name, people in test_sets.items()
    }
    others = Nearest(other_cosine, other.astype(np.int64))
    return Audit(own_cosine, others, duplicate, shared, same_person, margin)


class _Store:
    """This rank's share of the embeddings, in half precision in a file."""

    def __init__(self, file: IO[bytes], embedder: Embedder) -> None:
        self._file, self._embedder = file, embedder
        self._parts: list[tuple[int, int]] = []  # first image, count

    def append(self, start: int, embeddings: Tensor) -> None:
        group = self._embedder.group
        parts = embeddings.tensor_split(world_size(group))
        share = parts[rank(group)]
        with failing_together(group):
            try:
                self._file.write(share.half().numpy().tobytes())
                self._file.flush()
            except OSError as error:
                raise InputError(
                    f"Cannot keep the embeddings in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from error
        if len(share):
            self._parts.append((start + sum(map(len, parts[: rank(group)])), len(share)))

    def read(self, title: str) -> Iterator[tuple[int, Tensor]]:
        self._file.seek(0)
        shown = self._embedder.show_progress and rank(self._embedder.group) == 0
        with progress(title, sum(count for _, count in self._parts), shown=shown) as bar:
            for start, count in self._parts:
                data = bytearray(self._file.read(2 * count * self._embedder.embedding_dim))
                yield start, torch.frombuffer(data, dtype=torch.float16).view(count, -1).float()
                bar.update(count)


def _judge_images(
    start: int, images: Tensor, labels: Tensor, centers: Tensor, lengths: Tensor, persons: Tensor
) -> Tensor:
    """Rows of (position, own cosine, best other cosine, that other identity)."""
    images, labels, lengths = (part.to(centers.device) for part in (images, labels, lengths))
    # Without the image itself, which would vouch for its own label.
    rest = centers[labels] * lengths[:, None] - images
    to_rest = functional.cosine_similarity(images, rest)
    cosine, other = nearest(
        functional.normalize(images),
        centers,
        lambda columns: persons[labels, None] == persons[columns],
    )
    return _rows(start, to_rest, cosine, other)


def _rows(start: int, *columns: Tensor) -> Tensor:
    positions = torch.arange(start, start + len(columns[0]))
    return torch.stack([column.cpu().double() for column in (positions, *columns)], dim=1)


def _in_order(parts: list[Tensor], width: int, embedder: Embedder) -> np.ndarray:
    """All ranks' rows, sorted by their first column."""
    local = torch.cat([torch.empty(0, width, dtype=torch.float64), *parts])
    rows = torch.cat(gather_rows(local, embedder.group))
    return rows[rows[:, 0].argsort()].numpy()


def _search(
    queries: Tensor, candidates: Tensor, embedder: Embedder, barred: _Barred | None = None
) -> Nearest:
    """Each query's nearest candidate, with the queries dealt among the ranks."""
    group, parts = embedder.group, []
    for start in range(0, len(queries), _ROWS_AT_ONCE)[rank(group) :: world_size(group)]:
        rows = slice(start, start + _ROWS_AT_ONCE)
        barred_here = None if barred is None else partial(barred, rows)
        parts.append(_rows(start, *nearest(queries[rows], candidates, barred_here)))
    _, cosine, index = _in_order(parts, 3, embedder).T
    return Nearest(cosine, index.astype(np.int64))


def _centers(embedder: Embedder, people: LabelledImages, mean: Tensor, title: str) -> Tensor:
    labels = torch.tensor(people.labels, dtype=torch.int64)
    sums = torch.zeros(len(people.names), embedder.embedding_dim)
    for start, features in embedder.stream(people.images, title):
        part_labels = labels[start : start + len(features)]
        sums.index_add_(0, part_labels, functional.normalize(features) - mean)
    return functional.normalize(sums)


def _unusually_high(scores: np.ndarray, bounds: tuple[float, float]) -> float:
    known = scores[np.isfinite(scores)]
    if not len(known):
        return bounds[1]
    # Faults score high, so the deviation is measured below the median, where they do not reach.
    one_deviation_below, median = np.quantile(known, [0.1587, 0.5])
    return float(np.clip(median + _DEVIATIONS * (median - one_deviation_below), *bounds))
