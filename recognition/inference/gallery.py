"""The enrolled people, and whether a face is one of them.

What was found in a folder's photographs is kept in that folder, and so goes when it does.
"""

import hashlib
import logging
import os
import zipfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recognition.data import FaceDataset
from recognition.data.files import ImageFiles
from recognition.data.formats.built_in import is_demo
from recognition.data.photo import AnyPhoto, open_photo
from recognition.errors import InputError
from recognition.files import atomic_path, stamp_of
from recognition.inference.detector import FaceDetector
from recognition.inference.embedder import Embedder
from recognition.inference.faces import face_pixels
from recognition.inference.neighbours import neighbours
from recognition.inference.quality import POOR
from recognition.inference.stored import StoredFaces
from recognition.inference.subjects import RIVAL_SHARE, most_alike, readable, survey
from recognition.inference.thresholds import MARGIN, Thresholds, evenly_by_person

logger = logging.getLogger(__name__)
KEPT_FILE = ".recognition-gallery.npz"
# A person's k faces resemble each other, and draw strangers as often as k to this power would.
_CHANCES_POWER = 0.75
# A face's crowd is the nearest twentieth of the others, and more people than most families have.
_CROWD_SHARE, _SMALLEST_CROWD, _MOST_OTHERS = 0.05, 5, 4000
_CROWD_WEIGHT = 2.0
_KINDRED_COSINE = 0.25  # Two unrelated models give one face about 0.


class Match(NamedTuple):
    name: str
    cosine: float
    box: tuple[float, float, float, float]
    row: int  # the enrolled face


@dataclass(frozen=True)
class Gallery:
    embeddings: Tensor  # unit rows
    labels: np.ndarray
    people: FaceDataset | StoredFaces
    newly_embedded: int

    @property
    def chances(self) -> float:
        """A stranger gets a name this many times as often as one impostor pair passes."""
        return float(np.sum(np.bincount(self.labels) ** _CHANCES_POWER))

    def surcharge(self, row: int, thresholds: Thresholds) -> float:
        """How much more a match with this face must score, as the gallery's other people show.

        Some faces, above all children's, lie nearer to everyone than the calibration set's did.
        """
        count = len(np.unique(self.labels))
        share = max(_CROWD_SHARE, _SMALLEST_CROWD / count)
        if MARGIN * share > max(thresholds):
            return 0.0
        others = evenly_by_person(self.labels, min(3 * count, _MOST_OTHERS))
        others = others[self.labels[others] != self.labels[row]]
        crowd = np.quantile((self.embeddings[others] @ self.embeddings[row]).numpy(), 1 - share)
        return _CROWD_WEIGHT * max(0.0, float(crowd) - thresholds.at(MARGIN * share).cosine)

    def identify(
        self,
        source: AnyPhoto,
        embedder: Embedder,
        detector: FaceDetector | None,
        enroller: Embedder | None = None,
    ) -> list[Match]:
        """For each face, the person with the likest photograph.

        `enroller` is the model that made the gallery, if that is another.
        """
        photo = open_photo(source)
        faces = detector.everyone(photo) if detector else [None]
        if not faces:
            return []

        def embedded(by: Embedder) -> Tensor:
            size = by.model.image_size
            return by.embed_here(torch.stack([face_pixels(photo, face, size) for face in faces]))

        probes = embedded(embedder)
        if enroller and (agreement := (probes * embedded(enroller)).sum(1).max()) < _KINDRED_COSINE:
            raise InputError(
                f"On {photo.where}, the model and --gallery-model have a cosine of only "
                f"{agreement:.2f}, so they do not share a space. Enrol with this model."
            )
        cosines, rows = (best[:, 0] for best in neighbours(probes, self.embeddings, 1))
        names = (self.people.class_names[int(self.labels[row])] for row in rows.tolist())
        boxes = (face.box if face else (0, 0, *photo.size) for face in faces)
        return list(map(Match, names, cosines.clamp(-1, 1).tolist(), boxes, rows.tolist()))


def stored_gallery(faces: StoredFaces, min_quality: float | None) -> Gallery:
    rows, kept = torch.cat([rows for _, rows in faces.stream()]), np.ones(len(faces), bool)
    if faces.quality is not None:
        kept = _good_enough(faces.quality, faces.labels, faces, min_quality)
    elif min_quality:
        raise InputError(f"--min-quality: {faces.source} holds no quality. Embed the faces again.")
    return Gallery(rows[torch.from_numpy(kept)], faces.labels[kept], faces, 0)


