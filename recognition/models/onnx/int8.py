"""onnxruntime's static quantisation: int8 weights by channel, and 8-bit activations."""

import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from recognition.data import normalize_images
from recognition.errors import InputError, import_extra
from recognition.models.onnx.graphs import quietly
from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.runtime import import_onnx

_FIRST_OPSET_WITH_CHANNEL_SCALES = 13


class _Batches:
    """What onnxruntime calls a CalibrationDataReader."""

    def __init__(self, model: OnnxModel, images: Tensor) -> None:
        self._port, self._parts = model.input, iter(images.split(model.input.batch or 8))

    def get_next(self) -> dict[str, Any] | None:
        part = next(self._parts, None)
        if part is None:
            return None
        return {self._port.name: self._port.arrange(normalize_images(part).numpy())}


def quantized_graph(model: OnnxModel, images: Tensor) -> Any:
    """`images` are uint8. Each activation's range is the one that it takes on them."""
    onnx, tools = import_onnx(), import_extra("onnxruntime.quantization", "onnx")
    graph = onnx.load(model.path)
    if any(node.op_type == "DequantizeLinear" for node in graph.graph.node):
        raise InputError("This model is quantised already. Give the one that it was made from.")
    _count_no_padding(graph)
    (opset,) = {own.version for own in graph.opset_import if own.domain in ("", "ai.onnx")}
    with tempfile.TemporaryDirectory() as folder, quietly("root"):
        prepared, quantized = Path(folder, "prepared.onnx"), Path(folder, "int8.onnx")
        try:
            if opset < _FIRST_OPSET_WITH_CHANNEL_SCALES:
                graph = onnx.version_converter.convert_version(
                    graph, _FIRST_OPSET_WITH_CHANNEL_SCALES
                )
            onnx.save(graph, prepared)  # It fails on a graph that is not in a file.
            tools.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
            tools.quantize_static(
                prepared,
                quantized,
                _Batches(model, images),
                per_channel=True,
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


def _count_no_padding(graph: Any) -> None:
    """onnxruntime's int8 pooling takes a window's overhang for padding, and its fp32 does not.

    Where there is no real padding, saying not to count it makes the two agree.
    """
    for node in graph.graph.node:
        settings = {own.name: own for own in node.attribute}
        is_padded = "pads" in settings and any(settings["pads"].ints)
        is_padded |= "auto_pad" in settings and settings["auto_pad"].s.startswith(b"SAME")
        if node.op_type == "AveragePool" and "count_include_pad" in settings and not is_padded:
            settings["count_include_pad"].i = 0
