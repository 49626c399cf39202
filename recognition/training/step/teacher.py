"""A frozen model whose embeddings the backbone is drawn toward."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from recognition.backbones import Backbone
from recognition.data import ImageSet
from recognition.data.images import model_input
from recognition.data.views import ChosenImages
from recognition.distributed import broadcast_from_first, derive_seed, failing_together
from recognition.errors import InputError
from recognition.inference.embedder import Embedder

logger = logging.getLogger(__name__)
_IMAGES_FOR_DIRECTIONS = 2048
_SMOOTHING = 0.003


class Teacher:
    """The loss is the mean of 1 − cos(student's embedding, teacher's embedding · P).

    With embeddings of one length there is no P, and the two models' embeddings can be compared.
    Otherwise P keeps the directions in which the teacher's embeddings vary most, and their angles.
    """

    def __init__(
        self, model: Backbone, student_dim: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model = model.to(device).eval().requires_grad_(False)
        self._device, self._dtype, self._projection = device, dtype, None
        if model.embedding_dim != student_dim:
            self._projection = torch.zeros(model.embedding_dim, student_dim, device=device)

    @torch.no_grad()
    def targets(self, images: Tensor) -> Tensor:
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            embeddings = self.model(model_input(images, self.model.image_size)).float()
        return embeddings if self._projection is None else embeddings @ self._projection

    def loss(self, images: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
        return 1 - functional.cosine_similarity(embeddings, self.targets(images)).mean()

    def distance(self, originals: Tensor, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Unsquared, or the faces that are hardest to restore would drag the plain ones along."""
        cosines = functional.cosine_similarity(embeddings, self.targets(originals))
        return (1 - cosines + _SMOOTHING).sqrt().mean()

    def find_projection(self, images: ImageSet, seed: int) -> None:
        """At a run's start. All ranks call it."""
        if self._projection is None:
            return
        logger.warning(
            f"The teacher's embeddings have {len(self._projection)} numbers and the student's "
            f"{self._projection.shape[1]}, so they cannot share a gallery. They could if "
            "backbone.embedding_dim were the teacher's."
        )
        with failing_together():
            sample = readable_sample(images, _IMAGES_FOR_DIRECTIONS)
        embeddings = Embedder(self.model, self._device, flip=False).unit_embeddings(sample).double()
        kept, student_dim = min(self._projection.shape), self._projection.shape[1]
        directions = torch.linalg.eigh(embeddings.T @ embeddings).eigenvectors[:, -kept:]
        # A random rotation evens out the variances, as the student's last BatchNorm does.
        generator = torch.Generator().manual_seed(derive_seed(seed, "teacher"))
        noise = torch.randn(student_dim, kept, generator=generator, dtype=torch.float64)
        self._projection.copy_(directions @ torch.linalg.qr(noise).Q.T)
        broadcast_from_first([self._projection])

    def state_dict(self) -> dict[str, Tensor]:
        return {} if self._projection is None else {"projection": self._projection}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        if self._projection is not None:
            self._projection.copy_(state["projection"])


def readable_sample(images: ImageSet, count: int) -> ImageSet:
    indices, failure = [], None
    for index in range(0, len(images), -(-len(images) // count)):
        try:
            images.picture(index)
            indices.append(index)
        except InputError as error:  # Training counts and lists unreadable images.
            failure = error
    if failure and not indices:
        raise failure
    return ChosenImages(images, indices)
