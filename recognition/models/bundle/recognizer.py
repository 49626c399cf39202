"""Say whether two upright photographs show one person, with numpy, OpenCV and onnxruntime.

A photograph is uint8 BGR, as OpenCV reads it. Points are complex numbers x + iy.
"""

import argparse
import json
import os
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at the import.
import cv2
import numpy as np
import onnxruntime

MODEL = str(Path(__file__).with_name("model.onnx"))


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
        self.threshold: dict = min(rows, key=lambda row: abs(row["far"] - 0.001), default={})

    def embed(self, photo: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
        face = warp(photo, *similarity(landmarks, self.template), self.size)[:, :, ::-1]
        batch = self.session.get_inputs()[0].shape[0]
        images = np.stack([face] * (batch if isinstance(batch, int) else 1))
        return self.session.run(None, {"images": images})[0][0]

    def landmarks(self, photo: np.ndarray) -> np.ndarray | None:
        """Of the large central face. One that fills the frame is found only within a border."""
        longest, centre = max(photo.shape[:2]), complex(photo.shape[1], photo.shape[0]) / 2
        for length, border in ((min(longest, 640), 0), (160, 96), (min(longest, 1920), 0)):
            scale, side = length / longest, length + border
            shift = side * (0.5 + 0.5j) - scale * centre
            for points in self._detect(warp(photo, scale, shift, side)):
                return self._look_closely(photo, (points - shift) / scale)
        return None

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
        self.detector.setInputSize(square.shape[:2])
        if (rows := self.detector.detect(square)[1]) is None:
            return []
        offsets = np.linalg.norm((rows[:, :2] + rows[:, 2:4] / 2) / len(square) - 0.5, axis=1)
        prominence = np.sqrt(rows[:, 2] * rows[:, 3]) * np.exp(-((offsets / 0.35) ** 2))
        return [rows[prominence.argmax(), 4:14].reshape(5, 2) @ [1, 1j]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Say whether two photographs show one person.")
    parser.add_argument("photos", nargs=2, metavar="PHOTO")
    parser.add_argument("--detector", required=True, metavar="FILE", help="YuNet's .onnx file")
    arguments, embeddings = parser.parse_args(), []
    try:
        recognizer = Recognizer(arguments.detector)
    except cv2.error:
        parser.error(f"OpenCV cannot read {arguments.detector}. Give YuNet's .onnx file.")
    for path in arguments.photos:
        if (photo := cv2.imread(path)) is None or (points := recognizer.landmarks(photo)) is None:
            parser.error(f"{path} is unreadable or shows no face. Give another photograph.")
        embeddings.append(recognizer.embed(photo, points))
    cosine, threshold = float(embeddings[0] @ embeddings[1]), recognizer.threshold
    same = cosine > threshold["cosine"] if threshold else None
    print(json.dumps({"cosine": cosine, "same": same, "far": threshold.get("far")}))
