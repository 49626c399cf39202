"""First values for the centres when a run starts from a trained model."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.data import FaceDataset, normalize_images
from recognition.distributed import all_reduce, failing_together
from recognition.errors import InputError
from recognition.head import PartialFC
from recognition.models import find_model_folder
from recognition.run_layout import RunLayout
from recognition.training.checkpoint.format import (
    MANIFEST,
    CheckpointReader,
    DamagedCheckpoint,
)
from recognition.training.step.trainer import Trainer

logger = logging.getLogger(__name__)

_IMAGES_PER_CLASS = 8


def start_centers(
    trainer: Trainer, dataset: FaceDataset, source: Path | None, from_embeddings: bool
) -> None:
    """Identities that `source` knows by name keep their centres. All ranks call it."""
    head = trainer.head
    kept = torch.zeros(len(head.shard), dtype=torch.bool)
    with failing_together():
        if checkpoint := _checkpoint_of(source):
            try:
                kept = _copy_known(head, dataset.class_names, CheckpointReader(checkpoint))
            except DamagedCheckpoint as error:
                raise InputError(
                    f"init_from has a damaged checkpoint: {error}. Name an older one, or set "
                    "head.keep_centers=false."
                ) from error
    norms = head.centers.norm(dim=1).view(len(kept), -1).mean(1).cpu().double()
    count, total = all_reduce(torch.stack([kept.sum(), norms[kept].sum()]).to(trainer.device))
    if source is not None:
        logger.info(f"{int(count):,} of {head.num_classes:,} identities keep their centres.")
    if from_embeddings:
        with failing_together():
            # A centre's norm sets how fast it turns, so new ones match the others'.
            norm = float(total / count) if count else 0.01 * head.embedding_dim**0.5
            _set_to_mean_embeddings(trainer, dataset, ~kept.numpy(), norm)


def _checkpoint_of(source: Path | None) -> Path | None:
    """A run's model/ has no centres, but the checkpoint of its last step does."""
    folder = None if source is None else find_model_folder(source)
    if folder is None or (folder / MANIFEST).is_file():
        return folder
    run = RunLayout.around(folder)
    return next(iter(run.saved_checkpoints().values()), None) if folder == run.model else None


def _copy_known(head: PartialFC, names: Sequence[str], reader: CheckpointReader) -> Tensor:
    """Returns which of this rank's classes were found."""
    per_class, saved_per_class = head.sub_centers, reader.manifest["settings"]["head.sub_centers"]
    own = {names[head.shard.start + local]: local for local in range(len(head.shard))}
    # For each of this rank's rows, the saved row that it starts from, or -1.
    sources = torch.full((len(head.shard), per_class), -1)
    pairs = [(own[name], old) for old, name in enumerate(reader.class_names()) if name in own]
    local, old = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).unbind(1)
    if len(pairs) and saved_per_class > per_class:
        raise InputError(
            f"{reader.folder} has {saved_per_class} centres a class, and head.sub_centers is "
            f"{per_class}. Match it, or set head.keep_centers=false."
        )
    sources[local, :saved_per_class] = old[:, None] * saved_per_class + torch.arange(
        min(saved_per_class, per_class)
    )
    rows = sources.flatten()
    for block, name in reader.blocks():
        (wanted,) = ((rows >= block.start) & (rows < block.stop)).nonzero(as_tuple=True)
        if len(wanted):
            centers = reader.tensors(name)["centers"][rows[wanted] - block.start]
            head.centers[wanted] = centers.to(head.centers.device)
    return sources[:, 0] >= 0


@torch.no_grad()
def _set_to_mean_embeddings(
    trainer: Trainer, dataset: FaceDataset, is_new: np.ndarray, norm: float
) -> None:
    """Each new class's first centre, from its first few images."""
    head, backbone = trainer.head, trainer.backbone
    local = dataset.labels.astype(np.int64) - head.shard.start
    indices = np.flatnonzero((local >= 0) & (local < len(is_new)))
    indices = indices[is_new[local[indices]]]
    indices = indices[np.argsort(local[indices], kind="stable")]
    starts = np.unique(local[indices], return_index=True)[1]
    backbone.eval()
    # Whole classes at a time, so that no second matrix of centres is needed.
    for group in np.split(indices, starts[16::16]):
        images, classes = [], []
        for label in np.unique(local[group]).tolist():
            for index in group[local[group] == label][:_IMAGES_PER_CLASS].tolist():
                with suppress(InputError):  # Training counts and lists unreadable images.
                    images.append(dataset.image(index, backbone.image_size))
                    classes.append(label)
        if images:
            units = functional.normalize(
                backbone(normalize_images(torch.stack(images).to(trainer.device)))
            )
            found, places = torch.tensor(classes, device=trainer.device).unique(return_inverse=True)
            sums = units.new_zeros(len(found), units.shape[1]).index_add_(0, places, units)
            head.centers[found * head.sub_centers] = norm * functional.normalize(sums)
    backbone.train()
