import json
import re
import runpy
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from huggingface_hub import ModelCard
from PIL import Image

from recognition import FaceDetector, Recognizer
from recognition.models import Facts, Threshold, open_model, save_model
from recognition.models.description import Origin
from tests.cli.commands import succeed
from tests.drawn_faces import TINY, naive_features, settled_backbone, unit
from tests.models.weights import ONLY_ONNXRUNTIME
from tests.training.runs import run, settings

MARKUP = "a|b <img src=x> [c](d)\n# e"
THRESHOLDS = (
    Threshold(0.001, 0.1, 0.9, MARKUP, mirror=False, people=80),
    Threshold(0.01, 0.3, 0.9, MARKUP, mirror=True, people=80),
    Threshold(0.001, 0.6, 0.8, MARKUP, mirror=True, people=80),
)


@pytest.fixture(scope="module")
def bundle(faces, tmp_path_factory):
    """Of a published model that was fine-tuned, and then distilled. The student lies beside it."""
    folder, short = tmp_path_factory.mktemp("bundle"), "train.max_steps=2"
    published = Origin("fetched", "makers/faces", "cc-by-nc-4.0")
    facts = Facts(licence="cc-by-nc-4.0", lineage=(published,))
    save_model(folder, settled_backbone(TINY), TINY, facts)
    size = "backbone.embedding_dim=48"
    run(settings(faces, folder / "tuned", short, size, f"init_from={folder}"))
    taught = settings(faces, folder / "taught", short, size, f"teacher.model={folder}/tuned")
    run([*taught, "train.stop_after_steps=1"])
    run(taught)
    facts = open_model(folder / "taught").facts
    (folder / "student").mkdir()
    facts = Facts(THRESHOLDS, facts.licence, lineage=facts.lineage)
    save_model(folder / "student", settled_backbone(TINY), TINY, facts)
    succeed("export", folder / "student", "--bundle", folder / "app")
    return folder / "app"


def test_opencv_alone_gets_the_expected_embeddings_which_are_ours(bundle):
    names = ["README.md", "checks", "model.onnx", "recognizer.py"]
    assert sorted(path.name for path in bundle.glob("[!.]*")) == names
    *aligned, _ = json.loads((bundle / "checks/expected.json").read_text())
    pictures = [Image.open(bundle / "checks" / check["picture"]) for check in aligned]
    expected, images = np.array([check["embedding"] for check in aligned]), np.stack(pictures)
    ours = unit(naive_features(bundle.with_name("student"), pictures))
    np.testing.assert_allclose(expected, ours, atol=1e-5)
    network = cv2.dnn.readNetFromONNX(str(bundle / "model.onnx"))
    network.setInput(images)
    np.testing.assert_allclose(network.forward(), expected, atol=1e-5)
    network.setInput(images[..., ::-1].copy())  # A port that forgets the colour order must notice.
    assert (network.forward() * expected).sum(axis=1).max() < 0.99


def test_the_module_aligns_the_turned_picture_and_takes_the_mirrored_threshold(bundle, monkeypatch):
    monkeypatch.setattr(cv2, "FaceDetectorYN", type("Unused", (), {"create": lambda *_: None}))
    recognizer = runpy.run_path(bundle / "recognizer.py")["Recognizer"]("")
    check = json.loads((bundle / "checks/expected.json").read_text())[-1]
    photo = cv2.imread(str(bundle / "checks" / check["picture"]))
    found = recognizer.embed(photo, np.array(check["landmarks"]) @ [1, 1j])
    assert found @ check["embedding"] > 0.999
    assert recognizer.threshold["cosine"] == 0.6


def test_the_module_compares_photographs_as_we_do_without_our_code(bundle, shared, yunet):
    photos = sorted(shared.glob("faces/lfw_photos/*/*.jpg"))[:2]
    bare = "import runpy, sys; sys.modules.update(torch=None, recognition=None); sys.argv.pop(0); "
    program = [sys.executable, "-c", bare + "runpy.run_path(sys.argv[0], run_name='__main__')"]
    program += [bundle / "recognizer.py", "--detector", yunet]
    said = json.loads(subprocess.check_output([*program, *photos]))
    cosine = Recognizer(bundle / "model.onnx", FaceDetector(yunet)).compare(*photos)
    assert said["cosine"] == pytest.approx(cosine, abs=0.02)
    assert said["same"] == (cosine > 0.6)
    ended = subprocess.run([*program, photos[0], bundle / "README.md"], capture_output=True)
    assert b"README.md is unreadable or shows no face" in ended.stderr


def test_the_card_names_the_first_ancestors_licence_and_no_person(bundle):
    card = ModelCard.load(bundle / "README.md")
    assert card.data.license == "cc-by-nc-4.0"
    assert re.findall(r"^\| (?:fetched|fine-tuned|distilled) .*", card.text, re.M) == [
        "| fetched | makers/faces | cc-by-nc-4.0 | - | - |",
        "| fine-tuned | small | - | 92 | 23 |",
        "| distilled | small | - | 92 | 23 |",
    ]
    assert "| 80 | 0.001 | 0.6 | 80.0% |" in card.text
    for words in ("p001", str(bundle.parent), "<img", "[c]", "a|b", "\n# e", "| 0.1 |"):
        assert words not in card.content


def test_a_bundles_graph_can_be_exported_again(bundle, tmp_path):
    graph = bundle / "model.onnx"
    succeed("export", graph, "--bundle", tmp_path, "--batch", 2, *ONLY_ONNXRUNTIME)
    again = open_model(tmp_path / "model.onnx")
    assert (again.network.input.batch, again.facts) == (2, open_model(graph).facts)


def test_the_module_names_everybody_in_a_group_and_no_stranger(shared, yunet, tmp_path):
    succeed(
        "export",
        shared / "models/mobilefacenet_imagenet.onnx",
        "--bundle",
        tmp_path / "app",
        *ONLY_ONNXRUNTIME,
    )
    module = runpy.run_path(tmp_path / "app/recognizer.py")
    people = [sorted(folder.iterdir()) for folder in sorted(shared.glob("faces/lfw_photos/*/"))]
    people = [photos for photos in people if len(photos) > 1][:4]
    for first, *_ in people[:3]:
        (tmp_path / "known" / first.parent.name).mkdir(parents=True)
        shutil.copy(first, tmp_path / "known" / first.parent.name)
    group = np.hstack([cv2.imread(str(photos[1]))[40:-40, 55:-55] for photos in people])
    recognizer = module["Recognizer"](str(yunet))

    def names():
        answers = module["Gallery"](recognizer, tmp_path / "known").identify(group)
        return [answer["name"] for answer in answers]

    assert names() == [None] * 4  # Nothing was measured for this model.
    recognizer.thresholds = [{"far": 0.01, "cosine": 0.0, "people": 80}]
    assert names() == [None] * 4  # That rate is for one pair, and not for three.
    recognizer.thresholds.append({"far": 0.001, "cosine": 0.3, "people": 80})
    expected = [photos[0].parent.name for photos in people[:3]] + [None]
    assert names() == expected

    portrait = cv2.imread(str(people[0][0]))
    upright = recognizer.embed(portrait, recognizer.landmarks(portrait))
    for _ in range(3):
        group, portrait = (cv2.rotate(own, cv2.ROTATE_90_CLOCKWISE) for own in (group, portrait))
        assert set(names()) == set(expected)
        assert recognizer.embed(portrait, recognizer.landmarks(portrait)) @ upright > 0.95
