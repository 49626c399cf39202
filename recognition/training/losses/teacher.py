"""A frozen model whose embeddings the backbone is drawn toward."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from recognition.backbones import Backbone
from recognition.data import ImageSet
from recognition.data.images import model_input
from recognition.data.views import readable_sample
from recognition.distributed import broadcast_from_first, derive_seed, failing_together
from recognition.inference.embedder import Embedder
from recognition.runs.fingerprints import TEACHER_DIGEST
from recognition.training.compiling import compiled_if_alike
from recognition.training.losses.term import Samples, Term

logger = logging.getLogger(__name__)
_IMAGES_FOR_DIRECTIONS = 2048
_SMOOTHING = 0.003


class Teacher(Term):
    """The loss is the mean of 1 − cos(student's embedding, teacher's embedding · P).

    With embeddings of one length there is no P, and the two models' embeddings can be compared.
    Otherwise P keeps the directions in which the teacher's embeddings vary most, and their angles.
    """

    name = state_name = "teacher"
    depends_on = TEACHER_DIGEST
    model: Backbone
    projection: Tensor | None

    def __init__(
        self,
        model: Backbone,
        student_dim: int,
        device: torch.device,
        dtype: torch.dtype,
        weight: float = 1.0,
    ) -> None:
        super().__init__(weight)
        # Not a submodule, as it is no part of the run's state.
        vars(self)["model"] = model.to(device).eval().requires_grad_(False)
        self._device, self._dtype = device, dtype
        self.may_compile = False
        self._compiled: Callable[[Tensor], Tensor] | None = None
        shape = (model.embedding_dim, student_dim)
        is_projected = model.embedding_dim != student_dim
        self.register_buffer(
            "projection", torch.zeros(shape, device=device) if is_projected else None
        )

    @torch.no_grad()
    def targets(self, images: Tensor) -> Tensor:
        if self.may_compile and self._compiled is None:
            network = compiled_if_alike(
                self.model, lambda *given: [self._embed(*given)], images, name="teacher"
            )
            self._compiled = network.__call__
        embeddings = self._embed(self._compiled or self.model, images)
        return embeddings if self.projection is None else embeddings @ self.projection

    def _embed(self, network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            return network(model_input(images, self.model.image_size)).float()

    def forward(self, samples: Samples) -> Tensor:
        cosines = functional.cosine_similarity(samples.embeddings, self.targets(samples.images))
        if not self.takes_originals:
            return 1 - cosines.mean()
        # Unsquared, or the faces that are hardest to restore would drag the plain ones along.
        return (1 - cosines + _SMOOTHING).sqrt().mean()

    def find_projection(self, images: ImageSet, seed: int) -> None:
        """At a run's start. All ranks call it."""
        if self.projection is None:
            return
        logger.warning(
            f"The teacher's embeddings have {len(self.projection)} numbers and the student's "
            f"{self.projection.shape[1]}, so they cannot share a gallery. They could if "
            "backbone.embedding_dim were the teacher's."
        )
        with failing_together():
            sample = readable_sample(images, _IMAGES_FOR_DIRECTIONS)
        embeddings = Embedder(self.model, self._device, flip=False).unit_embeddings(sample).double()
        kept, student_dim = min(self.projection.shape), self.projection.shape[1]
        directions = torch.linalg.eigh(embeddings.T @ embeddings).eigenvectors[:, -kept:]
        # A random rotation evens out the variances, as the student's last BatchNorm does.
        generator = torch.Generator().manual_seed(derive_seed(seed, "teacher"))
        noise = torch.randn(student_dim, kept, generator=generator, dtype=torch.float64)
        self.projection.copy_(directions @ torch.linalg.qr(noise).Q.T)
        broadcast_from_first([self.projection])
