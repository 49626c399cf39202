"""Export each family for every runtime, and try a bundle as an app would.

python scripts/checks/exports.py FOLDER SHARED {runtimes,bundle}

SHARED has faces/ and models/, as for the tests. It needs the extras detect, onnx, openvino and
timm, and pip makes small environments without PyTorch in FOLDER.
`runtimes` takes 7 GB of memory.
"""

import argparse
import copy
import json
import subprocess
import sys
from functools import lru_cache
from itertools import combinations, product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from recognition import FaceDetector, Recognizer, verification_metrics
from recognition.backbones import build_backbone
from recognition.data import normalize_images, open_images
from recognition.data.pairs.bins import read_bin
from recognition.models import open_model, save_model
from recognition.models.export import Target, export_onnx
from recognition.models.onnx import graphs, trial
from recognition.models.onnx.int8 import sample_faces
from recognition.models.onnx.proof import RUNTIMES

OLDEST = ["onnxruntime==1.15.0", "numpy<2"]  # the first release for Python 3.11
EMBED_PHOTOS = """
import sys, cv2, numpy as np
from recognizer import Recognizer
detector, out, *paths = sys.argv[1:]
model, photos = Recognizer(detector), map(cv2.imread, paths)
rows = [model.embed(photo, model.landmarks(photo)) for photo in photos]
np.savez(out, rows, model.threshold["cosine"])
"""
EMBED_WITH_OPENCV = """
import sys, cv2, numpy as np
network, rows = cv2.dnn.readNetFromONNX("model.onnx"), []
for encoded in np.load(sys.argv[1]).values():
    network.setInput(cv2.imdecode(encoded, cv2.IMREAD_COLOR)[None, :, :, ::-1].copy())
    rows.append(network.forward()[0].copy())
np.save(sys.argv[2], rows)
"""


def run(*words: object, cwd: Path | None = None) -> str:
    return subprocess.check_output(list(map(str, words)), cwd=cwd, text=True)


def environment(folder: Path, packages: list[str]) -> Path:
    python = folder / "bin" / "python"
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *packages)
    return python


@torch.no_grad()
def random_model(folder: Path, name: str, faces: torch.Tensor) -> Path:
    """With the BatchNorm statistics of real faces. `ir` is saved as AdaFace saves it."""
    torch.manual_seed(0)
    network = build_backbone(name)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            module.momentum = 1.0
    network(normalize_images(faces))
    if name == "ir":
        weights = {f"model.{key}": tensor for key, tensor in network.state_dict().items()}
        torch.save({"state_dict": weights}, folder / "adaface.ckpt")
        return folder / "adaface.ckpt"
    save_model(folder, network, {"name": name})
    return folder


def check_runtimes(folder: Path, shared: Path) -> bool:
    oldest, out, lowest = environment(folder / "oldest", OLDEST), folder / "model.onnx", 1.0
    faces = sample_faces(open_images(shared / "faces/lfw_test"), 112)[::32]
    given, answer, trace = folder / "given.npz", folder / "answer.npz", lru_cache(1)(graphs._traced)
    images = normalize_images(faces[:2])
    np.savez(given, images.numpy())
    print("model, opset, batch: least cosine on", *RUNTIMES, OLDEST[0])
    for name in ("small", "edgeface", "mobilefacenet", "iresnet50", "ir", "vit_s"):
        published = shared / "models/edgeface_xxs.pt"
        model = open_model(published if name == "edgeface" else random_model(folder, name, faces))
        for opset, batch in product((13, 18), (None, 2)):
            # Tracing is slow, and the same for every target.
            with patch.object(graphs, "_traced", lambda network: copy.deepcopy(trace(network))):
                trials = export_onnx(model, out, Target(opset, batch), faces).trials
            assert len(trials) == len(RUNTIMES), "Install every runtime."
            run(oldest, "-P", trial.__file__, "onnxruntime", out, given, answer)
            found = torch.from_numpy(np.load(answer)["arr_0"]).double()
            old = torch.cosine_similarity(found, model.network(images).detach().double())
            least = [float(rows.min()) for rows in (*(each.cosines for each in trials), old)]
            lowest = min(lowest, *least)
            print(f"{name}, {opset}, {batch}:", *(f"{value:.8f}" for value in least), flush=True)
    return lowest >= 0.9999


def check_photographs(bundle: Path, python: Path, model: Path, shared: Path) -> bool:
    """Each photograph is embedded once. A few pairs show that both commands give those cosines."""
    detector = shared / "models/face_detection_yunet_2023mar.onnx"
    photos, out = sorted(shared.glob("faces/lfw_photos/*/*.jpg")), bundle.with_name("photos.npz")
    run(python, "-c", EMBED_PHOTOS, detector, out, *photos, cwd=bundle)
    theirs, threshold = np.load(out).values()
    recognizer = Recognizer(model, FaceDetector(detector))
    ours, generator = recognizer.embed(photos).numpy(), np.random.default_rng(0)
    every = np.array(list(combinations(range(len(photos)), 2)))
    same = np.array([photos[one].parent == photos[other].parent for one, other in every])
    pairs = np.concatenate([generator.permutation(every[kind])[:500] for kind in (same, ~same)])
    found, expected = (rows[pairs].prod(axis=1).sum(axis=1) for rows in (theirs, ours))
    verdicts = expected > recognizer.thresholds[0.001].cosine
    for index in (0, 1, 500, 501):
        words = [*(photos[photo] for photo in pairs[index]), "--detector", detector]
        said = json.loads(run(python, bundle / "recognizer.py", *words))
        assert abs(said["cosine"] - found[index]) < 1e-5
        assert said["same"] == (found[index] > threshold)
        said = run(sys.executable, "-m", "recognition", "compare", model, *words)
        assert abs(float(said.split()[1].rstrip(":")) - expected[index]) < 1e-4
        assert ("the same person" in said) == verdicts[index]
    agreed, gap = np.mean((found > threshold) == verdicts), np.abs(found - expected)
    print(f"Equal verdicts: {agreed:.1%}. Cosines differ by {gap.mean():.4f} on average.")
    return agreed >= 0.995 and gap.mean() <= 0.02


def check_bundle(folder: Path, shared: Path) -> bool:
    python = environment(folder / "app", ["numpy", "onnxruntime", "opencv-python-headless"])
    model, bundle, command = (
        folder / "edgeface",
        folder / "bundle",
        [sys.executable, "-m", "recognition"],
    )
    calibration = ["--calibrate", shared / "faces/lfw_train", "--overwrite"]
    run(*command, "import", shared / "models/edgeface_xxs.pt", model, *calibration)
    print(run(*command, "export", model, "--bundle", bundle, "--overwrite"))
    agrees = check_photographs(bundle, python, model, shared)

    images, pairs, same = read_bin(shared / "faces/lfw_unseen.bin")
    np.savez(folder / "faces.npz", *(np.frombuffer(image, np.uint8) for image in images))
    run(python, "-c", EMBED_WITH_OPENCV, folder / "faces.npz", folder / "rows.npy", cwd=bundle)
    cosines = np.load(folder / "rows.npy")[pairs].prod(axis=1).sum(axis=1)
    accuracy = verification_metrics(cosines, same).accuracy
    print(f"Accuracy through OpenCV alone: {accuracy:.3%}")
    return agrees and round(accuracy, 6) >= 0.995


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("folder", "shared"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("check", choices=("runtimes", "bundle"))
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    check = check_runtimes if arguments.check == "runtimes" else check_bundle
    sys.exit(not check(arguments.folder, arguments.shared))
