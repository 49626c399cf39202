"""Noticing that a model gives every face the same embedding."""

from contextlib import suppress

import torch
from torch.nn import functional

from recognition.data import ImageSet
from recognition.errors import InputError
from recognition.training.step.trainer import Trainer

_COLLAPSED_COSINE = 0.99
# Until BatchNorm's statistics have forgotten their first values, any new model may look collapsed.
SETTLING_STEPS = 50


def collapse_of(trainer: Trainer, dataset: ImageSet) -> str | None:
    """What to tell the user, if the model cannot tell some of the set's images apart."""
    backbone, was_training = trainer.backbone, trainer.backbone.training
    count, faces = max(2, min(32, trainer.settings.micro_batch_sizes()[0][0])), []
    for index in range(0, len(dataset), -(-len(dataset) // count)):
        with suppress(InputError):
            faces.append(dataset.image(index, backbone.image_size))
    if not faces or len(images := torch.stack(faces).unique(dim=0)) < 2:
        return None
    with torch.no_grad():
        embeddings = trainer.embed(images.to(trainer.device), backbone.eval()).cpu().double()
    backbone.train(was_training)
    cosine = 1 - float(functional.pdist(functional.normalize(embeddings)).square().mean()) / 2
    if cosine < _COLLAPSED_COSINE:
        return None
    return (
        f"At step {trainer.steps_done:,} the model has collapsed: different faces get nearly the "
        f"same embedding, with a mean cosine of {cosine:.4f}. A lower optimizer.lr or "
        "optimizer.weight_decay may prevent that, or a longer run."
    )
