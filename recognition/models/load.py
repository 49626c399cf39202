"""One way in for every kind of saved model."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recognition.backbones import Backbone, build_backbone
from recognition.errors import InputError
from recognition.models.folder import DESCRIPTION_FILE, find_model_folder, read_model_folder
from recognition.models.importers import import_weights
from recognition.models.onnx_model import OnnxModel


def load_model(path: str | os.PathLike[str]) -> Backbone:
    """A model in eval mode on the CPU: float NCHW RGB in [-1, 1] in, embeddings out.

    It has `.image_size` and `.embedding_dim`. `path` is a run's folder, a checkpoint, a model
    folder, an arcface_torch model.pt or an ONNX file. Nothing is downloaded, and no code from the
    file is run.
    """
    path = Path(path).expanduser()
    return OnnxModel(path).eval() if _is_onnx(path) else load_backbone(path)[0]


def load_backbone(path: Path) -> tuple[Backbone, dict[str, Any]]:
    """A PyTorch backbone in eval mode, and the arguments of `build_backbone` that make it."""
    spec, weights = _read(path)
    # Without storage, nothing is drawn or allocated before the shapes are known to fit.
    # timm's models compute buffers that are not saved, so they need real tensors.
    device = "cpu" if spec["name"] == "timm" else "meta"
    try:
        with torch.random.fork_rng(devices=[]), torch.device(device):
            backbone = build_backbone(**spec)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    if difference := _difference(backbone, weights):
        raise InputError(f"{path} is not a whole {spec['name']}: {difference}. Copy it again.")
    if device == "meta":
        backbone.to_empty(device="cpu")
    _copy_weights(backbone, weights)
    return backbone.eval(), spec


def load_weights(backbone: nn.Module, path: str | os.PathLike[str]) -> None:
    """Copy a saved model's weights into a backbone of the same architecture, to fine-tune it."""
    path = Path(path).expanduser()
    spec, weights = _read(path)
    if difference := _difference(backbone, weights):
        settings = "".join(
            f" backbone.{key}={value}".replace(", ", ",")
            for key, value in spec.items()
            if key not in ("name", "dropout", "drop_path", "mask_ratio")
        )
        raise InputError(
            f"{path} holds another architecture than the configured backbone: {difference}. "
            f"To start from it, set backbone={spec['name']}{settings}"
        )
    _copy_weights(backbone, weights)


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and path.is_file()


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if _is_onnx(path):
        raise InputError(
            f"{path} is an ONNX file, which can be run but not trained or exported. "
            "Give the run or the model.pt that it was made from."
        )
    if folder := find_model_folder(path):
        return read_model_folder(folder)
    if path.suffix == ".safetensors" and path.is_file():
        raise InputError(f"{path} has no {DESCRIPTION_FILE} beside it. Copy the whole folder.")
    for file in (path, path / "model.pt"):
        if file.is_file():
            return import_weights(file)
    problem = "holds no model and no checkpoint" if path.exists() else "does not exist"
    raise InputError(
        f"{path.absolute()} {problem}. A model is a run's folder, a checkpoint, a folder with "
        f"{DESCRIPTION_FILE}, an arcface_torch model.pt or an .onnx file."
    )


def _difference(backbone: nn.Module, weights: Mapping[str, Tensor]) -> str | None:
    """The first way in which the weights do not fit, in words."""
    expected = backbone.state_dict()
    for name, tensor in expected.items():
        if name not in weights:
            if not name.endswith("num_batches_tracked"):  # Converters often drop these counters.
                return f"it lacks {name}"
        elif weights[name].shape != tensor.shape:
            return f"its {name} has shape {tuple(weights[name].shape)}, not {tuple(tensor.shape)}"
    return next((f"it also has {name}" for name in weights if name not in expected), None)


def _copy_weights(backbone: nn.Module, weights: Mapping[str, Tensor]) -> None:
    no_batches = torch.tensor(0)
    backbone.load_state_dict({key: weights.get(key, no_batches) for key in backbone.state_dict()})
