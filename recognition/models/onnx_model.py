"""An ONNX file behind the interface of a backbone, run by onnxruntime."""

import os
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recognition.backbones import Backbone
from recognition.errors import InputError, import_extra
from recognition.models.description import METADATA_KEY, parse_description

_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxModel(Backbone):
    """For inference only. It follows its input to a GPU where onnxruntime has CUDA."""

    def __init__(self, path: Path) -> None:
        session = _open_session(path, torch.device("cpu"))
        inputs, outputs = session.get_inputs(), session.get_outputs()
        if not _is_embedding_network(inputs, outputs):
            found = [f"{port.type} {port.shape}" for port in (*inputs, *outputs[:3])]
            raise InputError(
                f"{path} is not a face embedding model: it must take one float input of shape "
                f"(batch, 3, size, size) and give one output, but has {', '.join(found)}."
            )
        batch, _, size, _ = inputs[0].shape
        super().__init__(embedding_dim=0, image_size=size if _is_fixed(size) else 112)
        self._path = path
        self._sessions = {torch.device("cpu"): session}
        self._input = inputs[0].name
        self._dtype = _INPUT_TYPES[inputs[0].type]
        self._fixed_batch = batch if _is_fixed(batch) else None
        description = session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        if description is not None:
            parse_description(description, path)
        self._takes_pixels = description is None and _normalises_its_input(path)
        self.embedding_dim = self(torch.zeros(1, 3, self.image_size, self.image_size)).shape[1]

    def forward(self, images: Tensor) -> Tensor:
        if images.device not in self._sessions:
            self._sessions[images.device] = _open_session(self._path, images.device)
        values = images * 127.5 + 127.5 if self._takes_pixels else images
        parts = values.detach().cpu().split(self._fixed_batch or len(images))
        embeddings = [self._run(self._sessions[images.device], part.numpy()) for part in parts]
        return torch.from_numpy(np.concatenate(embeddings)).to(images.device, torch.float32)

    def _run(self, session: Any, images: np.ndarray) -> np.ndarray:
        batch = np.zeros((self._fixed_batch or len(images), *images.shape[1:]), self._dtype)
        batch[: len(images)] = images
        try:
            output = session.run(None, {self._input: batch})[0]
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise InputError(
                f"onnxruntime cannot run {self._path} on a batch of shape {batch.shape}: {error}"
            ) from error
        if output.shape[:1] != batch.shape[:1] or output.size != len(batch) * output.shape[1]:
            raise InputError(
                f"{self._path} gives an output of shape {output.shape} for {len(batch)} images, "
                "not one embedding each. Give a face embedding model."
            )
        return output.reshape(len(batch), -1)[: len(images)]


def _is_fixed(dimension: int | str | None) -> bool:
    return isinstance(dimension, int) and dimension > 0


def _is_embedding_network(inputs: list[Any], outputs: list[Any]) -> bool:
    if len(inputs) != 1 or len(outputs) != 1 or len(inputs[0].shape) != 4:
        return False
    _, channels, height, width = inputs[0].shape
    is_square = height == width or not (_is_fixed(height) or _is_fixed(width))
    is_float = inputs[0].type in _INPUT_TYPES
    return channels == 3 and is_square and is_float and len(outputs[0].shape) != 1


def import_onnxruntime() -> ModuleType:
    """onnxruntime, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    return runtime


def _open_session(path: Path, device: torch.device) -> Any:
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Its errors reach the user as exceptions.
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index}))
    try:
        return runtime.InferenceSession(str(path), options, providers=providers)
    except Exception as error:
        raise InputError(
            f"onnxruntime cannot open {path}: {error}\nCopy or export the file again."
        ) from error


def _normalises_its_input(path: Path) -> bool:
    """InsightFace's sign of a model from MXNet: its first nodes subtract and multiply."""
    graph = import_extra("onnx", "onnx").load(str(path), load_external_data=False).graph
    names = [node.name for node in graph.node[:8]]
    return all(
        any(name.startswith(prefixes) for name in names)
        for prefixes in (("Sub", "_minus"), ("Mul", "_mul"))
    )
