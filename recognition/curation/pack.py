"""Writing a set as InsightFace RecordIO, or its pairs as a .bin or a list."""

import json
import logging
import os
from array import array
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from recognition.data.dataset import FaceDataset
from recognition.data.files import ImageFiles
from recognition.data.formats.built_in import is_demo
from recognition.data.formats.recordio import IDENTITIES_FILE, IDENTITIES_VERSION, write_origins
from recognition.data.formats.records import MAX_EXACT_LABEL, RECORD_HEADER, format_record
from recognition.data.images import (
    ALIGNED_SIZE,
    MAX_PIXELS,
    check_image_bytes,
    encode_image,
    may_be_photograph,
    reads_alike_everywhere,
    resize,
)
from recognition.data.loading.workers import FACES_AT_ONCE, PHOTOS_AT_ONCE, scan
from recognition.data.pairs.bins import format_bin
from recognition.data.pairs.pair_set import PairSet, drawn_pair_set
from recognition.data.photo import as_written, lies_outside
from recognition.data.text.paths import format_rows, listed_path
from recognition.data.views import FilteredDataset
from recognition.errors import InputError
from recognition.files import atomic_path, write_text_atomically
from recognition.outputs import replacing_folder

logger = logging.getLogger(__name__)
SKIPPED_FILE = "skipped.txt"
# Workers run hundreds of images ahead, so larger ones wait on the disk and not in memory.
_WAITING_BYTES = 2**17


class TooManyUnreadable(InputError):
    pass


@dataclass(frozen=True)
class Packed:
    images: int
    classes: int
    skipped: int


def pack(dataset: FaceDataset, destination: Path, **options: Any) -> Packed:
    """Write the folder `destination`, whole or not at all, with `write_packed`'s options."""
    with replacing_folder(destination, "pack") as folder:
        return write_packed(dataset, folder, destination, **options)


def write_packed(
    dataset: FaceDataset,
    folder: Path,
    destination: Path,
    *,
    landmarks: np.ndarray | None = None,
    size: int | None = None,
    lossless: bool = False,
    workers: int | None = None,
    max_unreadable_share: float = 0.01,
    if_larger: str | None = None,
) -> Packed:
    """Write the files into `folder`, from which the caller will move them to `destination`.

    Images keep their pixels exactly, unless `landmarks` aligns or `size` resizes them. Those are
    stored as JPEG, or as PNG if `lossless`. Labels are the classes, whose names are saved too.
    `landmarks` has (5, 2) points for each image; one whose points are NaN is left out and listed.
    `if_larger` is the advice to give if images may be whole photographs.
    """
    _check_request(dataset, size, max_unreadable_share)

    def payload_of(index: int) -> tuple[bytes | Path, tuple[int, int], bool] | None:
        """The image to store, its size, and whether it may be a photograph. None if faceless."""
        if landmarks is None:
            picture = dataset.picture(index)
            is_large = may_be_photograph(picture.size, size or 0)
        else:
            photo, is_large = dataset.photo(index), False
            if np.isnan(landmarks[index]).any() or lies_outside(landmarks[index], photo.size):
                return None
            picture = photo.aligned(as_written(landmarks[index]), size or ALIGNED_SIZE)
        if landmarks is None and (size is None or picture.size == (size, size)):
            data = _unchanged(dataset.encoded(index), picture)
        else:
            picture = resize(picture, size or ALIGNED_SIZE)
            data = encode_image(picture, "PNG" if lossless else "JPEG")
        check_image_bytes(RECORD_HEADER.size + len(data), dataset.describe(index))
        if len(data) <= _WAITING_BYTES:
            return data, picture.size, is_large
        (file := folder / f"waiting-{index}").write_bytes(data)
        return file, picture.size, is_large

    unreadable: list[str] = []
    faceless: list[str] = []
    sizes: Counter[tuple[int, int]] = Counter()
    large, at_once = 0, FACES_AT_ONCE if landmarks is None else PHOTOS_AT_ONCE
    payloads = scan(payload_of, len(dataset), "Packing", workers, at_once)
    with closing(payloads):
        folder.mkdir(exist_ok=True)
        with (folder / "train.rec").open("wb") as file:
            writer = _Writer(file)
            for index, result in enumerate(payloads):
                if result is None:
                    where = dataset.describe(index)
                    faceless.append(f"{where} has no face, or no landmarks in it.")
                elif isinstance(result, InputError):
                    unreadable.append(str(result))
                    if len(unreadable) > max_unreadable_share * len(dataset):
                        raise TooManyUnreadable(
                            f"Nothing was packed: over {max_unreadable_share:.1%} of the images of "
                            f"{dataset.source} are unreadable. The first: {unreadable[0]}"
                        )
                else:
                    data, stored_size, is_large = result
                    writer.add(index, int(dataset.labels[index]), data)
                    sizes[stored_size] += 1
                    large += is_large
            if not sizes:
                raise InputError(f"Nothing was packed. The first: {[*unreadable, *faceless][0]}")
            classes, indices = writer.finish(dataset.num_classes, folder / "train.idx")
        write_origins(folder / "train.rec", map(dataset.origin, indices.data))
        _write_descriptions(folder, dataset, sizes.most_common(1)[0][0], unreadable + faceless)
    listed = f"were skipped: see {destination / SKIPPED_FILE}."
    if unreadable:
        logger.warning(f"{len(unreadable):,} unreadable image(s) {listed}")
    if faceless:
        logger.warning(f"{len(faceless):,} image(s) without a face {listed}")
    if large and if_larger:
        logger.warning(f"{large:,} image(s) may be whole photographs, and not faces. {if_larger}")
    if sizes.total() + dataset.num_classes + 1 > MAX_EXACT_LABEL:
        logger.warning(
            f"Past {MAX_EXACT_LABEL:,} records the format rounds the counts in its header, which "
            "other trainers rely on. Every label is exact, and this trainer reads the set exactly."
        )
    return Packed(sizes.total(), classes, len(unreadable) + len(faceless))


