"""Whether each installed runtime gets a model's embeddings from its file."""

import signal
import subprocess
import sys
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from recognition.backbones import Backbone
from recognition.data import ALIGNMENT_TEMPLATE, normalize_images
from recognition.data.images import resize, to_tensor
from recognition.errors import InputError
from recognition.models.onnx.model import OnnxModel

RUNTIMES = {"onnxruntime": "onnxruntime", "opencv": "cv2", "openvino": "openvino"}  # and modules


class Trial(NamedTuple):
    runtime: str
    version: str
    weights: str
    megabytes: float
    cosines: Tensor  # to the source's embeddings
    milliseconds: float  # for a face

    def cells(self) -> list[str]:
        kind = [f"{self.runtime} {self.version}", self.weights, f"{self.megabytes:.2f}"]
        cosines = [f"{self.cosines.mean():.6f}", f"{self.cosines.min():.6f}"]
        return [*kind, *cosines, f"{self.milliseconds:.2f}"]


def drawn_faces(size: int) -> Tensor:
    """uint8. They are coloured and lopsided, so that a wrong colour order or layout shows."""
    faces = []
    for generator in map(np.random.default_rng, range(3)):
        face = resize(Image.fromarray(generator.integers(256, size=(6, 6, 3), dtype=np.uint8)), 112)
        for point in ALIGNMENT_TEMPLATE.tolist():
            ImageDraw.Draw(face).circle(point, generator.uniform(3, 7), (70, 30, 20))
        faces.append(to_tensor(resize(face, size)))
    return torch.stack(faces)


@torch.no_grad()
def prove(
    written: OnnxModel, source: Backbone, faces: Tensor, weights: str, skipped: Collection[str]
) -> Iterator[Trial]:
    """It raises an InputError if a runtime fails, or disagrees with `source` on uint8 `faces`."""
    # Rounding to int8 moves each face by chance, so that is judged by the mean of many.
    most, lowest, judge = (64, 0.97, torch.mean) if weights == "int8" else (8, 0.9999, torch.min)
    count, batch = min(most, len(faces)), written.input.batch
    count += -count % batch if batch else 1  # A free batch ends with one face alone.
    images = normalize_images(faces[torch.arange(count) * len(faces) // count])
    parts = images.split(batch or count - 1)
    expected = torch.cat([source(part) for part in parts])
    if written.description and written.description.is_bundled:
        expected += torch.cat([source(part.flip(3)) for part in parts])
    given, answer = written.path.with_name("given.npz"), written.path.with_name("answer.npz")
    np.savez(
        given, *(written.input.arrange(written.pixels.convert(part).numpy()) for part in parts)
    )
    for runtime in (name for name in RUNTIMES if name not in skipped and find_spec(RUNTIMES[name])):
        program = [sys.executable, "-P", str(Path(__file__).with_name("trial.py")), runtime]
        ended = subprocess.run(
            [*program, written.path, written.output, given, answer], capture_output=True
        )
        if status := ended.returncode:
            said = " ".join(ended.stderr.decode(errors="replace").split())[-300:]
            raise _fault(runtime, weights, signal.strsignal(-status) if status < 0 else said)
        found, version, milliseconds = np.load(answer).values()
        if found.shape != expected.shape:
            raise _fault(runtime, weights, f"its output has shape {found.shape}")
        cosines = torch.cosine_similarity(torch.from_numpy(found).double(), expected.double())
        if not judge(cosines) >= lowest:
            raise _fault(runtime, weights, f"its cosine to the model is only {judge(cosines):.5f}")
        megabytes = written.path.stat().st_size / 1e6
        yield Trial(runtime, str(version), weights, megabytes, cosines, float(milliseconds))


def _fault(runtime: str, weights: str, problem: str | None) -> InputError:
    advice = "Try --batch 1 or another --opset." if weights == "fp32" else f"Leave out --{weights}."
    if runtime != "onnxruntime":
        advice += f" If the file will never run there, give --skip-runtime {runtime}."
    return InputError(f"{runtime} fails on the graph: {problem}. {advice}")
