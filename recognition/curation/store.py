"""Embedding a set to disk. The ranks share the work, and a stopped job keeps what it has done.

A part's file is named by a digest of its images' bytes and of the method, so none is ever stale.
"""

import hashlib
import logging
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.data import ImageSet
from recognition.data.images import check_aligned, may_be_photograph, resize
from recognition.data.loading.workers import available_cores, map_overlapping
from recognition.data.photo import as_written, lies_outside
from recognition.distributed import failing_together, gather_json, rank, world_size
from recognition.errors import InputError
from recognition.files import atomic_path, remove
from recognition.inference.copies import SIDE, are_copies, thumbnail_of, thumbnails
from recognition.inference.embedder import Embedder
from recognition.inference.finder import RUNNERS_UP, FaceFinder, scan_photos
from recognition.terminal import progress

logger = logging.getLogger(__name__)
FOUND, FACELESS, UNREADABLE = range(3)
_PART = 1024  # images


def face_records(count: int, embedding_dim: int) -> np.ndarray:
    """What is kept of each image. Its `bytes` as stored tell the better of two copies."""
    fields = [
        ("embedding", "<f2", embedding_dim),
        ("thumbnail", "u1", SIDE**2),
        ("landmarks", "<f8", (5, 2)),
        ("digest", "<u8"),
        ("bytes", "<i4"),
        ("state", "<i4"),
    ]
    return np.zeros(count, fields)


@dataclass(frozen=True)
class LabelledImages:
    images: ImageSet
    labels: np.ndarray  # per image: its place in `names`
    names: Sequence[str]


@dataclass(frozen=True)
class TestPeople:
    """What a training set is compared with, to find the people of a test set in it."""

    means: Tensor  # a row for each person
    digests: np.ndarray  # of the images' bytes
    thumbnails: np.ndarray

    def are_among(self, faces: np.ndarray) -> np.ndarray:
        """For each of some `face_records`, whether it is a copy of one of the test images."""
        is_copy = np.isin(faces["digest"], self.digests)
        is_copy |= are_copies(faces["thumbnail"], self.thumbnails)
        return is_copy & (faces["state"] == FOUND)


@dataclass(frozen=True)
class Store:
    folder: Path  # which all ranks see, and which holds nothing else
    embedder: Embedder
    model_digest: str
    finder: FaceFinder | None = None  # without one, the images are aligned faces
    _used: set[str] = field(default_factory=set)  # the files that this job has read or written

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
        self._used.update(names)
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

    def test_people(self, people: LabelledImages) -> TestPeople | None:
        """All ranks call it, and only the first gets them."""
        images, path = people.images, None
        with failing_together():
            if rank() == 0:
                stored = map_overlapping(partial(_stored, images), range(len(images)))
                digests = np.array([digest for _, digest in stored], np.uint64)
                path = self._path(digests.tobytes() + people.labels.tobytes(), ".npz")
                self._used.add(path.name)
        if not gather_json(path is not None and path.is_file())[0]:
            means, faces = self._mean_embeddings(people)
            with failing_together():
                if path:
                    with atomic_path(path) as made:
                        np.savez(made, means=means.numpy(), thumbnails=thumbnails(faces))
        if path is None:
            return None
        with np.load(path) as arrays:
            return TestPeople(torch.from_numpy(arrays["means"]), digests, arrays["thumbnails"])

    def _mean_embeddings(self, people: LabelledImages) -> tuple[Tensor, ImageSet]:
        """And the faces that they are of. A detector is used on what may be photographs."""
        images, labels = people.images, torch.tensor(people.labels, dtype=torch.int64)
        is_large = may_be_photograph(images.photo(0).size, self.embedder.model.image_size)
        if is_large and self.finder and self.finder.detector:
            images = faces = self.finder.faces(images)
            labels = labels[faces.kept]
        sums = torch.zeros(len(people.names), self.embedder.embedding_dim)
        for start, features in self.embedder.stream(images, "Embedding a test set"):
            of_features = labels[start : start + len(features)]
            sums.index_add_(0, of_features, functional.normalize(features))
        return sums / labels.bincount(minlength=len(sums)).clamp(min=1)[:, None], images

    def nobody(self) -> Tensor:
        """Models give whatever is no face nearly one embedding. Blots of several sizes find it."""
        path = self._path(b"nobody", ".npy")
        self._used.add(path.name)
        if not path.is_file():
            chance, size, blots = (
                torch.Generator().manual_seed(0),
                self.embedder.model.image_size,
                [],
            )
            for side in (2, 4, 8, 16):
                levels = torch.rand(8, 4, side, side, generator=chance)
                tinted = 0.7 * levels[:, :1] + 0.3 * levels[:, 1:]
                blots.append(functional.interpolate(tinted, size, mode="bicubic"))
            rows = self.embedder.embed_here((255 * torch.cat(blots).clamp(0, 1)).byte())
            with atomic_path(path) as made:
                np.save(made, functional.normalize(rows.sum(dim=0), dim=0).numpy())
        return torch.from_numpy(np.load(path))

    def forget_the_rest(self) -> None:
        """Delete the embeddings of images that have left the sets."""
        for stale in {path.name for path in self.folder.iterdir()} - self._used:
            remove(self.folder / stale)

    def _path(self, content: bytes, suffix: str) -> Path:
        detector = self.finder and self.finder.detector
        method = (
            self.model_digest,
            self.embedder.flip,
            self.embedder.if_larger,
            detector and detector.digest,
        )
        digest = hashlib.sha256(repr(method).encode() + content).hexdigest()
        return self.folder / f"{digest[:32]}{suffix}"

    def _keep(self, images: ImageSet, indices: range, listed: np.ndarray | None) -> str:
        sizes, digests = zip(*map_overlapping(partial(_stored, images), indices), strict=True)
        content = np.array(digests, np.uint64)
        points = b"" if listed is None else listed[indices].tobytes()
        path = self._path(content.tobytes() + points, ".npy")
        with suppress(OSError, ValueError, EOFError):
            if len(np.load(path)) == len(indices):
                return path.name
        faces = self._embed_part(images, indices, listed)
        faces["bytes"], faces["digest"] = sizes, content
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


def _stored(images: ImageSet, index: int) -> tuple[int, int]:
    """Its size, and a digest of its bytes."""
    try:
        content = images.encoded(index)
    except InputError:
        content = b""
    return len(content), int.from_bytes(hashlib.sha256(content).digest()[:8])
