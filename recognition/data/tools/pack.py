"""Writing any data set as InsightFace RecordIO."""

import json
import logging
from array import array
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from recognition.data.alignment import align_picture, template_distance
from recognition.data.dataset import FaceDataset
from recognition.data.formats.recordio import IDENTITIES_FILE, IDENTITIES_VERSION
from recognition.data.formats.records import MAX_EXACT_LABEL, RECORD_HEADER, format_record
from recognition.data.images import (
    ALIGNED_SIZE,
    MAX_PIXELS,
    check_image_bytes,
    encode_image,
    reads_alike_everywhere,
    resize,
)
from recognition.data.index.names import composed
from recognition.data.loading.scan import scan
from recognition.errors import InputError
from recognition.files import atomic_path

logger = logging.getLogger(__name__)
SKIPPED_FILE = "skipped.txt"
# Orders in which landmarks are often given by mistake.
_MISREADINGS = {
    "all x before all y": [0, 5, 1, 6, 2, 7, 3, 8, 4, 9],
    # Both are reflections, so they fit alike.
    "y before x, or right before left": [1, 0, 3, 2, 5, 4, 7, 6, 9, 8],
}


@dataclass(frozen=True)
class Packed:
    images: int
    classes: int
    skipped: int


def pack(
    dataset: FaceDataset,
    destination: Path,
    *,
    landmarks: Mapping[str, np.ndarray] | None = None,
    size: int | None = None,
    lossless: bool = False,
    workers: int | None = None,
    max_unreadable_share: float = 0.01,
) -> Packed:
    """Write the folder `destination`, whole or not at all.

    Images keep their pixels exactly, unless `landmarks` aligns or `size` resizes them. Those are
    stored as JPEG, or as PNG if `lossless`. Labels are the classes, whose names are saved too.
    """
    _check_request(dataset, destination, size, max_unreadable_share)
    if landmarks is not None:
        landmarks = {composed(name): points for name, points in landmarks.items()}
        _check_landmarks(dataset, landmarks)

    def payload_of(index: int) -> tuple[bytes, tuple[int, int]]:
        picture = dataset.picture(index)
        if landmarks is not None:
            try:
                points = landmarks[composed(dataset.image_name(index))]
                picture = align_picture(picture, points, size or ALIGNED_SIZE)
            except InputError as error:
                raise InputError(f"{dataset.describe(index)}: {error}") from error
            payload = encode_image(picture, lossless=lossless)
        elif size is not None and picture.size != (size, size):
            picture = resize(picture, size)
            payload = encode_image(picture, lossless=lossless)
        elif not reads_alike_everywhere(payload := dataset.encoded(index)):
            payload = encode_image(picture, lossless=True)
        check_image_bytes(RECORD_HEADER.size + len(payload), dataset.describe(index))
        return payload, picture.size

    skipped: list[str] = []
    sizes: Counter[tuple[int, int]] = Counter()
    payloads = scan(payload_of, len(dataset), "Packing", workers)
    with atomic_path(destination) as folder, closing(payloads):
        folder.mkdir()
        with (folder / "train.rec").open("wb") as file:
            writer = _Writer(file)
            for index, result in enumerate(payloads):
                if isinstance(result, InputError):
                    skipped.append(str(result))
                    if len(skipped) > min(max_unreadable_share * len(dataset), len(dataset) - 1):
                        raise InputError(
                            f"Nothing was packed: over {max_unreadable_share:.1%} of the images of "
                            f"{dataset.source} are unreadable. Mend them, or raise "
                            f"--max-unreadable-share to skip them. The first: {skipped[0]}"
                        )
                else:
                    writer.add(int(dataset.labels[index]), result[0])
                    sizes[result[1]] += 1
            classes = writer.finish(dataset.num_classes, folder / "train.idx")
        _write_descriptions(folder, dataset, sizes.most_common(1)[0][0], skipped)
    _warn(destination, sizes, size or ALIGNED_SIZE, dataset.num_classes, skipped)
    return Packed(sizes.total(), classes, len(skipped))


