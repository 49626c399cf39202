"""Finding every face in many photographs on all cores, with its embedding if there is a model."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from PIL import Image

from recognition.data import ImageSet
from recognition.data.images import resize
from recognition.errors import InputError
from recognition.inference.detection.detector import FaceDetector
from recognition.inference.detection.face import Face, prominence, whole_face
from recognition.inference.detection.sets import RUNNERS_UP, scan_photos
from recognition.inference.embedder import Embedder

_MOST_FACES = 32  # of a crowd, the most prominent
_PHOTOS_AT_ONCE = 32


@dataclass(frozen=True)
class Sighting:
    """What one photograph shows."""

    size: tuple[int, int]
    faces: list[Face]  # the most prominent first
    embeddings: np.ndarray  # unit rows, of no length if there is no model
    encoded: bytes = b""  # the most prominent face, if it was asked for

    def prominences(self) -> np.ndarray:
        """As shares of the highest."""
        weights = np.array([prominence(face, self.size) for face in self.faces])
        return weights / weights.max(initial=1e-9)


def survey(
    photos: ImageSet,
    indices: Sequence[int],
    detector: FaceDetector | None,
    embedder: Embedder | None,
    title: str,
    workers: int | None = None,
    encode: Callable[[int, Image.Image], bytes] | None = None,
) -> Generator[tuple[int, Sighting | InputError], None, None]:
    """Without `detector`, each image is an aligned face."""
    size = embedder.model.image_size if embedder else 0

    def look(position: int) -> tuple[Sighting, list[np.ndarray]]:
        """In a worker, and so without PyTorch."""
        photo = photos.photo(indices[position])
        if detector is None:
            faces = [whole_face(photo.size)]
            pictures = [resize(photo.picture(), size)] if size else []
        else:
            faces = detector.search(photo, 0 if embedder else RUNNERS_UP)[:_MOST_FACES]
            pictures = [photo.aligned(face.landmarks, size) for face in faces if size]
        encoded = b""
        if encode and faces:
            encoded = encode(indices[position], photo.aligned(faces[0].landmarks))
        return Sighting(photo.size, faces, np.empty(0), encoded), list(map(np.asarray, pictures))

    with closing(scan_photos(look, len(indices), title, workers)) as results:
        numbered = zip(indices, results, strict=True)
        while batch := list(islice(numbered, _PHOTOS_AT_ONCE)):
            pixels = [face for _, own in batch if isinstance(own, tuple) for face in own[1]]
            rows = np.empty(0)
            if embedder and pixels:
                images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)
                rows = embedder.embed_here(images).numpy()
            for index, result in batch:
                if isinstance(result, InputError):
                    yield index, result
                else:
                    own, rows = np.split(rows, [len(result[1])])
                    yield index, replace(result[0], embeddings=own)
