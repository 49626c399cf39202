"""Embedding a set to disk. The ranks share the work, and a stopped job keeps what it has done.

A part's file is named by a digest of its images' bytes and of the method, so none is ever stale.
"""

import hashlib
import logging
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from recognition.data import ImageSet
from recognition.data.images import check_aligned, resize
from recognition.data.loading.workers import available_cores, map_overlapping
from recognition.data.photo import as_written, lies_outside
from recognition.distributed import failing_together, gather_json, rank, world_size
from recognition.errors import InputError
from recognition.files import atomic_path, remove
from recognition.inference.copies import SIDE, thumbnail_of
from recognition.inference.embedder import Embedder
from recognition.inference.finder import RUNNERS_UP, FaceFinder, scan_photos
from recognition.terminal import progress

logger = logging.getLogger(__name__)
FOUND, FACELESS, UNREADABLE = range(3)
_PART = 1024  # images


def face_records(count: int, embedding_dim: int) -> np.ndarray:
    """What is kept of each image. Its `bytes` as stored tell the better of two copies."""
    fields = [("embedding", "<f2", embedding_dim), ("thumbnail", "u1", SIDE**2)]
    return np.zeros(
        count, [*fields, ("landmarks", "<f8", (5, 2)), ("bytes", "<i4"), ("state", "<i4")]
    )


@dataclass(frozen=True)
class Store:
    folder: Path  # which all ranks see, and which holds nothing else
    embedder: Embedder
    model_digest: str
    finder: FaceFinder | None = None  # without one, the images are aligned faces

    def embed(self, images: ImageSet) -> np.ndarray:
        """All ranks call it. Only the first gets `face_records`, which are mapped from a file."""
        listed = self.finder.landmarks(images) if self.finder and self.finder.file else None
        parts, names = -(-len(images) // _PART), list[str]()
        with progress("Embedding", len(images), shown=rank() == 0) as bar:
            for first in range(0, parts, world_size()):
                name = None
                with failing_together():
                    if indices := range(len(images))[(first + rank()) * _PART :][:_PART]:
                        name = self._keep(images, indices, listed)
                names += filter(None, gather_json(name))
                bar.update(min(len(images), len(names) * _PART) - bar.n)
        empty = face_records(0, self.embedder.embedding_dim)
        if rank() > 0:
            return empty
        for stale in {path.name for path in self.folder.iterdir()} - set(names):
            remove(self.folder / stale)
        with tempfile.TemporaryFile(dir=self.folder) as whole:
            whole.writelines(np.load(self.folder / name).tobytes() for name in names)
            whole.flush()
            faces = np.asarray(np.memmap(whole, empty.dtype, "r+"))
        for state, fault in ((FACELESS, "show no face"), (UNREADABLE, "are unreadable")):
            if len(lost := np.flatnonzero(faces["state"] == state)):
                logger.warning(
                    f"{len(lost):,} of the {len(faces):,} images {fault}, and are left out. The "
                    f"first: {images.describe(int(lost[0]))}"
                )
        if FOUND not in faces["state"]:
            raise InputError(f"No face was found in {images.source}. Check the images.")
        return faces

    def _keep(self, images: ImageSet, indices: range, listed: np.ndarray | None) -> str:
        detector = self.finder and self.finder.detector
        method = (
            self.model_digest,
            self.embedder.flip,
            self.embedder.if_larger,
            detector and detector.digest,
        )
        digest, sizes = hashlib.sha256(repr(method).encode()), []
        for size, checksum in map_overlapping(partial(_stored, images), indices):
            digest.update(checksum)
            sizes.append(size)
        digest.update(b"" if listed is None else listed[indices].tobytes())
        path = self.folder / f"{digest.hexdigest()[:32]}.npy"
        with suppress(OSError, ValueError, EOFError):
            if len(np.load(path)) == len(indices):
                return path.name
        faces = self._embed_part(images, indices, listed)
        faces["bytes"] = sizes
        with atomic_path(path) as made:
            np.save(made, faces)
        return path.name

    def _embed_part(
        self, images: ImageSet, indices: range, listed: np.ndarray | None
    ) -> np.ndarray:
        embedder, finder, side = self.embedder, self.finder, self.embedder.model.image_size

        def look(
            position: int,
        ) -> tuple[np.ndarray, np.ndarray, np.ndarray, tuple[int, int]] | None:
            """In a worker, and so without PyTorch."""
            photo, points = images.photo(indices[position]), np.zeros((5, 2))
            if finder and finder.detector:
                if not (found := finder.detector.search(photo, RUNNERS_UP)):
                    return None
                points = found[0].landmarks
            elif listed is not None:
                points = listed[indices[position]]
                if np.isnan(points).any() or lies_outside(points, photo.size):
                    return None
            face = (
                photo.aligned(as_written(points), side) if finder else resize(photo.picture(), side)
            )
            return np.asarray(face), thumbnail_of(face), points, photo.size

        faces, pixels = face_records(len(indices), embedder.embedding_dim), []
        faces["landmarks"] = np.nan
        workers = available_cores() // world_size()
        with closing(scan_photos(look, len(indices), None, workers)) as results:
            for face, index, result in zip(faces, indices, results, strict=True):
                if not isinstance(result, tuple):
                    face["state"] = FACELESS if result is None else UNREADABLE
                    continue
                pixels.append(result[0])
                face["thumbnail"], face["landmarks"], size = result[1:]
                if not finder and embedder.if_larger:
                    check_aligned(size, side, images.describe(index), embedder.if_larger)
        if pixels:
            batch = torch.from_numpy(np.stack(pixels)).permute(0, 3, 1, 2)
            faces["embedding"][faces["state"] == FOUND] = embedder.embed_here(batch).numpy()
        return faces


def _stored(images: ImageSet, index: int) -> tuple[int, bytes]:
    try:
        content = images.encoded(index)
    except InputError:
        content = b""
    return len(content), hashlib.sha256(content).digest()
