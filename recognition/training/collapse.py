"""Noticing that a model gives every face the same embedding."""

import torch
from torch import Tensor
from torch.nn import functional

from recognition.training.step.trainer import Trainer

_COLLAPSED_COSINE = 0.99


def collapse_of(trainer: Trainer, images: Tensor) -> str | None:
    """What to tell the user, if the model cannot tell a batch's images apart."""
    backbone, was_training = trainer.backbone, trainer.backbone.training
    count = max(2, min(32, trainer.settings.micro_batch_sizes()[0][0]))
    images = images[:count].flatten(1).unique(dim=0).view(-1, *images.shape[1:])
    if len(images) < 2:
        return None
    with torch.no_grad():
        embeddings = trainer.embed(images.to(trainer.device), backbone.eval()).cpu().double()
    backbone.train(was_training)
    cosine = 1 - float(functional.pdist(functional.normalize(embeddings)).square().mean()) / 2
    if cosine < _COLLAPSED_COSINE:
        return None
    return (
        f"At step {trainer.steps_done:,} the model has collapsed: different faces get nearly the "
        f"same embedding, with a mean cosine of {cosine:.4f}. If it stays so, lower optimizer.lr "
        "or optimizer.weight_decay, or train for longer."
    )
