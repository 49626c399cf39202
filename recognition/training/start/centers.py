"""First values for the centres when a run starts from a trained model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.backbones import Backbone
from recognition.data import FaceDataset, normalize_images
from recognition.distributed import all_reduce, failing_together, gather_json
from recognition.errors import InputError
from recognition.head import PartialFC
from recognition.runs.checkpoint_files import CheckpointReader
from recognition.runs.folder import checkpoint_of
from recognition.training.start.known_people import find_known, same_people, saved_rows

logger = logging.getLogger(__name__)

_IMAGES_PER_CLASS = 8
_CLASSES_AT_ONCE = 16


def start_centers(
    head: PartialFC,
    backbone: Backbone,
    dataset: FaceDataset,
    source: Path | None,
    from_embeddings: bool,
    familiar: FaceDataset | None = None,
    moments: Mapping[str, Tensor] | None = None,
    must_keep: bool = False,
) -> None:
    """Identities that the model at `source` knows keep their centres. All ranks call it.

    `familiar` has faces of a kind that the backbone knows. An identity that is there too takes its
    mean embedding from them, which gives training a better aim than its own faces would.
    `moments` is the optimizer's state, if that is to be kept too. With `must_keep`, it is an
    error if nobody is recognised, or if numbered people may have been missed.
    """
    kept, checkpoint = (
        torch.zeros(len(head.shard), dtype=torch.bool),
        source and checkpoint_of(source),
    )
    if checkpoint:
        try:
            targets = {"centers": head.centers, **(moments or {})}
            kept = _copy_known(head, backbone, dataset, checkpoint, targets, must_keep)
        except InputError as error:
            raise InputError(
                f"The earlier centres cannot be kept: {error}. To start with new centres, set "
                "head.keep_centers=false."
            ) from error
    norms = head.centers.norm(dim=1).view(len(kept), -1).mean(1).cpu().double()
    count, total = all_reduce(torch.stack([kept.sum(), norms[kept].sum()]).to(head.centers.device))
    if checkpoint:
        logger.info(f"{int(count):,} of {head.num_classes:,} identities keep their centres.")
    if from_embeddings:
        with failing_together():
            # A centre's norm sets how fast it turns, so new ones match the others'.
            norm = float(total / count) if count else 0.01 * head.embedding_dim**0.5
            is_new = np.zeros(head.num_classes, bool)
            is_new[head.shard.start : head.shard.stop] = ~kept.numpy()
            for labels, means in _first_directions(backbone, dataset, is_new, familiar):
                head.centers[(labels - head.shard.start) * head.sub_centers] = norm * means


def _first_directions(
    backbone: Backbone, dataset: FaceDataset, is_wanted: np.ndarray, familiar: FaceDataset | None
) -> Iterator[tuple[Tensor, Tensor]]:
    if familiar is not None:
        theirs = same_people(dataset, familiar, partial(embeddings_by_label, backbone))
        if count := np.count_nonzero(theirs >= 0):
            logger.info(f"{count:,} identities are in teacher.data too, which gives their centres.")
        (shared,) = np.nonzero(is_wanted & (theirs >= 0))
        ours = np.full(familiar.num_classes, -1)
        ours[theirs[shared]] = shared
        is_wanted = is_wanted.copy()
        for labels, means in _mean_embeddings(backbone, familiar, ours >= 0):
            found = ours[labels.cpu().numpy()]
            is_wanted[found] = False
            yield torch.from_numpy(found).to(means.device), means
    yield from _mean_embeddings(backbone, dataset, is_wanted)


def embeddings_by_label(backbone: Backbone, dataset: FaceDataset, labels: Sequence[int]) -> Tensor:
    """A row for each label, which is 0 if none of its images is readable."""
    means: dict[int, Tensor] = {}
    chosen = np.isin(np.arange(dataset.num_classes), labels)
    for found, rows in _mean_embeddings(backbone, dataset, chosen):
        means |= zip(found.tolist(), rows.cpu(), strict=True)
    return torch.stack([means.get(label, torch.zeros(backbone.embedding_dim)) for label in labels])


def _copy_known(
    head: PartialFC,
    backbone: Backbone,
    dataset: FaceDataset,
    folder: Path,
    targets: Mapping[str, Tensor],
    must_keep: bool,
) -> Tensor:
    """Returns which of this rank's classes were found."""
    embeddings_of = partial(embeddings_by_label, backbone, dataset)
    with failing_together():
        reader = CheckpointReader(folder)
    known, numbers_refused = find_known(dataset, head.shard, reader, embeddings_of)
    if must_keep and numbers_refused:
        raise InputError(
            f"the labels of {dataset.source} are only numbers, and its faces do not show that "
            "they stand for the same people as before. Name the earlier set, and leave images out "
            "with data.exclude or add others as a further set"
        )
    if must_keep and not any(gather_json(bool(known))):
        raise InputError(f"no identity of {dataset.source} has the name of one in {folder}")
    if numbers_refused:
        logger.info(
            "Labels that are only numbers do not keep their centres, as nothing shows that "
            "they stand for the same people."
        )
    per_class, saved_per_class = head.sub_centers, reader.manifest["settings"]["head.sub_centers"]
    # For each of this rank's rows, the saved row that it starts from, or -1.
    sources = torch.full((len(head.shard), per_class), -1)
    new, old = torch.tensor(list(known.items()), dtype=torch.int64).view(-1, 2).unbind(1)
    with failing_together():
        if known and saved_per_class > per_class:
            raise InputError(
                f"{folder} has {saved_per_class} centres a class, and head.sub_centers is "
                f"{per_class}"
            )
        within = torch.arange(min(saved_per_class, per_class))
        sources[new - head.shard.start, :saved_per_class] = old[:, None] * saved_per_class + within
        saved_rows(reader, sources.flatten(), targets)
    return sources[:, 0] >= 0


@torch.no_grad()
def _mean_embeddings(
    backbone: Backbone, dataset: FaceDataset, is_wanted: np.ndarray
) -> Iterator[tuple[Tensor, Tensor]]:
    """A few classes at a time: their labels, and the unit mean over each one's first images."""
    labels, device = dataset.labels, next(backbone.parameters()).device
    indices = np.flatnonzero(is_wanted[labels])
    indices = indices[np.argsort(labels[indices], kind="stable")]
    starts = np.unique(labels[indices], return_index=True)[1]
    backbone.eval()
    for group in np.split(indices, starts[_CLASSES_AT_ONCE::_CLASSES_AT_ONCE]):
        images, classes = [], []
        for label in np.unique(labels[group]).tolist():
            for index in group[labels[group] == label][:_IMAGES_PER_CLASS].tolist():
                with suppress(InputError):  # Training counts and lists unreadable images.
                    images.append(dataset.image(index, backbone.image_size))
                    classes.append(label)
        if images:
            units = functional.normalize(backbone(normalize_images(torch.stack(images).to(device))))
            found, places = torch.tensor(classes, device=device).unique(return_inverse=True)
            sums = units.new_zeros(len(found), units.shape[1]).index_add_(0, places, units)
            yield found, functional.normalize(sums)
    backbone.train()