class _Writer:
    """Images go to the file as they come. Their keys, by identity, are settled at the end."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets, self._labels = array("q"), array("i")
        file.write(format_record((0, 0), 0))

    def add(self, label: int, payload: bytes) -> None:
        self._offsets.append(self._file.tell())
        self._labels.append(label)
        self._file.write(format_record(label, len(self._labels), payload))

    def finish(self, num_classes: int, idx: Path) -> int:
        """Write identity records, the header and the index. Returns the classes with images."""
        labels = np.frombuffer(self._labels, np.int32)
        counts = np.bincount(labels, minlength=num_classes)
        first_key, identity_offsets = 1, array("q")
        for key, count in enumerate(counts.tolist(), len(labels) + 1):
            identity_offsets.append(self._file.tell())
            self._file.write(format_record((first_key, first_key + count), key))
            first_key += count
        self._file.seek(0)
        self._file.write(format_record((first_key, first_key + num_classes), 0))
        by_identity = np.frombuffer(self._offsets, np.int64)[np.argsort(labels, kind="stable")]
        offsets = np.concatenate([[0], by_identity, identity_offsets])
        with idx.open("w", encoding="ascii") as file:
            file.writelines(f"{key}\t{offset}\n" for key, offset in enumerate(offsets.data))
        return int(np.count_nonzero(counts))


def _check_request(dataset: FaceDataset, destination: Path, size: int | None, share: float) -> None:
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} exists and is not an empty folder. Name a new folder.")
    if dataset.num_classes - 1 > MAX_EXACT_LABEL:
        raise InputError(
            f"{dataset.source} has {dataset.num_classes:,} identities, but RecordIO rounds labels "
            f"above {MAX_EXACT_LABEL:,}. Pack it in parts, and mix those for training."
        )
    if size is not None and not (size > 0 and size**2 <= MAX_PIXELS):
        raise InputError(f"The size is {size}. Give 1 to {int(MAX_PIXELS**0.5)} pixels.")
    if not 0 <= share <= 1:
        raise InputError(f"The largest share of unreadable images is {share}. Give 0 to 1.")


def _check_landmarks(dataset: FaceDataset, landmarks: Mapping[str, np.ndarray]) -> None:
    missing = [
        name
        for name in map(dataset.image_name, range(len(dataset)))
        if composed(name) not in landmarks
    ]
    if missing:
        raise InputError(
            f"{len(missing):,} image(s) of {dataset.source} have no landmarks, such as "
            f"{missing[0]!r}; the landmarks name images like {next(iter(landmarks), '')!r}. "
            "Add their lines, or leave them out with --exclude."
        )
    sample = range(0, len(dataset), max(1, len(dataset) // 200))
    values = np.array([landmarks[composed(dataset.image_name(index))].ravel() for index in sample])
    distance = np.median([template_distance(row) for row in values])
    for mistake, order in _MISREADINGS.items():
        if np.median([template_distance(row) for row in values[:, order]]) < distance / 2:
            raise InputError(
                f"The landmarks of {dataset.source} seem to give {mistake}. Give x then y for "
                "each of: the eye on the picture's left, the other eye, the nose, the mouth's "
                "corner on the left, the other corner."
            )


def _write_descriptions(
    folder: Path, dataset: FaceDataset, size: tuple[int, int], skipped: list[str]
) -> None:
    (folder / "property").write_text(f"{dataset.num_classes},{size[1]},{size[0]}\n")
    identities = {
        "version": IDENTITIES_VERSION,
        "rec_bytes": (folder / "train.rec").stat().st_size,
        "names": list(dataset.class_names),
    }
    (folder / IDENTITIES_FILE).write_text(json.dumps(identities, indent=0) + "\n")
    if skipped:
        (folder / SKIPPED_FILE).write_text("\n".join(skipped) + "\n", "utf-8", "backslashreplace")


def _warn(
    destination: Path,
    sizes: Counter[tuple[int, int]],
    wanted: int,
    classes: int,
    skipped: list[str],
) -> None:
    if skipped:
        logger.warning(
            f"{len(skipped):,} unreadable image(s) were skipped: see {destination / SKIPPED_FILE}."
        )
    if others := sizes.total() - sizes[wanted, wanted]:
        logger.warning(
            f"{others:,} image(s) are not {wanted}×{wanted} and may be unaligned. "
            "--landmarks aligns them, and --size only resizes them."
        )
    if sizes.total() + classes + 1 > MAX_EXACT_LABEL:
        logger.warning(
            f"Past {MAX_EXACT_LABEL:,} records the format rounds the counts in its header, which "
            "other trainers rely on. Every label is exact, and this trainer reads the set exactly."
        )
