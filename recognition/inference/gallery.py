"""The enrolled people, whose embeddings are kept so that each photograph is embedded once."""

import hashlib
import logging
import os
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recognition.data import FaceDataset, ImageSet
from recognition.data.formats.folders import ImageFiles
from recognition.data.photo import AnyPhoto, open_photo
from recognition.data.views import ChosenImages, FacesInPhotos
from recognition.errors import InputError
from recognition.files import atomic_path, cache_home, stamp_of
from recognition.inference.detection.detector import FaceDetector
from recognition.inference.detection.sets import FaceFinder
from recognition.inference.embedder import Embedder
from recognition.inference.recognizer import face_pixels
from recognition.inference.search import nearest

logger = logging.getLogger(__name__)
GALLERY_VERSION = 1
_NO_FACE = b"-"  # in place of a key's first digit


class Match(NamedTuple):
    name: str
    cosine: float
    box: tuple[float, float, float, float]


@dataclass(frozen=True)
class Gallery:
    embeddings: Tensor  # unit rows
    labels: np.ndarray
    people: FaceDataset
    newly_embedded: int

    def identify(
        self, source: AnyPhoto, embedder: Embedder, detector: FaceDetector | None
    ) -> list[Match]:
        """For each face, the person with the likest photograph."""
        photo, size = open_photo(source), embedder.model.image_size
        faces = detector.search(photo) if detector else [None]
        if not faces:
            return []
        pixels = torch.stack([face_pixels(photo, face, size) for face in faces])
        cosines, rows = nearest(embedder.embed_here(pixels), self.embeddings)
        names = (self.people.class_names[int(self.labels[row])] for row in rows.tolist())
        boxes = (face.box if face else (0, 0, *photo.size) for face in faces)
        return list(map(Match, names, cosines.clamp(-1, 1).tolist(), boxes))


def enrol(
    people: FaceDataset, embedder: Embedder, model_digest: str, finder: FaceFinder | None
) -> Gallery:
    """Without `finder`, the images are aligned faces."""
    detector = finder and finder.detector and finder.detector.digest
    method = f"{model_digest}, mirror {embedder.flip}, detector {detector}"
    name = hashlib.sha256(os.fsencode(f"{people.source}: {method}")).hexdigest()[:24]
    path = cache_home() / f"galleries-v{GALLERY_VERSION}" / f"{name}.npz"
    keys = np.array([_key(people, index) for index in range(len(people))], "S32")
    known_keys, known = read_embeddings(path)
    # A row of zeros is a photograph without a face, and counts only if it was surely read.
    is_sure = known.any(axis=1) | np.char.startswith(known_keys, _NO_FACE)
    places = {key[1:]: place for place, key in enumerate(known_keys.tolist()) if is_sure[place]}
    found = np.array([places.get(key[1:], -1) for key in keys.tolist()])

    rows = np.zeros((len(people), embedder.embedding_dim), np.float32)
    if (found >= 0).any():
        rows[found >= 0] = known[found[found >= 0]]
    new = np.flatnonzero(found < 0)
    images: ImageSet = ChosenImages(people, new.data)
    if len(new) and finder is not None:
        images = FacesInPhotos(images, finder.landmarks(images))
        new = new[images.kept]
    rows[new] = embedder.unit_embeddings(images, "Enrolling").numpy()
    has_face = rows.any(axis=1)
    faceless = [i for i in np.flatnonzero(~has_face).tolist() if found[i] >= 0 or _reads(people, i)]
    keys[faceless] = [_NO_FACE + key[1:] for key in keys[faceless].tolist()]
    if len(new) or not np.array_equal(keys, known_keys):
        _keep(path, keys, rows)

    if not has_face.any():
        raise InputError(f"No face was found in {people.source}. Check the photographs.")
    if faceless:
        logger.warning(
            f"{len(faceless):,} photograph(s) in {people.source}, such as "
            f"{people.origin(faceless[0])!r}, show no face and are not enrolled."
        )
    rows = rows if has_face.all() else rows[has_face]
    return Gallery(torch.from_numpy(rows), people.labels[has_face], people, len(new))


def read_embeddings(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Keys and rows. There are none if the file is absent, damaged or of another version."""
    failures = (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile)
    with suppress(*failures), np.load(path) as content:
        if content["version"] == GALLERY_VERSION:
            return content["keys"], content["embeddings"]
    return np.empty(0, "S32"), np.empty((0, 0))


def _reads(images: ImageSet, index: int) -> bool:
    try:
        images.photo(index).thumbnail(64)
    except InputError:
        return False
    return True


def _key(images: ImageSet, index: int) -> str:
    if isinstance(images, ImageFiles):
        path = images.root / images.image_name(index)
        content = os.fsencode(f"{path}: {stamp_of(path)}")
    else:
        content = images.encoded(index)
    return hashlib.sha256(content).hexdigest()[:32]


def _keep(path: Path, keys: np.ndarray, rows: np.ndarray) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # These are biometric data.
        with atomic_path(path) as partial:
            np.savez(partial, version=GALLERY_VERSION, keys=keys, embeddings=rows)
    except OSError as error:
        logger.warning(
            f"The gallery's embeddings cannot be kept in {path.parent} ({error.strerror}). Set "
            "XDG_CACHE_HOME to a folder that can be written."
        )
