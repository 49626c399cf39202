"""Writing an opened model again: as ONNX, as arcface_torch's model.pt, or as one of our folders."""

import io
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from recognition.backbones import Backbone, Pixels
from recognition.data import normalize_images
from recognition.errors import InputError, about
from recognition.files import atomic_path
from recognition.models.description import METADATA_KEY, Description, Facts, Threshold
from recognition.models.folder import plain_weights, save_model
from recognition.models.importers.families import NETWORKS
from recognition.models.load import OpenedModel
from recognition.models.onnx.costs import count_costs
from recognition.models.onnx.graphs import plain_graph, take_pixels, write_graph
from recognition.models.onnx.int8 import quantized
from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.plain import fold_constants, halve_weights, set_batch
from recognition.models.onnx.proof import Trial, drawn_faces, prove
from recognition.models.onnx.trainable import OnnxNetwork
from recognition.outputs import replacing_folder

# Measures the thresholds of the network as it is written.
Calibration: TypeAlias = Callable[[Backbone], Sequence[Threshold]]

# An error this large, relative to the embedding's length, leaves a cosine above 0.99999.
_LARGEST_ERROR = 2e-3


@dataclass(frozen=True)
class Target:
    opset: int | None = None
    batch: int | None = None
    weights: str = "fp32"  # or fp16, or int8
    is_bundled: bool = False
    skipped_runtimes: Collection[str] = ()


@dataclass(frozen=True)
class OnnxExport:
    facts: Facts
    parameters: int
    multiply_adds: int
    trials: list[Trial]  # For int8, those of fp32 come first.
    spared_layers: int  # that int8 has left in fp32
    keeps_its_ports: bool = False  # those of the ONNX file that it was trained from


def export_folder(model: OpenedModel, out: Path, calibrate: Calibration | None = None) -> Facts:
    assert model.spec is not None
    _check_finite(model)
    facts = _facts_for(model.network, model.facts, calibrate)
    with replacing_folder(out, "import") as partial:
        save_model(partial, model.network, model.spec, facts)
    return facts


def export_arcface_torch(
    model: OpenedModel, out: Path, calibrate: Calibration | None = None
) -> Facts:
    backbone, spec = model.network, model.spec or {"name": "ONNX network"}
    if spec["name"] not in NETWORKS or backbone.image_size != 112:
        raise InputError(
            f"arcface_torch has no {spec['name']} for images of {backbone.image_size} pixels: it "
            f"has {', '.join(NETWORKS)}, at 112. Use --format onnx."
        )
    if str(backbone.pixels) != str(Pixels()):
        raise InputError(
            f"{model.path} takes {backbone.pixels}, and arcface_torch would give it {Pixels()}. "
            "Use --format onnx."
        )
    _check_finite(model)
    facts = _facts_for(backbone, model.facts, calibrate)
    state: Any = OrderedDict(plain_weights(backbone))
    # An extra key would fail a strict load; the metadata that every state dict carries does not.
    state._metadata = vars(backbone.state_dict())["_metadata"]
    state._metadata[METADATA_KEY] = {"description": Description.of(spec, facts).as_json()}
    torch.save(state, saved := io.BytesIO())  # It would hide a full disk in an error of its own.
    with atomic_path(out) as partial:
        partial.write_bytes(saved.getbuffer())
    return facts


def export_onnx(
    model: OpenedModel,
    out: Path,
    target: Target,
    faces: Tensor | None = None,
    calibrate: Calibration | None = None,
) -> OnnxExport:
    """It is written only if each runtime gives the model's embeddings. int8 needs uint8 `faces`."""
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out} must end in .onnx, by which this package and InsightFace know it.")
    _check_finite(model)
    if isinstance(model.network, OnnxNetwork):
        return _export_trained_graph(model, out, target, faces, calibrate)
    network, facts, size = model.network, model.facts, model.network.image_size
    stored: Any = Description.of(model.spec, facts) if model.spec else network.description
    description = Description(stored and stored.spec, size, is_bundled=target.is_bundled)
    faces = drawn_faces(size) if faces is None else faces
    with tempfile.TemporaryDirectory() as folder, about("Nothing was written"):
        lowest_opset = 13 if target.is_bundled or target.weights == "int8" else 1
        graph = plain_graph(network, target.opset, lowest_opset)
        measured = plain = _checked(Path(folder, "plain.onnx"), graph, network, target)
        numbers, multiply_adds = count_costs(plain)
        forms, spared = {target.weights: graph}, 0
        if target.weights == "int8":
            # Half of the faces set the ranges. The others show what that does to new ones.
            rounded, spared = quantized(plain, faces[::2])
            forms, faces = {"fp32": graph, "int8": rounded}, faces[len(faces) > 1 :: 2]
            measured = _written(Path(folder, "int8.onnx"), rounded, Description(None, size))
            facts = replace(facts, thresholds=())
        trials: list[Trial] = []
        for weights, graph in forms.items():
            _finish(graph, plain, target)
            written = _written(Path(folder, "final.onnx"), graph, description)
            trials += prove(written, network, faces, weights, target.skipped_runtimes)
        facts = _facts_for(measured, facts, calibrate)
    parameters = sum(map(torch.numel, network.parameters())) or numbers
    if target.is_bundled:
        multiply_adds *= 2
        facts = replace(facts, thresholds=tuple(row for row in facts.thresholds if row.mirror))
    with atomic_path(out) as partial:
        write_graph(partial, graph, replace(description, facts=facts))
    return OnnxExport(facts, parameters, multiply_adds, trials, spared)


