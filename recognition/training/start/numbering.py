"""Which row of an arcface_torch checkpoint is which person's. It has no names, so faces decide."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.backbones import Backbone
from recognition.data import FaceDataset
from recognition.errors import InputError
from recognition.runs.arcface_torch import ArcfaceCheckpoint
from recognition.training.start.centers import embeddings_by_label
from recognition.training.start.known_people import FEWEST_HITS, PROBED_CLASSES

_CLEAR_LEAD = 0.15  # of the nearest centre's cosine over the next one's
_ROWS_AT_ONCE = 65_536


def true_numbering(source: ArcfaceCheckpoint, backbone: Backbone, dataset: FaceDataset) -> Tensor:
    """The row of each class. `backbone` has the checkpoint's weights."""
    numberings = torch.stack(source.numberings)
    (disputed,) = np.nonzero((numberings != numberings[0]).any(dim=0).numpy())
    probed = np.union1d(_spread(disputed), _spread(np.arange(dataset.num_classes))).tolist()
    faces = embeddings_by_label(backbone, dataset, probed)

    hits = [_hits(faces, rows[probed], source) for rows in numberings]
    most = max(hits)
    if most >= max(FEWEST_HITS, len(probed) / 4) and hits.count(most) == 1:
        return numberings[hits.index(most)]
    advice = "Name the set in the very form that it was trained on, or give model.pt as init_from."
    if _lie_at_some_centers(faces, source):
        raise InputError(
            f"the faces of {dataset.source} lie at other centres of {source.folder} than their "
            f"labels say, so the set has been numbered anew. {advice}"
        )
    # Only a set that we packed has names beside its labels, and may have been folders before.
    if len(numberings) > 1 and getattr(dataset, "has_names", False):
        raise InputError(
            f"{dataset.source} and the folders that it was packed from number their people "
            f"differently, and the faces do not show which {source.folder} was trained on. {advice}"
        )
    return numberings[0]


def _spread(labels: np.ndarray) -> np.ndarray:
    return labels[:: 1 + len(labels) // PROBED_CLASSES]


def _hits(faces: Tensor, rows: Tensor, source: ArcfaceCheckpoint) -> int:
    """How many faces lie nearer to their own row than to the other faces' rows."""
    centers = torch.empty_like(faces)
    source.copy_rows(rows, {"centers": centers})
    nearest = (faces @ functional.normalize(centers).T).argmax(dim=1)
    return int((nearest == torch.arange(len(faces))).sum())


def _lie_at_some_centers(faces: Tensor, source: ArcfaceCheckpoint) -> bool:
    """Whether half of the faces each have a centre of their own, among all that there are."""
    cosines, rows = torch.full((len(faces), 2), -1.0), torch.zeros(len(faces), 2, dtype=torch.int64)
    start = 0
    for of_rank in source.centers():
        for tile in of_rank.split(_ROWS_AT_ONCE):
            numbers = torch.arange(start, start + len(tile)).expand(len(faces), -1)
            candidates = torch.cat([cosines, faces @ functional.normalize(tile.float()).T], dim=1)
            cosines, places = candidates.topk(2)
            rows = torch.cat([rows, numbers], dim=1).gather(1, places)
            start += len(tile)
    is_clear = cosines[:, 0] - cosines[:, 1] > _CLEAR_LEAD
    return len(rows[is_clear, 0].unique()) >= max(FEWEST_HITS, len(faces) / 2)
