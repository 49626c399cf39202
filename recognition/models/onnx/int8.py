"""onnxruntime's static quantisation: the convolutions and products, with weights by channel.

Norms, activation functions and sums stay in fp32, as a face model bears no rounding there.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recognition.data import ImageSet, normalize_images
from recognition.errors import InputError, import_extra
from recognition.models.onnx.graphs import quietly
from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.runtime import import_onnx

_FIRST_OPSET_WITH_CHANNEL_SCALES = 13
_SAMPLED_FACES = 512
_PRODUCTS = ["Conv", "Gemm", "MatMul"]


class _Batches:
    """What onnxruntime calls a CalibrationDataReader."""

    def __init__(self, model: OnnxModel, images: Tensor) -> None:
        self._port, self._parts = model.input, iter(images.split(model.input.batch or 8))

    def get_next(self) -> dict[str, Any] | None:
        part = next(self._parts, None)
        if part is None:
            return None
        return {self._port.name: self._port.arrange(normalize_images(part).numpy())}


def sample_faces(images: ImageSet, size: int, if_larger: str | None = None) -> Tensor:
    indices = np.linspace(0, len(images) - 1, min(len(images), _SAMPLED_FACES)).astype(np.int64)
    return torch.stack([images.image(index, size, if_larger) for index in indices.tolist()])


def quantized_graphs(model: OnnxModel, images: Tensor) -> Iterator[Any]:
    """Ever more of the graph stays in fp32: first the layers' outputs, then depthwise layers too.

    `images` are uint8. Each activation's range is the one that it takes on them.
    """
    for rounds_outputs, rounds_depthwise in ((True, True), (False, True), (False, False)):
        yield _quantized(model, images, rounds_outputs, rounds_depthwise)


def _quantized(
    model: OnnxModel, images: Tensor, rounds_outputs: bool, rounds_depthwise: bool
) -> Any:
    onnx, tools = import_onnx(), import_extra("onnxruntime.quantization", "onnx")
    graph = onnx.load(model.path)
    if any(node.op_type == "DequantizeLinear" for node in graph.graph.node):
        raise InputError("This model is quantised already. Give the one that it was made from.")
    (opset,) = {opset.version for opset in graph.opset_import if opset.domain in ("", "ai.onnx")}
    with tempfile.TemporaryDirectory() as folder, quietly("root"):
        prepared, quantized = Path(folder, "prepared.onnx"), Path(folder, "int8.onnx")
        try:
            if opset < _FIRST_OPSET_WITH_CHANNEL_SCALES:
                graph = onnx.version_converter.convert_version(
                    graph, _FIRST_OPSET_WITH_CHANNEL_SCALES
                )
            onnx.save(graph, prepared)  # It fails on a graph that is not in a file.
            tools.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
            grouped = [
                node.name
                for node in onnx.load(prepared).graph.node
                if any(setting.name == "group" and setting.i > 1 for setting in node.attribute)
            ]
            tools.quantize_static(
                prepared,
                quantized,
                _Batches(model, images),
                op_types_to_quantize=_PRODUCTS,
                nodes_to_exclude=[] if rounds_depthwise else grouped,
                extra_options={
                    "OpTypesToExcludeOutputQuantization": [] if rounds_outputs else _PRODUCTS
                },
                per_channel=True,
                # With 8-bit weights, sums of products saturate on x86 CPUs without VNNI.
                reduce_range=True,
                activation_type=tools.QuantType.QUInt8,
                weight_type=tools.QuantType.QInt8,
            )
        except OSError:
            raise
        except Exception as error:  # Its errors have no base class of their own.
            raise InputError(
                f"onnxruntime cannot quantise this model: {str(error)[:500]}\nLeave out --int8."
            ) from error
        return onnx.load(quantized)