def _export_trained_graph(
    model: OpenedModel,
    out: Path,
    target: Target,
    faces: Tensor | None,
    calibrate: Calibration | None,
) -> OnnxExport:
    """In the form of the file that it was trained from, unless `target` asks for another."""
    network = model.network
    assert isinstance(network, OnnxNetwork)
    with tempfile.TemporaryDirectory() as folder:
        with about("Nothing was written"):
            network.write(path := Path(folder, "trained.onnx"), model.facts)
            written = OnnxModel(path)
        if replace(target, skipped_runtimes=()) != Target():
            reopened = replace(model, network=written, spec=None)
            return export_onnx(reopened, out, target, faces, calibrate)
        with about("Nothing was written"):
            if not _agree(written, network):
                raise InputError(
                    "onnxruntime does not give the trained model's embeddings. Update it."
                )
            faces = drawn_faces(network.image_size) if faces is None else faces
            trials = list(prove(written, network, faces, target.weights, target.skipped_runtimes))
            facts, costs = _facts_for(written, model.facts, calibrate), count_costs(written)
    with atomic_path(out) as partial:
        network.write(partial, facts)
    return OnnxExport(facts, *costs, trials, spared_layers=0, keeps_its_ports=True)


@torch.no_grad()
def _agree(written: OnnxModel, network: Backbone) -> bool:
    images = normalize_images(drawn_faces(network.image_size))
    expected = network(images).double()
    found = torch.cat([written(part) for part in images.tensor_split([1])])
    return bool(((found - expected).norm(dim=1) <= _LARGEST_ERROR * expected.norm(dim=1)).all())


def _checked(path: Path, graph: Any, network: Backbone, target: Target) -> OnnxModel:
    """With a free batch. An ONNX file keeps a fixed one if it must, unless another is needed."""
    fixed = network.input.batch if isinstance(network, OnnxModel) else None
    may_stay = fixed and not target.is_bundled and target.batch in (None, fixed)
    for batch in (None, fixed) if may_stay else (None,):
        set_batch(graph, batch)
        with suppress(InputError):
            written = _written(path, graph, Description(None, network.image_size))
            if _agree(written, network):
                return written
    advice = f"It may only work on batches of {fixed}: leave out --batch and --bundle."
    raise InputError(
        "the graph does not give the model's embeddings. "
        + (advice if fixed else "Try another --opset, or other versions of torch and onnxruntime.")
    )


def _finish(graph: Any, plain: OnnxModel, target: Target) -> None:
    if target.batch:
        set_batch(graph, target.batch * (2 if target.is_bundled else 1))  # With the mirror images.
        fold_constants(graph, plain.image_size)
    if target.is_bundled:
        take_pixels(graph, target.batch, plain.image_size, plain.embedding_dim)
    if target.weights == "fp16":
        halve_weights(graph)


def _written(path: Path, graph: Any, description: Description) -> OnnxModel:
    write_graph(path, graph, description)
    return OnnxModel(path)


def _facts_for(network: Backbone, facts: Facts, calibrate: Calibration | None) -> Facts:
    return replace(facts, thresholds=tuple(calibrate(network))) if calibrate else facts


def _check_finite(model: OpenedModel) -> None:
    for name, tensor in model.network.state_dict().items():
        if not tensor.isfinite().all():
            raise InputError(
                f"{model.path} has diverged: {name} is not finite. Use an earlier checkpoint."
            )
