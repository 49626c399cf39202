"""Reading TinyFace, as it is published or in AdaFace's aligned copy."""

from pathlib import Path

import numpy as np
from scipy.io import loadmat

from recognition.data.files import ImageFiles
from recognition.data.trees.sets import open_image_folder
from recognition.data.views import JoinedImages
from recognition.errors import InputError
from recognition.evaluation.protocols.identification import Identification


def tinyface_images(folder: Path) -> Path | None:
    """Where the three folders of images are, if `folder` is TinyFace."""
    places = (folder / inner for inner in ("", "aligned_pad_0.1_pad_high", "Testing_Set"))
    return next((place for place in places if (place / "Gallery_Match").is_dir()), None)


def open_tinyface(root: Path) -> Identification:
    probes, probe_ids = _listed(root / "Probe", "probe")
    matches, match_ids = _listed(root / "Gallery_Match", "gallery")
    distractors = open_image_folder(root / "Gallery_Distractor")
    gallery = JoinedImages([matches, distractors], ["", ""])
    labels = np.append(match_ids, np.full(len(distractors), match_ids.max() + 1))
    mates = np.where(np.isin(probe_ids, match_ids), probe_ids, -1)
    return Identification(gallery, labels, probes, mates, probe_ids, by_image=True)


def _listed(images: Path, key: str) -> tuple[ImageFiles, np.ndarray]:
    name = f"{images.name.lower()}_img_ID_pairs.mat"
    places = images.with_name(name), images.parent.parent / "tinyface" / "Testing_Set" / name
    path = next(filter(Path.is_file, places), places[0])
    try:
        content = loadmat(path)
        cells = zip(content[f"{key}_set"].ravel(), content[f"{key}_ids"].ravel(), strict=True)
        names, ids = zip(*((str(cell.item()), int(person)) for cell, person in cells), strict=True)
    except Exception as error:  # A damaged file can raise nearly anything.
        raise InputError(
            f"{path} is missing, or lacks {key}_set and {key}_ids. Unpack TinyFace again."
        ) from error
    return ImageFiles(images, names), np.array(ids)
