"""Compare faces in photographs, or search a gallery. It needs numpy, OpenCV and onnxruntime.

A photograph is uint8 BGR, as OpenCV reads it. Points are complex numbers x + iy.
"""

import argparse
import json
import os
from collections import Counter
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Both are read at the import.
os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")
import cv2
import numpy as np
import onnxruntime

MODEL = str(Path(__file__).with_name("model.onnx"))
STRANGER_RATE = 0.01  # the share of people outside a gallery who may get a name
PHOTO_TYPES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
# Most faces are upright, so a turned one must score higher, and by far if the detector is unsure.
SURE_SCORE, TURNING_COST, UNSURE_TURNING_COST = 0.9, 0.01, 0.1


def similarity(points: np.ndarray, targets: np.ndarray) -> tuple[complex, complex]:
    """The least-squares z → scale·z + shift."""
    centred = points - points.mean()
    scale = np.vdot(centred, targets - targets.mean()) / np.vdot(centred, centred)
    return complex(scale), complex(targets.mean() - scale * points.mean())


def warp(photo: np.ndarray, scale: complex, shift: complex, side: int) -> np.ndarray:
    while abs(scale) <= 0.5:  # Bilinear sampling alone would alias.
        photo = cv2.resize(photo, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        scale, shift = 2 * scale, shift + scale * (0.5 + 0.5j)
    matrix = [[scale.real, -scale.imag, shift.real], [scale.imag, scale.real, shift.imag]]
    return cv2.warpAffine(photo, np.array(matrix), (side, side))


def view(
    photo: np.ndarray, length: int, turn: complex, border: int = 0
) -> tuple[np.ndarray, complex, complex]:
    """A square that shows the photograph turned and `length` long, with its scale and shift."""
    scale, side = turn * length / max(photo.shape[:2]), length + border
    shift = side * (0.5 + 0.5j) - scale * complex(photo.shape[1], photo.shape[0]) / 2
    return warp(photo, scale, shift, side), scale, shift


class Recognizer:
    def __init__(self, detector: str) -> None:
        self.detector = cv2.FaceDetectorYN.create(detector, "", (32, 32), 0.6)
        self.session = onnxruntime.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
        described = json.loads(self.session.get_modelmeta().custom_metadata_map["recognition"])
        self.size = described["input"]["size"]
        self.template = np.array(described["input"]["alignment_template"]) @ [1, 1j]
        # The first set's, at a FAR of 0.001, or else at the nearest rate that it could show.
        rows = described.get("thresholds", [])
        rows = [row for row in rows if row["set"] == rows[0]["set"] and row["far"] <= 0.25]
        self.thresholds: list[dict] = rows
        self.threshold: dict = min(rows, key=lambda row: abs(row["far"] - 0.001), default={})

    def embed(self, photo: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        face = warp(photo, *similarity(landmarks, self.template), self.size)[:, :, ::-1]
        batch = self.session.get_inputs()[0].shape[0]
        images = np.stack([face] * (batch if isinstance(batch, int) else 1))
        return self.session.run(None, {"images": images})[0][0]

    def landmarks(self, photo: np.ndarray) -> np.ndarray | None:
        """Of the large central face. One that fills the frame is found only within a border."""
        longest, turn = max(photo.shape[:2]), self._upright_turn(photo)
        for length, border in ((min(longest, 640), 0), (160, 96), (min(longest, 1920), 0)):
            picture, scale, shift = view(photo, length, turn, border)
            for points in self._detect(picture):
                return self._look_closely(photo, (points - shift) / scale)
        return None

    def faces(self, photo: np.ndarray) -> list[np.ndarray]:
        """Everybody's landmarks, from left to right."""
        longest, turn = max(photo.shape[:2]), self._upright_turn(photo)
        found: list[np.ndarray] = []
        for length in sorted({min(longest, 640), min(longest, 1920)}):  # large faces, then small
            picture, scale, shift = view(photo, length, turn)
            for row in self._sightings(picture):
                points = (row[4:14].reshape(5, 2) @ [1, 1j] - shift) / scale
                if all(abs(np.mean(points - known)) > np.std(known) for known in found):
                    found.append(self._look_closely(photo, points))
        if not found and (points := self.landmarks(photo)) is not None:
            return [points]
        return sorted(found, key=lambda points: points.mean().real)

    def _upright_turn(self, photo: np.ndarray) -> complex:
        """The detector also finds a face that lies on its side, but with wrong landmarks."""
        merits = {}
        for length, border in ((min(max(photo.shape[:2]), 640), 0), (160, 96)):
            for turn in (1, 1j, -1j, -1):
                score = self._sightings(view(photo, length, turn, border)[0])[:, -1].max(initial=0)
                cost = TURNING_COST if score >= SURE_SCORE else UNSURE_TURNING_COST
                merits[length, turn] = score - cost * (turn != 1)
        return max(merits, key=merits.__getitem__)[1]

    def _look_closely(self, photo: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Landmarks are best on an upright face of one size, averaged with its mirror image's."""
        targets, further = self.template * 84 / self.size - (42 + 42j), 0.0
        for _ in range(6):
            scale, shift = similarity(points, targets * np.exp(1j * further) + (64 + 64j))
            picture = warp(photo, scale, shift, 128)
            seen = [127 - face[[1, 0, 2, 4, 3]].conj() for face in self._detect(picture[:, ::-1])]
            found = np.mean([*seen, *self._detect(picture)] or [scale * points + shift], axis=0)
            points, roll = (found - shift) / scale, np.angle(similarity(found, targets)[0])
            if abs(roll) < np.radians(2):
                break
            further = np.clip(2.5 * roll, -0.35, 0.35) - roll  # YuNet shows only part of a roll.
        return points

    def _detect(self, square: np.ndarray) -> list[np.ndarray]:
        """The landmarks of the most prominent face, if there is any."""
        if not len(rows := self._sightings(square)):
            return []
        offsets = np.linalg.norm((rows[:, :2] + rows[:, 2:4] / 2) / len(square) - 0.5, axis=1)
        prominence = np.sqrt(rows[:, 2] * rows[:, 3]) * np.exp(-((offsets / 0.35) ** 2))
        return [rows[prominence.argmax(), 4:14].reshape(5, 2) @ [1, 1j]]

    def _sightings(self, square: np.ndarray) -> np.ndarray:
        """A row for each face: its box, its five landmarks and its score."""
        self.detector.setInputSize(square.shape[:2])
        rows = self.detector.detect(square)[1]
        return np.empty((0, 15)) if rows is None else rows


class Gallery:
    """The people of a folder that has a folder of portraits for each."""

    def __init__(self, recognizer: Recognizer, folder: str, threshold: float | None = None) -> None:
        self.recognizer = recognizer
        paths = sorted(Path(folder).glob("[!.]*/[!.]*"))
        paths = [path for path in paths if path.suffix.lower() in PHOTO_TYPES]
        if not paths:
            raise ValueError(f"{folder} holds no PERSON/PHOTO.jpg. Give each person a folder.")
        self.names = np.array([path.parent.name for path in paths])
        self.embeddings = np.stack([portrait(recognizer, path) for path in paths])
        self.threshold = self._safe_threshold() if threshold is None else threshold

    def identify(self, photo: np.ndarray) -> list[dict]:
        """For each face, the nearest person. `name` is None unless the match is good enough."""
        answers = []
        for points in self.recognizer.faces(photo):
            cosines = self.embeddings @ self.recognizer.embed(photo, points)
            nearest, cosine = str(self.names[cosines.argmax()]), float(cosines.max())
            is_match = self.threshold is not None and cosine > self.threshold
            answers.append(
                {
                    "name": nearest if is_match else None,
                    "nearest": nearest,
                    "cosine": cosine,
                    "centre": [float(points.mean().real), float(points.mean().imag)],
                }
            )
        return answers

    def _safe_threshold(self) -> float | None:
        """None if the model's thresholds rest on too few people for a gallery of this size."""
        # Each enrolled face is another chance of a false match, but one person's faces are alike.
        chances = sum(count**0.75 for count in Counter(self.names).values())
        rows = [row for row in self.recognizer.thresholds if row.get("people")]
        cosines = [row["cosine"] for row in rows if row["far"] * chances <= STRANGER_RATE]
        if not cosines:
            return None
        # Relatives and children score higher than strangers did where the model was measured.
        lookalikes = (
            (self.embeddings @ embedding)[self.names != name].max(initial=-1)
            for name, embedding in zip(self.names, self.embeddings, strict=True)
        )
        return float(max(min(cosines), *lookalikes))


def read(path: str | Path) -> np.ndarray:
    if not Path(path).is_file() or (photo := cv2.imread(str(path))) is None:
        raise ValueError(f"{path} is unreadable or shows no face. Give another photograph.")
    return photo


def portrait(recognizer: Recognizer, path: str | Path) -> np.ndarray:
    """The embedding of a file's large central face."""
    photo = read(path)
    if (points := recognizer.landmarks(photo)) is None:
        raise ValueError(f"{path} shows no face. Give another photograph.")
    return recognizer.embed(photo, points)


def compare(recognizer: Recognizer, first: str, second: str, threshold: float | None) -> dict:
    cosine = float(portrait(recognizer, first) @ portrait(recognizer, second))
    limit = recognizer.threshold if threshold is None else {"cosine": threshold}
    same = cosine > limit["cosine"] if limit else None
    return {"cosine": cosine, "same": same, "far": limit.get("far")}


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare two faces, or search a gallery.")
    parser.add_argument("photos", nargs="+", metavar="PHOTO")
    parser.add_argument("--detector", required=True, metavar="FILE", help="YuNet's .onnx file")
    parser.add_argument("--gallery", metavar="FOLDER", help="name every face from these people")
    parser.add_argument("--threshold", type=float, metavar="COSINE", help="in place of the model's")
    arguments = parser.parse_args()
    if arguments.gallery is None and len(arguments.photos) != 2:
        parser.error("Give two photographs to compare, or a --gallery to search.")
    try:
        recognizer = Recognizer(arguments.detector)
    except cv2.error:
        parser.error(f"OpenCV cannot read {arguments.detector}. Give YuNet's .onnx file.")
    try:
        if arguments.gallery is None:
            first, second = arguments.photos
            print(json.dumps(compare(recognizer, first, second, arguments.threshold)))
            return
        gallery = Gallery(recognizer, arguments.gallery, arguments.threshold)
        for path in arguments.photos:
            faces = gallery.identify(read(path))
            print(json.dumps({"photo": path, "threshold": gallery.threshold, "faces": faces}))
        if gallery.threshold is None:
            parser.exit(
                1,
                "Nobody is named, as no stored threshold is strict enough for this gallery. Give "
                "--threshold. `recognition identify` prints one for the same gallery.\n",
            )
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