def _unchanged(data: bytes, picture: Image.Image) -> bytes:
    """The same pixels, in a form that other programs read as we do."""
    return data if reads_alike_everywhere(data) else encode_image(picture, "PNG")


class _Writer:
    """Images go to the file as they come. Their keys, by identity, are settled at the end."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._indices, self._offsets, self._labels = array("q"), array("q"), array("i")
        file.write(format_record((0, 0), 0))

    def add(self, index: int, label: int, payload: bytes | Path) -> None:
        if isinstance(payload, Path):
            file, payload = payload, payload.read_bytes()
            file.unlink()
        self._indices.append(index)
        self._offsets.append(self._file.tell())
        self._labels.append(label)
        self._file.write(format_record(label, len(self._labels), payload))

    def finish(self, num_classes: int, idx: Path) -> tuple[int, np.ndarray]:
        """Write identity records, the header and the index.

        Returns the number of classes with images, and the images' indices in the order of the keys.
        """
        labels = np.frombuffer(self._labels, np.int32)
        counts = np.bincount(labels, minlength=num_classes)
        first_key, identity_offsets = 1, array("q")
        for key, count in enumerate(counts.tolist(), len(labels) + 1):
            identity_offsets.append(self._file.tell())
            self._file.write(format_record((first_key, first_key + count), key))
            first_key += count
        self._file.seek(0)
        self._file.write(format_record((first_key, first_key + num_classes), 0))
        order = np.argsort(labels, kind="stable")
        offsets = np.concatenate([[0], np.asarray(self._offsets)[order], identity_offsets])
        with idx.open("w", encoding="ascii") as file:
            file.writelines(f"{key}\t{offset}\n" for key, offset in enumerate(offsets.data))
        return int(np.count_nonzero(counts)), np.asarray(self._indices)[order]


def _check_request(dataset: FaceDataset, size: int | None, share: float) -> None:
    if dataset.num_classes - 1 > MAX_EXACT_LABEL:
        raise InputError(
            f"{dataset.source} has {dataset.num_classes:,} identities, but RecordIO rounds labels "
            f"above {MAX_EXACT_LABEL:,}. Pack it in parts, and mix those for training."
        )
    if size is not None and not (size > 0 and size**2 <= MAX_PIXELS):
        raise InputError(f"The size is {size}. Give 1 to {int(MAX_PIXELS**0.5)} pixels.")
    if not 0 <= share <= 1:
        raise InputError(f"The largest share of unreadable images is {share}. Give 0 to 1.")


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


def save_drawn_pairs(
    dataset: FaceDataset, destination: Path, *, count: int | None = None, seed: int = 0
) -> PairSet:
    """Draw pairs, and write a .bin if `destination` ends so, else `path1 path2 label` lines."""
    pair_set = drawn_pair_set(dataset, count, seed)
    files = dataset.whole if isinstance(dataset, FilteredDataset) else dataset
    if destination.suffix.lower() == ".bin":
        images = pair_set.images
        encoded = [_unchanged(images.encoded(i), images.picture(i)) for i in range(len(images))]
        with atomic_path(destination) as partial:
            partial.write_bytes(format_bin(encoded, pair_set.pairs, pair_set.same))
    elif isinstance(files, ImageFiles) and not is_demo(dataset.source):
        _save_list(pair_set, files.root, destination)
    else:
        raise InputError(
            f"The images of {dataset.source} are not loose files, so a list cannot name them. "
            f"Write {destination.with_suffix('.bin')} instead."
        )
    return pair_set


def _save_list(pair_set: PairSet, root: Path, destination: Path) -> None:
    images, folder, paths = pair_set.images, destination.parent.resolve(), []
    for index in range(len(images)):
        images.picture(index)  # An unreadable image should fail here, not in an evaluation.
        paths.append(listed_path(os.path.relpath(root / images.image_name(index), folder)))
    separator = "," if destination.suffix.lower() == ".csv" else "\t"
    rows = [
        (paths[first], paths[second], str(int(same)))
        for (first, second), same in zip(pair_set.pairs, pair_set.same, strict=True)
    ]
    write_text_atomically(destination, format_rows(rows, separator))
