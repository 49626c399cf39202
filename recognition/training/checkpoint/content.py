"""A digest of the images' bytes, by which a resumed run notices that they have changed."""

import hashlib
from collections.abc import Iterable
from functools import partial

import numpy as np

from recognition.data import ImageSet
from recognition.data.loading.overlap import map_overlapping
from recognition.errors import InputError

IMAGES_HASHED = 20_000


def content_digest(sets: Iterable[ImageSet]) -> str:
    """Of all images of a small set, and of evenly spaced ones of a large set."""
    digest = hashlib.sha256()
    for images in sets:
        places = np.linspace(0, len(images) - 1, min(len(images), IMAGES_HASHED))
        for own in map_overlapping(
            partial(_digest_of, images), places.round().astype(int).tolist()
        ):
            digest.update(own)
    return digest.hexdigest()[:32]


def _digest_of(images: ImageSet, index: int) -> bytes:
    try:
        return hashlib.sha256(images.encoded(index)).digest()
    except InputError:
        return b"unreadable"
