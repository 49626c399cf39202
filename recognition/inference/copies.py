"""Finding copies of a picture by its thumbnail, also where it was saved again or mirrored."""

from contextlib import closing

import numpy as np
import torch
from PIL import Image

from recognition.data.dataset import ImageSet
from recognition.data.loading.workers import scan
from recognition.errors import InputError
from recognition.inference.neighbours import linked_groups, neighbours

SIDE = 16
# Two photographs of one sitting correlate less than these, as they are and after the best shift.
_SAME_PICTURE, _SAME_WHEN_SHIFTED = 0.9968, 0.965
_NEIGHBOURS = 8


def thumbnail_of(picture: Image.Image) -> np.ndarray:
    return np.asarray(picture.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR)).ravel()


def thumbnails(images: ImageSet, workers: int | None = None) -> np.ndarray:
    """A row of grey levels for each image. That of an unreadable one is 0."""
    rows = np.zeros((len(images), SIDE**2), np.uint8)
    found = scan(lambda i: thumbnail_of(images.picture(i)), len(rows), "Finding copies", workers)
    with closing(found):
        for index, result in enumerate(found):
            rows[index] = 0 if isinstance(result, InputError) else result
    return rows


def copy_groups(rows: np.ndarray) -> np.ndarray:
    """For each thumbnail, a number that only its copies share. Blank pictures are no copies."""
    groups, (left,) = np.arange(len(rows)), np.nonzero(np.ptp(rows, axis=1))
    # A burst can fill its frames' neighbourhoods, so one frame of each is searched again.
    while len(left):
        cosines, others = _likest(rows[left], rows[left], _NEIGHBOURS)
        is_copy = cosines >= _SAME_PICTURE
        links = groups[left[is_copy.nonzero()[0]]], groups[left[others[is_copy]]]
        groups = linked_groups(len(rows), *links)[groups]
        if not is_copy[:, -1].any():
            break
        left = left[np.unique(groups[left], return_index=True)[1]]
    return groups


def are_copies(rows: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """For each of the thumbnails in `rows`, whether it is a copy of one of the `originals`."""
    return _likest(rows, originals, 1)[0][:, 0] >= _SAME_PICTURE


def _likest(rows: np.ndarray, others: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The highest correlations with `others` or with their mirror images, and their places."""
    mirrored = others.reshape(-1, SIDE, SIDE)[..., ::-1].reshape(others.shape)
    cosines, places = neighbours(_centred(rows), _centred(np.vstack([others, mirrored])), count)
    return cosines.numpy(), places.numpy() % max(1, len(others))


def _centred(rows: np.ndarray) -> torch.Tensor:
    levels = torch.tensor(rows, dtype=torch.float16)
    return levels.sub_(levels.mean(dim=1, keepdim=True))


def is_near_copy(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether mirroring, brightening and a small crop, shift or turn make one of the other."""
    target, levels = first - first.mean(), second.reshape(SIDE, SIDE).astype(float)
    if levels.ravel() @ target < levels[:, ::-1].ravel() @ target:
        levels = levels[:, ::-1]
    # To first order, an affine warp adds the gradients times 1, x and y.
    places = [1, *np.indices(levels.shape)]
    warps = [slope * place for slope in np.gradient(levels) for place in places]
    terms = np.reshape([levels, levels**2, levels**0, *warps], (-1, SIDE**2)).T
    missed = target - terms @ np.linalg.lstsq(terms, target, rcond=None)[0]
    return bool(missed @ missed < (1 - _SAME_WHEN_SHIFTED**2) * (target @ target))
