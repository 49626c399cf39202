"""A term of the loss that sets each face against recent ones, at one threshold for everybody.

A softmax asks only that a face be nearer to its own centre than to others. So it lets children or
relatives crowd together, and their scores then raise the threshold for all.
"""

import torch
from torch import Tensor
from torch.nn import functional

from recognition.distributed import gather_rows
from recognition.runs.fingerprints import DATA_FINGERPRINT
from recognition.training.losses.term import Samples, Term

_FACES_KEPT, _FACES_FOR_THRESHOLD = 4096, 64
_FAR, _GAP = 1e-3, 0.2
_LOWEST_THRESHOLD = 0.25  # or the few people of a small set would be driven apart without end
_GENUINE_SLOPE, _IMPOSTOR_SLOPE, _IMPOSTOR_WEIGHT = 12, 30, 50


class PairLoss(Term):
    """Impostors should score below the threshold at `_FAR`, and genuine pairs `_GAP` above it.

    A batch has too few look-alikes, so all ranks remember the same recent faces (Wang et al. 2020).
    """

    name = state_name = "pairs"
    depends_on = DATA_FINGERPRINT
    faces: Tensor  # unit embeddings, the newest first
    labels: Tensor  # -1 where there is no face yet

    def __init__(self, embedding_dim: int, weight: float) -> None:
        super().__init__(weight)
        self.register_buffer("faces", torch.zeros(_FACES_KEPT, embedding_dim))
        self.register_buffer("labels", torch.full((_FACES_KEPT,), -1))

    def forward(self, samples: Samples) -> Tensor:
        units, labels = functional.normalize(samples.embeddings), samples.labels
        for kept, new in ((self.faces, units.detach()), (self.labels, labels)):
            kept.copy_(torch.cat([*gather_rows(new), kept])[:_FACES_KEPT])
        excess = units @ self.faces.T - self._threshold()
        rejects = functional.softplus(_GENUINE_SLOPE * (_GAP - excess))
        accepts = _IMPOSTOR_WEIGHT * functional.softplus(_IMPOSTOR_SLOPE * excess)
        genuine = labels[:, None] == self.labels
        return _mean_by_face(rejects, genuine) + _mean_by_face(accepts, self._impostors(labels))

    def _impostors(self, labels: Tensor) -> Tensor:
        return (labels[:, None] != self.labels) & (labels[:, None] >= 0) & (self.labels >= 0)

    def _threshold(self) -> Tensor:
        scores = self.faces[:_FACES_FOR_THRESHOLD] @ self.faces.T
        impostors = scores.where(self._impostors(self.labels[:_FACES_FOR_THRESHOLD]), torch.nan)
        return impostors.nanquantile(1 - _FAR).nan_to_num().clamp(min=_LOWEST_THRESHOLD)


def _mean_by_face(losses: Tensor, counted: Tensor) -> Tensor:
    return ((losses * counted).sum(dim=1) / counted.sum(dim=1).clamp(min=1)).mean()
