"""An ONNX file behind the interface of a backbone. Its ports are found from the graph itself."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recognition.backbones import Backbone, Pixels
from recognition.errors import InputError
from recognition.models.description import METADATA_KEY, Facts, parse_description
from recognition.models.onnx.runtime import import_onnx, inner_values, load_graph, open_session
from recognition.models.pixels import LEVELS, SHARES

# A file that we trained keeps its original's input. These hold its pixels, and its description.
OWN_PIXELS_KEY, OWN_FACTS_KEY = "recognition.pixels", "recognition.facts"
_DTYPES = {"float": "float32", "float16": "float16", "double": "float64", "uint8": "uint8"}
_SHORTEST_EMBEDDING = 16
# 68, 98 and 106 points in a plane, MediaPipe's meshes, and InsightFace's 1k3d68.
_LANDMARK_LENGTHS = (136, 196, 212, 1404, 1434, 3309)
# What a graph may do to its images before the network proper begins.
_PREPARING = {
    *("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization", "Cast", "CastLike", "Identity"),
    *("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather", "Slice", "Split", "Concat"),
    *("Pad", "Resize"),
}


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    channels_last: bool
    size: int | None  # None if any will do
    batch: int | None

    def arrange(self, images: np.ndarray) -> np.ndarray:
        """NCHW values as the graph takes them, with blank images to fill a fixed batch."""
        batch = np.zeros((self.batch or len(images), *images.shape[1:]), self.dtype)
        batch[: len(images)] = images.round().clip(0, 255) if self.dtype == "uint8" else images
        return np.ascontiguousarray(batch.transpose(0, 2, 3, 1)) if self.channels_last else batch


def find_input(path: Path, ports: list[Any]) -> Input:
    if len(ports) == 1 and len(ports[0].shape) == 4:
        batch, *shape = (
            length if isinstance(length, int) and length > 0 else None for length in ports[0].shape
        )
        channels_last = shape[0] != 3
        channels = shape.pop(-1 if channels_last else 0)
        dtype = _DTYPES.get(ports[0].type.removeprefix("tensor(").removesuffix(")"))
        if dtype and channels == 3 and shape[0] == shape[1]:
            return Input(ports[0].name, dtype, channels_last, shape[0], batch)
    raise InputError(
        f"{path} takes {', '.join(f'{port.type} {port.shape}' for port in ports[:4])}, and only "
        "models of one square colour image can be run: (batch, 3, size, size) or (batch, size, "
        "size, 3). If it is a face model, export it with a crop or a conversion in front."
    )


def find_embedding(path: Path, outputs: dict[str, Any], batch: int) -> str:
    """The name of the output that has one vector for each image."""
    vectors = {
        name: value.reshape(batch, -1).astype(np.float64)
        for name, value in outputs.items()
        if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.shape[:1] == (batch,)
        if sum(length > 1 for length in value.shape[1:]) == 1
    }
    for word in ("embed", "feat"):
        vectors = {
            name: vector for name, vector in vectors.items() if word in name.lower()
        } or vectors
    # An embedding often comes twice: as it is, and with length 1.
    if vectors and all(
        are_parallel(vector, next(iter(vectors.values()))) for vector in vectors.values()
    ):
        return next(iter(vectors))
    shapes = ", ".join(f"{name!r} {getattr(value, 'shape', '')}" for name, value in outputs.items())
    if vectors:
        raise InputError(
            f"Several outputs of {path} could be the embedding: {shapes[:300]}. Export it again "
            "with that output alone, or with the name 'embedding' for it."
        )
    raise InputError(
        f"{path} is not a face embedding model: for {batch} image(s) it gives {shapes[:300]}, "
        "and not one vector for each."
    )


def check_embedding(path: Path, vector: np.ndarray) -> None:
    """The other files of a face pack give a vector for each image too."""
    kinds = {
        "too few for an embedding": vector.size < _SHORTEST_EMBEDDING,
        "as a model of landmarks does, and no embedding": vector.size in _LANDMARK_LENGTHS,
        "which are probabilities, and no embedding": vector.min() >= 0
        and abs(vector.sum(dtype=float) - 1) < 1e-3,
    }
    if kind := next((words for words, applies in kinds.items() if applies), None):
        raise InputError(
            f"{path} gives {vector.size} numbers for a face, {kind}. Give the model that "
            "recognises faces: in a pack, that is usually the largest file."
        )


def are_parallel(first: np.ndarray, second: np.ndarray) -> bool:
    lengths = np.linalg.norm(first[0]) * np.linalg.norm(second[0])
    return first.shape == second.shape and not first[0] @ second[0] < 0.9999 * lengths


def guess_pixels(path: Path, port: Input, size: int) -> Pixels:
    """From what the graph does to 0 and 1 before its first layer. Nodes' names mean nothing."""
    if port.dtype == "uint8":
        return LEVELS
    onnx = import_onnx()
    prepared = _prepared_images(onnx.load(path, load_external_data=False).graph, port.name)
    if prepared == port.name:
        return Pixels()
    probes = [port.arrange(np.full((port.batch or 1, 3, size, size), value)) for value in (0, 1)]
    (of_zero,), (of_one,) = inner_values(load_graph(path), [prepared], *probes)
    slopes = of_one.astype(np.float64) - of_zero
    moved = slopes != 0  # Padding does not move.
    if not moved.any():
        return Pixels()
    slope, centre = np.median(np.abs(slopes[moved])), np.median(-of_zero[moved] / slopes[moved])
    if centre > 10 or slope < 0.05:
        return LEVELS
    return SHARES if 0.35 < centre < 0.65 else Pixels()


