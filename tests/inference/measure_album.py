"""The accuracy figures of docs/measurements.md, on LFW. They take too long for a test.

RECOGNITION_SHARED=FOLDER python -m tests.inference.measure_album
"""

import csv
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from recognition import FaceDetector, Recognizer, align_face
from recognition.benchmark.embeddings import pairwise_f
from recognition.data import Photo, open_photo
from recognition.inference.finder import RUNNERS_UP, scan_photos
from tests.cli.commands import succeed
from tests.data.makers import read_landmarks
from tests.inference.album import KINDS

SHARED = Path(os.environ["RECOGNITION_SHARED"])
PHOTOS, POINTS = SHARED / "faces/lfw_photos", SHARED / "lists/lfw_photos_landmarks.txt"
MODEL, YUNET = (
    SHARED / "models/edgeface_xxs.pt",
    SHARED / "models/face_detection_yunet_2023mar.onnx",
)
REFERENCE = read_landmarks(POINTS)


def subjects(folder):
    succeed("data", "align", PHOTOS, folder / "faces", "--model", MODEL, "--detector", YUNET)
    found = read_landmarks(folder / "faces/landmarks.txt")
    right = sum(np.abs(own - REFERENCE[name]).mean() < 12 for name, own in found.items())
    print(f"align --model picks the subject in {right} of {len(REFERENCE)}")


def kinds():
    names, detector, model = sorted(REFERENCE)[5::16], FaceDetector(YUNET), Recognizer(MODEL)
    pictures = [open_photo(PHOTOS / name).picture() for name in names]
    expected = model.embed(align_face(PHOTOS / name, REFERENCE[name]) for name in names)
    for kind, make in KINDS.items():

        def face(index, kind=kind, make=make):
            photo = Photo(make(pictures[index], pictures[index - 1]), kind)
            faces = detector.search(photo, RUNNERS_UP)
            return photo.aligned(faces[0].landmarks) if faces else Image.new("RGB", (112, 112))

        found = model.embed(list(scan_photos(face, len(names), kind, None)))
        same = torch.cosine_similarity(found, expected) > 0.7
        print(f"{kind}: {int(same.sum())} of {len(names)}", flush=True)


def verification(folder):
    for options in (["--detector", YUNET], ["--landmarks", POINTS]):
        succeed("evaluate", MODEL, PHOTOS, *options, "--json", folder / "figures.json")
        figures = json.loads((folder / "figures.json").read_text())["lfw_photos"]
        print(f"{options[0]}: {figures['accuracy']:.2%} on {figures['pairs']} pairs", flush=True)


def identification(folder, model):
    truth = {}
    for number, person in enumerate(sorted(PHOTOS.iterdir())):
        photos, is_stranger = sorted(person.iterdir()), number % 3 == 2
        for photo in [] if is_stranger else photos[:2]:
            (folder / "gallery" / person.name).mkdir(parents=True, exist_ok=True)
            (folder / "gallery" / person.name / photo.name).symlink_to(photo)
        asked = photos if is_stranger else photos[2:]
        truth |= {str(photo): None if is_stranger else person.name for photo in asked}
    options = ["--gallery", folder / "gallery", "--detector", YUNET, "--json", folder / "who.json"]
    print(succeed("identify", model, *truth, *options).splitlines()[-1])
    answers = json.loads((folder / "who.json").read_text())
    wrong = [name for photo, name in truth.items() if answers[photo][0]["identity"] != name]
    print(
        f"identify errs on {len(wrong)} of {len(truth)}, of whom {wrong.count(None)} are strangers"
    )


def clusters(folder, model):
    out = folder / f"{model.stem}.csv"
    print(succeed("data", "cluster", model, SHARED / "faces/lfw_test", "--out", out), end="")
    with out.open() as file:
        rows = [(row["label"], Path(row["path"]).parent.name) for row in csv.DictReader(file)]
    print(f"pairwise F {pairwise_f(*np.array(rows).T):.4f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        subjects(folder)
        verification(folder)
        succeed("import", MODEL, folder / "calibrated", "--calibrate", SHARED / "faces/lfw_train")
        identification(folder, folder / "calibrated")
        for model in (folder / "calibrated", MODEL):
            clusters(folder, model)
        kinds()
