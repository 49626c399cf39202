import sys

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

from recognition import FaceDetector, InputError, Recognizer, align_face
from recognition.data import ALIGNMENT_TEMPLATE, Photo
from tests.cli.commands import succeed
from tests.data.makers import read_landmarks
from tests.drawn_faces import naive_features, unit, write_model
from tests.inference.album import KINDS
from tests.marked_faces import MarkFinder, marked_face, photograph


def test_a_detector_of_ones_own_gives_points_in_the_photographs_pixels():
    photo = photograph((0, 0), (1, 0)).resize((2000, 800), Image.Resampling.NEAREST)
    first, second = FaceDetector(find=MarkFinder())(photo)
    for face, left in ((first, 144), (second, 10)):
        expected = (ALIGNMENT_TEMPLATE.round() + np.array([left, 24])) * 5 + 2
        np.testing.assert_allclose(face.landmarks, expected, atol=2)
        assert (face.box[:2] < expected).all()
        assert (expected < face.box[2:]).all()


def test_the_recognizer_embeds_the_main_face_with_any_detector(tmp_path):
    model = write_model(tmp_path / "model")
    photos = [photograph((0, 0), (1, 0)), photograph((0, 1)), photograph((1, 0), (0, 0))]
    faces = [marked_face(*own) for own in ((0, 0), (0, 1), (1, 0))]
    small = [face.resize((32, 32), Image.Resampling.BILINEAR) for face in faces]
    expected = unit(naive_features(model, small))
    np.testing.assert_allclose(Recognizer(model).embed(faces), expected, atol=1e-5)
    for detector in (MarkFinder(), FaceDetector(find=MarkFinder())):
        recognizer = Recognizer(model, detector=detector)
        found = recognizer.embed(photos)
        assert (found.numpy() * expected).sum(axis=1).min() > 0.97
        assert recognizer.compare(*photos[:2]) == pytest.approx(
            float(found[0] @ found[1]), abs=1e-5
        )
        with pytest.raises(InputError, match="No face was found"):
            recognizer.embed([photograph()])
    assert (recognizer.thresholds, recognizer.embed([]).shape) == ({}, (0, 48))


def test_a_detector_that_cannot_be_had_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)could not be fetched.*--detector FILE"):
        FaceDetector()
    (tmp_path / "text.onnx").write_text("not a network")
    for name, message in (("text.onnx", "cannot run"), ("absent.onnx", "is not a file")):
        with pytest.raises(InputError, match=message):
            FaceDetector(tmp_path / name)
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(InputError, match="'detect' extra"):
        FaceDetector(tmp_path / "text.onnx")


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_album_photograph_gives_its_face(shared, yunet, kind):
    landmarks = read_landmarks(shared / "lists" / "lfw_photos_landmarks.txt")
    names = sorted(landmarks)[::211]
    pictures = [Image.open(shared / "faces" / "lfw_photos" / name) for name in names]
    model = shared / "models" / "edgeface_xxs.pt"
    count = 1 if "megapixels" in kind or kind == "far" else len(names)
    photos = (Photo(KINDS[kind](pictures[i], pictures[i - 1]), kind) for i in range(count))
    found = Recognizer(model, FaceDetector(yunet)).embed(photos)
    faces = [align_face(pictures[i], landmarks[names[i]]) for i in range(count)]
    assert torch.cosine_similarity(found, Recognizer(model).embed(faces)).min() > 0.8


def test_masked_faces_are_found_and_stay_upright(shared, yunet):
    detector, crops = FaceDetector(yunet), shared / "faces" / "masked_crops" / "masked"
    (left_eye, _, _, left_corner, _) = detector(shared / "faces/masked/upright.png")[0].landmarks
    assert left_eye[1] < left_corner[1]
    assert sum(bool(detector(path)) for path in sorted(crops.glob("*/*"))[::39]) >= 17


def test_scenery_and_odd_shapes_show_no_face(yunet):
    detector = FaceDetector(yunet)
    blanks = [Image.new("L", size) for size in ((1, 1), (3000, 2), (5, 900))]
    for picture in [*map(Image.fromarray, load_sample_images().images), *blanks]:
        assert detector(picture) == []


def test_unaligned_faces_are_noticed_at_any_size_once_a_detector_is_at_hand(
    shared, yunet, tmp_path, caplog
):
    photos, model = shared / "faces" / "lfw_photos", write_model(tmp_path / "model")
    for person in sorted(photos.iterdir())[:8]:
        (tmp_path / "few").mkdir(exist_ok=True)
        (tmp_path / "few" / person.name).symlink_to(person)
    succeed("data", "pack", tmp_path / "few", tmp_path / "packed", "--size", 112)
    assert "are not aligned" not in caplog.text
    succeed("data", "pack", tmp_path / "few", tmp_path / "aligned", "--detector", yunet)
    for name, is_unaligned in (("packed", True), ("aligned", False)):
        succeed("evaluate", model, tmp_path / name, "--report", tmp_path / "report.html")
        assert ("not to be aligned" in (tmp_path / "report.html").read_text()) == is_unaligned


def test_small_and_sideways_faces_are_found_beside_a_clear_one(shared, yunet):
    photos = [Image.open(path) for path in sorted(shared.glob("faces/lfw_photos/*/*1.jpg"))[:8]]
    scene = Image.new("RGB", (4000, 3000), "grey")
    places = {
        (1500, 1800): photos[0].resize((900, 900)),
        (2900, 1900): photos[1].resize((700, 700)).rotate(90),
    }
    places |= {(300 + 530 * n, 500): photo.resize((100, 100)) for n, photo in enumerate(photos[2:])}
    for corner, photo in places.items():
        scene.paste(photo, corner)
    noses = np.array([face.landmarks[2] for face in FaceDetector(yunet)(scene)])
    for corner, photo in places.items():
        distances = np.linalg.norm(noses - np.add(corner, photo.width / 2), axis=1)
        assert distances.min() < photo.width / 6