def _good_enough(
    quality: np.ndarray, labels: np.ndarray, people: FaceDataset | StoredFaces, least: float | None
) -> np.ndarray:
    """Unless `least` is given, a gallery of mostly poor faces is kept, with a warning."""
    limit = POOR * bool(np.median(quality) >= POOR) if least is None else least
    if not (kept := quality >= limit).any():
        raise InputError(f"No face in {people.source} reaches --min-quality {limit:g}. Lower it.")
    if (poor := ~kept | (quality < (POOR if least is None else 0))).any():
        lost = [people.class_names[label] for label in np.setdiff1d(labels, labels[kept])]
        logger.warning(
            f"{poor.sum():,} face(s) in {people.source} are of poor quality, such as one of "
            f"{people.class_names[labels[poor][0]]!r}. The {np.sum(~kept):,} below --min-quality "
            f"{limit:.2f} are not enrolled. Add sharper photographs"
            + (f", as {len(lost):,} people have none left, such as {lost[0]!r}." if lost else ".")
        )
    return kept


def enrol(
    people: FaceDataset,
    embedder: Embedder,
    model_digest: str,
    detector: FaceDetector | None,
    min_quality: float | None = None,
) -> Gallery:
    """Without `detector`, the images are aligned faces."""
    method = (
        f"{model_digest}, graded, mirror {embedder.flip}, detector {detector and detector.digest}"
    )
    faces, newly_embedded = _faces_in(people, embedder, detector, method)
    if faceless := [index for index, rows in faces.items() if not len(rows)]:
        logger.warning(
            f"{len(faceless):,} photograph(s) in {people.source}, such as "
            f"{people.origin(faceless[0])!r}, show no face and are not enrolled."
        )
    by_person = defaultdict(list)
    for index in sorted(faces.keys() - faceless):
        by_person[int(people.labels[index])].append(faces[index])
    if not by_person:
        raise InputError(f"No face was found in {people.source}. Check the photographs.")
    subjects, labels = [], []
    for label, photos in by_person.items():
        embeddings, shares = [photo[:, 2:] for photo in photos], [photo[:, 0] for photo in photos]
        chosen = most_alike(embeddings, shares)[0] if len(photos) > 1 else [0]
        if len(photos) == 1 and np.sum(shares[0] >= RIVAL_SHARE) > 1:
            logger.warning(
                f"The one photograph of {people.class_names[label]!r} shows several people, so "
                "nobody is enrolled under that name. Crop it, or add another."
            )
            continue
        subjects += [photo[number] for photo, number in zip(photos, chosen, strict=True)]
        labels += [label] * len(photos)
    if not subjects:
        raise InputError(f"Nobody in {people.source} could be enrolled. Check the photographs.")
    rows, owners = np.stack(subjects), np.array(labels)
    kept = _good_enough(rows[:, 1], owners, people, min_quality)
    return Gallery(torch.from_numpy(rows[kept, 2:]), owners[kept], people, newly_embedded)


def _faces_in(
    people: FaceDataset, embedder: Embedder, detector: FaceDetector | None, method: str
) -> tuple[dict[int, np.ndarray], int]:
    """For each readable image, a row for each face: its prominence, quality and embedding."""
    keys: dict[Path, dict[int, str]] = defaultdict(dict)
    if isinstance(people, ImageFiles) and not is_demo(people.source):
        for index in range(len(people)):
            path = people.root / people.image_name(index)
            content = os.fsencode(f"{path.name}, {stamp_of(path)}, {method}")
            keys[path.parent / KEPT_FILE][index] = hashlib.sha256(content).hexdigest()[:32]
    faces: dict[int, np.ndarray] = {}
    outdated = []
    for file, by_index in keys.items():
        kept = _read_kept(file)
        faces |= {index: kept[key] for index, key in by_index.items() if key in kept}
        if kept.keys() != set(by_index.values()):
            outdated.append(file)
    new = [index for index in range(len(people)) if index not in faces]
    for index, found in readable(survey(people, new, detector, embedder, "Enrolling")):
        rows = found.embeddings.reshape(len(found.faces), embedder.embedding_dim)
        faces[index] = np.column_stack([found.prominences(), found.quality, rows]).astype(
            np.float32
        )
    for file in set(Path(people.source).rglob(KEPT_FILE)) - keys.keys():
        with suppress(OSError):  # Its folder has lost all its photographs.
            file.unlink()
    for file in outdated:
        # Without it, as in a read-only gallery, the photographs are only embedded again.
        with suppress(OSError), atomic_path(file) as partial:
            arrays: Any = {key: faces[index] for index, key in keys[file].items() if index in faces}
            np.savez(partial, **arrays)
            partial.chmod(0o600)
    return faces, sum(len(faces.get(index, ())) > 0 for index in new)


def _read_kept(file: Path) -> dict[str, np.ndarray]:
    with suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(file) as content:
        return dict(content)
    return {}
