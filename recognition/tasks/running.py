"""How a model is run, and which model may have made a gallery."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from recognition.errors import InputError
from recognition.inference.embedder import Embedder
from recognition.inference.stored import StoredFaces
from recognition.models import OpenedModel, open_model


@dataclass(frozen=True, kw_only=True)
class Running:
    device: torch.device
    batch_size: int = 64
    mirror: bool = True  # add the mirror image's embedding
    if_larger: str | None = None  # the advice with which what may be a whole photograph is refused

    def embedder(self, model: OpenedModel) -> Embedder:
        network = model.network_on(self.device)
        return Embedder(
            network,
            self.device,
            self.batch_size,
            self.mirror,
            show_progress=True,
            if_larger=self.if_larger,
        )


def open_enroller(
    name: str | None, models: Mapping[str, OpenedModel], stored: StoredFaces | None
) -> OpenedModel | None:
    """The model `name`, once the gallery is known to suit each of `models`, by its path."""
    enroller = None if name is None else open_model(name).as_in(stored.model if stored else None)
    makers = {name: enroller} if name and enroller else models
    if stored:
        for path, maker in makers.items():
            stored.check_made_by(
                path, maker.whole_digest(), maker.network.embedding_dim, bool(name)
            )
    for path, model in models.items():
        if enroller and (length := enroller.network.embedding_dim) != model.network.embedding_dim:
            raise InputError(
                f"--gallery-model {name} gives {length} numbers a face and {path} gives "
                f"{model.network.embedding_dim}, so they cannot share a gallery. Enrol again, or "
                f"distil with backbone.embedding_dim={length}."
            )
    return enroller
