"""Finding copies of a picture, also where one was saved again, resized or made grey."""

from contextlib import closing

import numpy as np
from PIL import Image
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from recognition.data.dataset import ImageSet
from recognition.data.loading.workers import scan
from recognition.errors import InputError

_SIDE = 16
# Between thumbnails of mean 0 and length 1. Two photographs of one sitting lie further apart.
_LARGEST_DISTANCE = 0.08
_SEARCHED_DIRECTIONS = 12
_ROWS_AT_ONCE = 16384


def thumbnails(images: ImageSet, workers: int | None = None) -> np.ndarray:
    """A row of grey levels for each image. That of an unreadable one is 0."""

    def thumbnail(index: int) -> bytes:
        grey = images.picture(index).convert("L")
        return grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR).tobytes()

    rows = np.zeros((len(images), _SIDE**2), np.uint8)
    with closing(scan(thumbnail, len(images), "Looking for copies", workers)) as results:
        for index, result in enumerate(results):
            if not isinstance(result, InputError):
                rows[index] = np.frombuffer(result, np.uint8)
    return rows


def copy_groups(rows: np.ndarray) -> np.ndarray:
    """For each thumbnail, a number that only its copies share. Blank pictures are no copies."""
    (shown,) = np.nonzero(np.ptp(rows, axis=1))
    groups = -1 - np.arange(len(rows))
    if len(shown):
        keys, places = np.unique(rows[shown].view(f"V{rows.shape[1]}"), return_inverse=True)
        distinct = keys.view(np.uint8).reshape(len(keys), -1)
        groups[shown] = linked_groups(len(keys), *_near_pairs(distinct).T)[places.ravel()]
    return groups


def linked_groups(count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A number for each of `count` items, shared by those that a chain of links connects."""
    links = coo_matrix((np.ones(len(first)), (first, second)), (count, count))
    return connected_components(links, directed=False)[1].astype(np.int64)


def _near_pairs(rows: np.ndarray) -> np.ndarray:
    # A projection only shortens distances, so a search in few dimensions misses nothing.
    sample = _standardised(rows[:: 1 + len(rows) // 2048])
    sample -= sample.mean(axis=0)
    directions = np.linalg.eigh(sample.T @ sample).eigenvectors[:, -_SEARCHED_DIRECTIONS:]
    points = np.concatenate([_standardised(part) @ directions for part in _parts(rows)])
    pairs = KDTree(points).query_pairs(_LARGEST_DISTANCE, output_type="ndarray")
    distances = [
        np.linalg.norm(_standardised(rows[part[:, 0]]) - _standardised(rows[part[:, 1]]), axis=1)
        for part in _parts(pairs)
    ]
    return pairs[np.concatenate(distances) <= _LARGEST_DISTANCE]


def _standardised(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(axis=1, keepdims=True, dtype=np.float32)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True)


def _parts(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE)
