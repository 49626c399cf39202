"""Writing an opened model again: as ONNX, as arcface_torch's model.pt, or as one of our folders."""

import io
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from recognition.backbones import Backbone, Pixels
from recognition.data import normalize_images
from recognition.errors import InputError
from recognition.files import atomic_path
from recognition.models.description import METADATA_KEY, Description, Facts, Threshold
from recognition.models.folder import THRESHOLDS_FILE, plain_weights, save_model
from recognition.models.importers.families import NETWORKS
from recognition.models.load import OpenedModel
from recognition.models.onnx.costs import count_multiply_adds, count_parameters, latencies
from recognition.models.onnx.graphs import graph_of, write_graph
from recognition.models.onnx.int8 import quantized_graphs
from recognition.models.onnx.model import OnnxModel

# Measures the thresholds of the network as it is written.
Calibration: TypeAlias = Callable[[Backbone], Sequence[Threshold]]

_CHECKED_BATCHES = (1, 3)
# An error this large, relative to the embedding's length, leaves a cosine above 0.99999.
_LARGEST_ERROR = 2e-3
# Mean cosines of int8 to fp32: that which ends the search, and that which a file must reach.
_CLOSE_COSINE, _LOWEST_COSINE = 0.985, 0.97


@dataclass(frozen=True)
class OnnxExport:
    """The lists have the figure of fp32, and then that of int8 if it was asked for."""

    facts: Facts
    error: float  # of the fp32 graph, relative to the source's embeddings
    parameters: int
    multiply_adds: int
    sizes: list[int]
    milliseconds: list[float]
    int8_cosines: Tensor | None  # to fp32's embeddings


def export_folder(model: OpenedModel, out: Path, calibrate: Calibration | None = None) -> Facts:
    assert model.spec is not None
    _check_finite(model)
    facts = _facts_for(model.network, model.facts, calibrate)
    with atomic_path(out, stale=[THRESHOLDS_FILE]) as partial:
        partial.mkdir()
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
    faces: Tensor | None = None,
    calibrate: Calibration | None = None,
) -> OnnxExport:
    """The file is written only if onnxruntime's fp32 embeddings agree with the model's.

    With uint8 `faces` it is quantised, and must stay close on those.
    """
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out} must end in .onnx, by which this package and InsightFace know it.")
    _check_finite(model)
    network, facts = model.network, model.facts
    description = Description(None, network.image_size)
    if model.spec is not None:
        description = Description.of(model.spec, facts)
    elif isinstance(network, OnnxModel) and network.description:
        description = network.description
    with tempfile.TemporaryDirectory() as folder:

        def opened(graph: Any, name: str) -> OnnxModel:
            write_graph(Path(folder, name), graph, description)
            return OnnxModel(Path(folder, name))

        graph, cosines = graph_of(network), None
        forms = [opened(graph, "fp32.onnx")]
        error = _largest_error(network, forms[0])
        if not error <= _LARGEST_ERROR:
            raise InputError(
                f"{out} was not written: its embeddings differ from the model's by {error:.2g} of "
                "their length. Try other versions of torch and onnxruntime."
            )
        if faces is not None:
            # Half set the ranges, and the others show what that does to faces it has not seen.
            for graph in quantized_graphs(forms[0], faces[::2]):
                forms[1:] = [opened(graph, "int8.onnx")]
                cosines = _cosines(forms[0], forms[1], faces[len(faces) > 1 :: 2])
                if (closeness := float(cosines.mean())) >= _CLOSE_COSINE:
                    break
            if not closeness >= _LOWEST_COSINE:
                raise InputError(
                    f"{out} was not written: int8's embeddings have a mean cosine of "
                    f"{closeness:.3f} to fp32's, and under {_LOWEST_COSINE} they lose accuracy. "
                    "Check that the images are aligned faces, or leave out --int8."
                )
            facts = replace(facts, thresholds=())
        facts = _facts_for(forms[-1], facts, calibrate)
        parameters = sum(weights.numel() for weights in network.parameters())
        report = OnnxExport(
            facts,
            error,
            parameters or count_parameters(forms[0]),
            count_multiply_adds(forms[0]),
            [form.path.stat().st_size for form in forms],
            latencies(forms),
            cosines,
        )
    with atomic_path(out) as partial:
        write_graph(partial, graph, replace(description, facts=facts))
    return report


def _facts_for(network: Backbone, facts: Facts, calibrate: Calibration | None) -> Facts:
    return replace(facts, thresholds=tuple(calibrate(network))) if calibrate else facts


def _check_finite(model: OpenedModel) -> None:
    for name, tensor in model.network.state_dict().items():
        if not tensor.isfinite().all():
            raise InputError(
                f"{model.path} has diverged: {name} is not finite. Use an earlier checkpoint."
            )


def _cosines(first: Backbone, second: Backbone, images: Tensor) -> Tensor:
    parts = map(normalize_images, images.split(16))
    return torch.cat([functional.cosine_similarity(first(part), second(part)) for part in parts])


@torch.no_grad()
def _largest_error(backbone: Backbone, exported: Backbone) -> float:
    generator = torch.Generator().manual_seed(0)
    errors = []
    for batch in _CHECKED_BATCHES:
        # Smooth, like a photograph, so that activations stay in their usual range.
        coarse = torch.rand(batch, 3, 14, 14, generator=generator) * 255
        levels = functional.interpolate(coarse, backbone.image_size, mode="bilinear").round()
        images = normalize_images(levels)
        expected = backbone(images).double()
        errors.append((exported(images) - expected).norm(dim=1) / expected.norm(dim=1))
    return float(torch.cat(errors).max())
