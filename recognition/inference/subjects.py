"""The faces in many photographs, found on all cores, and which is the subject of each."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from PIL import Image

from recognition.data import ImageSet
from recognition.data.images import resize
from recognition.errors import InputError
from recognition.inference.detector import FaceDetector
from recognition.inference.embedder import Embedder
from recognition.inference.finder import RUNNERS_UP, scan_photos
from recognition.inference.quality import POOR
from recognition.inference.yunet import Face, prominence, side_of, whole_face

logger = logging.getLogger(__name__)
_MOST_FACES = 32  # of a crowd, the most prominent
_PHOTOS_AT_ONCE = 32
_REFERENCE_PHOTOS = 64
# Added to a cosine. It decides between a person and someone who is always beside them.
_PROMINENCE_WEIGHT = 0.1
_CLEAR_SCORE, _SMALLEST_SIDE, RIVAL_SHARE, _UNLIKE_SHARE = 0.8, 32, 0.75, 0.5


@dataclass(frozen=True)
class Sighting:
    """What one photograph shows."""

    size: tuple[int, int]
    faces: list[Face]  # the most prominent first
    embeddings: np.ndarray  # unit rows, of no length if there is no model
    encoded: bytes = b""  # the most prominent face, if it was asked for
    quality: Sequence[float] = ()  # of each face, if there is a model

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
    most_faces: int = _MOST_FACES,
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
            least_share = 0 if embedder and most_faces > 1 else RUNNERS_UP
            faces = detector.search(photo, least_share)[:most_faces]
            pictures = [photo.aligned(face.landmarks, size) for face in faces if size]
        encoded = b""
        if encode and faces:
            encoded = encode(indices[position], photo.aligned(faces[0].landmarks))
        return Sighting(photo.size, faces, np.empty(0), encoded), list(map(np.asarray, pictures))

    with closing(scan_photos(look, len(indices), title, workers)) as results:
        numbered = zip(indices, results, strict=True)
        while batch := list(islice(numbered, _PHOTOS_AT_ONCE)):
            pixels = [
                face for _, result in batch if isinstance(result, tuple) for face in result[1]
            ]
            rows = np.empty((0, 1))
            if embedder and pixels:
                images = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)
                rows = embedder.embed_here(images, graded=True).numpy()
            for index, result in batch:
                if isinstance(result, InputError):
                    yield index, result
                else:
                    graded, rows = np.split(rows, [len(result[1])])
                    embeddings, quality = graded[:, :-1], graded[:, -1].tolist()
                    yield index, replace(result[0], embeddings=embeddings, quality=quality)


def readable(
    results: Iterable[tuple[int, Sighting | InputError]],
) -> Iterator[tuple[int, Sighting]]:
    """The others are left out, with a warning."""
    errors = []
    for index, found in results:
        if isinstance(found, Sighting):
            yield index, found
        else:
            errors.append(found)
    if errors:
        logger.warning(f"{len(errors):,} image(s) are unreadable. The first: {errors[0]}")


def choose_subjects(entries: Sequence[Sighting]) -> list[tuple[int, list[str]]]:
    """For one person's photographs with a face: the subject's number, and any reasons for doubt."""
    shares = [entry.prominences() for entry in entries]
    likeness = None
    if len(entries) > 1 and entries[0].embeddings.size:
        chosen, likeness = most_alike([entry.embeddings.astype("f4") for entry in entries], shares)
        usual = np.median(likeness)
    else:
        chosen = [0] * len(entries)
    subjects = []
    for index, (entry, number) in enumerate(zip(entries, chosen, strict=True)):
        face = entry.faces[number]
        doubts = {
            "unlike the others": likeness is not None and likeness[index] < _UNLIKE_SHARE * usual,
            "several faces": likeness is None and np.sum(shares[index] >= RIVAL_SHARE) > 1,
            "unclear": face.score < _CLEAR_SCORE,
            "blurred": bool(entry.quality) and entry.quality[number] < POOR,
            "small": side_of(face) < _SMALLEST_SIDE,
        }
        subjects.append((number, [doubt for doubt, applies in doubts.items() if applies]))
    return subjects


def most_alike(photos: list[np.ndarray], shares: list[np.ndarray]) -> tuple[list[int], list[float]]:
    """Each photograph's chosen face, and its mean cosine to the other chosen ones."""
    references = range(0, len(photos), -(-len(photos) // _REFERENCE_PHOTOS))
    faces = np.concatenate([photos[index] for index in references])
    starts = np.cumsum([0, *(len(photos[index]) for index in references[:-1])])

    def choose(index: int, cosines: np.ndarray) -> int:
        return int(np.argmax(cosines + _PROMINENCE_WEIGHT * shares[index]))

    # At first nobody is known, so each face is set against the likest in every other photograph.
    chosen = []
    for index, photo in enumerate(photos):
        likest = np.maximum.reduceat(photo @ faces.T, starts, axis=1)
        chosen.append(choose(index, likest[:, np.not_equal(references, index)].mean(axis=1)))
    total = np.sum([photo[number] for photo, number in zip(photos, chosen, strict=True)], axis=0)
    likeness = []
    for index, photo in enumerate(photos):
        total -= photo[chosen[index]]
        cosines = photo @ total / (len(photos) - 1)
        chosen[index] = choose(index, cosines)
        total += photo[chosen[index]]
        likeness.append(float(cosines[chosen[index]]))
    return chosen, likeness
