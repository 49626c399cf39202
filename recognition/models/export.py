"""Writing a model for other programs: ONNX, or arcface_torch's model.pt."""

import json
import logging
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from recognition.backbones import Backbone
from recognition.errors import InputError, import_extra
from recognition.files import atomic_path
from recognition.models.description import METADATA_KEY, describe
from recognition.models.folder import plain_weights
from recognition.models.importers.arcface_torch import NETWORKS
from recognition.models.load import load_backbone
from recognition.models.onnx_model import OnnxModel, import_onnxruntime

_OPSET = 18
_CHECKED_BATCHES = (1, 3)
# An error this large, relative to the embedding's length, leaves a cosine above 0.99999.
_LARGEST_ERROR = 2e-3


def export_arcface_torch(model: Path, out: Path) -> None:
    backbone, spec = _load_finite(model)
    if spec["name"] not in NETWORKS or backbone.image_size != 112:
        raise InputError(
            f"arcface_torch has no {spec['name']} for images of {backbone.image_size} pixels: it "
            f"has {', '.join(NETWORKS)}, at 112. Use --format onnx."
        )
    state: Any = OrderedDict(plain_weights(backbone))
    # An extra key would fail a strict load; the metadata that every state dict carries does not.
    state._metadata = vars(backbone.state_dict())["_metadata"]
    state._metadata[METADATA_KEY] = {"description": json.dumps(describe(spec))}
    with atomic_path(out) as partial, partial.open("wb") as file:
        torch.save(state, file)


def export_onnx(model: Path, out: Path) -> float:
    """Write the file if onnxruntime agrees with PyTorch, and return the largest relative error."""
    if out.suffix.lower() != ".onnx":
        raise InputError(f"{out} must end in .onnx, by which this package and InsightFace know it.")
    import_onnxruntime()
    import_extra("onnxscript", "onnx")
    backbone, spec = _load_finite(model)
    with atomic_path(out) as partial:
        _write_onnx(partial, backbone, spec)
        error = _largest_error(backbone, OnnxModel(partial))
        if not error <= _LARGEST_ERROR:
            raise InputError(
                f"{out} was not written: onnxruntime's embeddings differ from PyTorch's by "
                f"{error:.2g} of their length. Try other versions of torch and onnxruntime."
            )
    return error


def _load_finite(model: Path) -> tuple[Backbone, dict[str, Any]]:
    backbone, spec = load_backbone(model)
    for name, tensor in backbone.state_dict().items():
        if not tensor.isfinite().all():
            raise InputError(
                f"{model} has diverged: {name} is not finite. Use an earlier checkpoint."
            )
    return backbone, spec


def _write_onnx(path: Path, backbone: Backbone, spec: Mapping[str, Any]) -> None:
    # A batch of 1 would be traced as a constant.
    example = torch.zeros(2, 3, backbone.image_size, backbone.image_size)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                backbone,
                (example,),
                input_names=["images"],
                output_names=["embeddings"],
                dynamic_shapes=({0: "batch"},),
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error)[:500]
        raise InputError(f"PyTorch cannot export this {spec['name']} to ONNX: {cause}") from error
    assert program is not None
    for index, node in enumerate(program.model.graph):
        # InsightFace skips normalising if early nodes have names that start with Sub and Mul.
        node.name = f"node_{index}_{node.op_type}"
        node.metadata_props.clear()  # Stack traces, with paths of the exporting machine.
    program.model.metadata_props[METADATA_KEY] = json.dumps(describe(spec))
    weight_bytes = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    if weight_bytes > 2e9:
        raise InputError(f"The weights take {weight_bytes / 1e9:.1f} GB; an ONNX file holds 2.")
    path.write_bytes(program.model_proto.SerializeToString())


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


@torch.no_grad()
def _largest_error(backbone: Backbone, exported: Backbone) -> float:
    generator = torch.Generator().manual_seed(0)
    errors = []
    for batch in _CHECKED_BATCHES:
        # Smooth, like a photograph, so that activations stay in their usual range.
        coarse = torch.rand(batch, 3, 14, 14, generator=generator) * 2 - 1
        images = functional.interpolate(coarse, backbone.image_size, mode="bilinear")
        expected = backbone(images).double()
        errors.append((exported(images) - expected).norm(dim=1) / expected.norm(dim=1))
    return float(torch.cat(errors).max())
