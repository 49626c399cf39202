"""What a detector finds, and the one that we use: YuNet (Wu, Peng and Yu, 2023), run by OpenCV."""

import math
import os
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from recognition.data import ALIGNMENT_TEMPLATE
from recognition.data.images import ALIGNED_SIZE
from recognition.errors import InputError, import_extra
from recognition.files import atomic_path, cache_home, sha256_of
from recognition.models.hub import PinnedFile

# At this distance from the centre, in shares of the sides, a face counts 1/e as much.
_CENTRAL_REACH = 0.35
YUNET = PinnedFile(
    "opencv/face_detection_yunet",
    "face_detection_yunet_2023mar.onnx",
    revision="3cc26e7f1014a5ee5d74a42acee58bafc9d0a310",
    sha256="8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4",
    summary="the face detector (0.2 MB, MIT licence)",
)
_LOWEST_SCORE, _MOST_OVERLAP = 0.5, 0.3
_KEPT_NETWORKS, _LARGEST_KEPT_PIXELS = 6, 2**19


@dataclass(frozen=True, eq=False)
class Face:
    """In pixels of the upright photograph."""

    box: tuple[float, float, float, float]  # left, top, right, bottom
    landmarks: np.ndarray  # (5, 2): x and y of the eyes, the nose and the mouth's corners
    score: float  # from 0 to 1


def whole_face(size: tuple[int, int]) -> Face:
    """That of an image which is aligned already."""
    return Face((0, 0, *size), ALIGNMENT_TEMPLATE * size / ALIGNED_SIZE, 1.0)


def centre_of(face: Face) -> complex:
    left, top, right, bottom = face.box
    return complex(left + right, top + bottom) / 2


def side_of(face: Face) -> float:
    left, top, right, bottom = face.box
    return math.sqrt(max(0, (right - left) * (bottom - top)))


def prominence(face: Face, photo_size: tuple[int, int]) -> float:
    """Highest for a large face near the centre."""
    centre = centre_of(face)
    distance = math.hypot(centre.real / photo_size[0] - 0.5, centre.imag / photo_size[1] - 0.5)
    return side_of(face) * math.exp(-((distance / _CENTRAL_REACH) ** 2))


def is_same_place(first: Face, second: Face) -> bool:
    return abs(centre_of(first) - centre_of(second)) < 0.4 * max(side_of(first), side_of(second))


def moved(face: Face, scale: complex, shift: complex) -> Face:
    """Under z → scale·z + shift. The box stays upright, and is as wide as the turned face."""
    points = scale * (np.asarray(face.landmarks, np.float64) @ [1, 1j]) + shift
    left, top, right, bottom = face.box
    width, height = right - left, bottom - top
    half = complex(
        math.hypot(width * scale.real, height * scale.imag) / 2,
        math.hypot(width * scale.imag, height * scale.real) / 2,
    )
    low, high = (scale * centre_of(face) + shift + reach for reach in (-half, half))
    landmarks = np.stack([points.real, points.imag], axis=1)
    return Face((low.real, low.imag, high.real, high.imag), landmarks, float(face.score))


def mirrored(face: Face, width: int) -> Face:
    left, top, right, bottom = face.box
    landmarks = np.asarray(face.landmarks)[[1, 0, 2, 4, 3]] * [-1, 1] + [width - 1, 0]
    return Face((width - 1 - right, top, width - 1 - left, bottom), landmarks, face.score)


class YuNet:
    """One look at an RGB picture, as it is. It finds faces of about 10 to 300 pixels."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._cv2 = import_extra("cv2", "detect")
        getattr(self._cv2.utils, "logging", self._cv2).setLogLevel(0)  # OpenCV has moved it.
        self.path = YUNET.fetch("--detector FILE") if path is None else Path(path).expanduser()
        if not self.path.is_file():
            raise InputError(f"The detector {self.path} is not a file. Name {YUNET.name}.")
        self.digest, self._lock = sha256_of(self.path), threading.Lock()
        self._networks: dict[tuple[int, int], object] = {}
        try:
            self(Image.new("RGB", (32, 32)))
        except self._cv2.error as error:
            raise InputError(
                f"OpenCV cannot run {self.path} as a YuNet face detector. Name {YUNET.name}, or "
                "leave the detector out, and it is fetched."
            ) from error

    def __call__(self, picture: Image.Image) -> list[Face]:
        pixels = np.frombuffer(picture.tobytes("raw", "BGR"), np.uint8)
        with self._lock:
            # A network plans its memory anew whenever its size changes, so each size has its own.
            network: Any = self._networks.pop(picture.size, None)
            network = network or self._cv2.FaceDetectorYN.create(
                str(self.path), "", picture.size, _LOWEST_SCORE, _MOST_OVERLAP
            )
            rows = network.detect(pixels.reshape(picture.height, picture.width, 3))[1]
            if picture.width * picture.height <= _LARGEST_KEPT_PIXELS:
                recent = [*self._networks.items(), (picture.size, network)]
                self._networks = dict(recent[-_KEPT_NETWORKS:])
        return [
            Face((x, y, x + width, y + height), np.reshape(points, (5, 2)), score)
            for x, y, width, height, *points, score in ([] if rows is None else rows.tolist())
        ]

    def keep_at_hand(self) -> None:
        if self.digest == YUNET.sha256 and file_at_hand() is None:
            with suppress(OSError), atomic_path(cache_home() / YUNET.name) as partial:
                shutil.copyfile(self.path, partial)


def file_at_hand() -> Path | None:
    """The detector's file, if it has been fetched or used before."""
    copy = cache_home() / YUNET.name
    return copy if copy.is_file() else YUNET.cached()