def _recorded_pixels(path: Path, text: str) -> Pixels:
    with suppress(ValueError, TypeError):
        order, mean, std = json.loads(text)
        pixels = Pixels(order, tuple(map(float, mean)), tuple(map(float, std)))
        if order in ("RGB", "BGR") and len(mean) == len(std) == 3 and min(pixels.std) > 0:
            return pixels
    raise InputError(f"{path}: its metadata {OWN_PIXELS_KEY} is damaged. Export it again.")


def _prepared_images(graph: Any, images: str) -> str:
    """The name of the value that the first layer takes."""
    derived = {images}
    for node in graph.node:
        taken = [name for name in node.input if name in derived]
        if not taken or node.op_type in ("Shape", "Size"):
            continue
        if node.op_type not in _PREPARING:
            return taken[0]
        if node.op_type != "CastLike" or node.input[0] in derived:
            derived.update(node.output)
    return images


class OnnxModel(Backbone):
    """For inference only. It follows its input to a GPU where onnxruntime has CUDA.

    `pixels` has those fields of `Pixels` that are not to be guessed.
    """

    has_guessed_pixels = False

    def __init__(self, path: Path, pixels: Mapping[str, Any] | None = None) -> None:
        session = open_session(path)
        port = find_input(path, session.get_inputs())
        metadata = session.get_modelmeta().custom_metadata_map
        text = metadata.get(METADATA_KEY)
        description = None if text is None else parse_description(text, path)
        super().__init__(0, port.size or (description.image_size if description else 112))
        self.path, self.input, self.description = path, port, description
        self.facts = description.facts if description else Facts(pixels_are_assumed=True)
        self._sessions = {torch.device("cpu"): session}
        if description and pixels:
            raise InputError(
                f"{path} was written by this package, and has its preprocessing in its graph. "
                "To change that, import the file that it was made from."
            )

        shape = (1, 3, self.image_size, self.image_size)
        trial = port.arrange(np.random.default_rng(0).random(shape))
        names = [output.name for output in session.get_outputs()]
        outputs = dict(zip(names, self._run(session, names, trial), strict=True))
        self.output = find_embedding(path, outputs, len(trial))
        self.embedding_dim = outputs[self.output][0].size
        if description is None:
            check_embedding(path, outputs[self.output][0])
            if not (port.batch or self._takes_batches(trial, outputs[self.output])):
                self.input = replace(port, batch=1)
            if OWN_PIXELS_KEY in metadata and not pixels:
                self.pixels = _recorded_pixels(path, metadata[OWN_PIXELS_KEY])
                self.facts = parse_description(metadata.get(OWN_FACTS_KEY, ""), path).facts
            else:
                self.pixels = replace(guess_pixels(path, port, self.image_size), **(pixels or {}))
                self.has_guessed_pixels = not pixels
        elif description.is_bundled:
            self.pixels = LEVELS

    def _takes_batches(self, image: np.ndarray, expected: np.ndarray) -> bool:
        """A graph that was traced on one image may claim any batch, and hold a 1 inside."""
        batch = np.concatenate([image, np.zeros_like(image)])
        with suppress(InputError):
            (found,) = self._run(self._sessions[torch.device("cpu")], [self.output], batch)
            rows = (
                output.reshape(len(output), -1)[:1].astype(float) for output in (found, expected)
            )
            return len(found) == 2 and are_parallel(*rows)
        return False

    def forward(self, images: Tensor) -> Tensor:
        if images.device not in self._sessions:
            self._sessions[images.device] = open_session(self.path, images.device)
        values = self.pixels.convert(images.detach().float()).cpu()
        embeddings = []
        for part in values.split(self.input.batch or len(images)):
            batch = self.input.arrange(part.numpy())
            (output,) = self._run(self._sessions[images.device], [self.output], batch)
            if output.shape[:1] != batch.shape[:1] or output[0].size != self.embedding_dim:
                raise InputError(
                    f"{self.path} gives an output of shape {output.shape} for {len(batch)} images, "
                    "not one embedding each. Give a face embedding model."
                )
            embeddings.append(output.reshape(len(batch), -1)[: len(part)])
        return torch.from_numpy(np.concatenate(embeddings)).to(images.device, torch.float32)

    def _run(self, session: Any, outputs: list[str], batch: np.ndarray) -> list[Any]:
        try:
            return session.run(outputs, {self.input.name: batch})
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise InputError(
                f"onnxruntime cannot run {self.path} on a batch of shape {batch.shape}: {error}"
            ) from error
