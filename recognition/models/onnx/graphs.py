"""Graphs that take float NCHW RGB in [-1, 1], and give the embeddings alone."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recognition.backbones import Backbone
from recognition.errors import InputError, import_extra
from recognition.models.description import METADATA_KEY, Description
from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.runtime import import_onnx, load_graph

_OPSET = 18


def graph_of(network: Backbone) -> Any:
    return _with_our_ports(network) if isinstance(network, OnnxModel) else _traced(network)


def write_graph(path: Path, model: Any, description: Description) -> None:
    for index, node in enumerate(model.graph.node):
        # InsightFace skips normalising if early nodes have names that start with Sub and Mul.
        node.name = f"node_{index}_{node.op_type}"
        del node.metadata_props[:]  # Stack traces, with paths of the exporting machine.
    others = {entry.key: entry.value for entry in model.metadata_props}
    import_onnx().helper.set_model_props(model, others | {METADATA_KEY: description.as_json()})
    path.write_bytes(model.SerializeToString())


@contextmanager
def quietly(logger_name: str) -> Iterator[None]:
    logger = logging.getLogger(logger_name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _traced(backbone: Backbone) -> Any:
    import_extra("onnxscript", "onnx")
    weight_bytes = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    if weight_bytes > 2e9:
        raise InputError(f"The weights take {weight_bytes / 1e9:.1f} GB; an ONNX file holds 2.")
    # A batch of 1 would be traced as a constant.
    example = torch.zeros(2, 3, backbone.image_size, backbone.image_size)
    try:
        with quietly("torch.onnx"):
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
        raise InputError(f"PyTorch cannot export this backbone to ONNX: {cause}") from error
    assert program is not None
    return program.model_proto


def _with_our_ports(network: OnnxModel) -> Any:
    """A foreign graph, between the steps that `OnnxModel` takes before and after it."""
    onnx, port, pixels = import_onnx(), network.input, network.pixels
    model = load_graph(network.path)
    if network.description is not None:
        return model
    graph = onnx.compose.add_prefix_graph(model.graph, "source/", inplace=True)
    first = _Chain(graph, "images")
    if pixels.is_rescaled:
        # Casting to whole levels cuts off the fraction, so a half makes it round.
        shifts = np.add(pixels.shifts, 0.5 * (port.dtype == "uint8"))
        for operator, values in (("Mul", pixels.scales), ("Add", shifts)):
            first.add(operator, np.array(values, np.float32).reshape(1, 3, 1, 1))
    if pixels.color_order == "BGR":
        first.add("Gather", np.array([2, 1, 0]), axis=1)
    if port.channels_last:
        first.add("Transpose", perm=[0, 2, 3, 1])
    dtype = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
    first.add("Cast", to=dtype).output[0] = f"source/{port.name}"
    last = _Chain(graph, f"source/{network.output}")
    last.add("Flatten")
    last.add("Cast", to=onnx.TensorProto.FLOAT).output[0] = "embeddings"

    nodes = [*first.nodes, *graph.node, *last.nodes]
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(nodes)
    batch, size = port.batch or "batch", network.image_size
    for ports, name, shape in (
        (graph.input, "images", (batch, 3, size, size)),
        (graph.output, "embeddings", (batch, network.embedding_dim)),
    ):
        ports.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
    model.ir_version = max(4, model.ir_version)  # Before that, each weight had to be an input too.
    return model


class _Chain:
    """Nodes that each take the one before. Their constants go into `graph`."""

    def __init__(self, graph: Any, start: str) -> None:
        self._graph, self._start = graph, start
        self.nodes: list[Any] = []

    def add(self, operator: str, constant: np.ndarray | None = None, **attributes: Any) -> Any:
        onnx, name = import_onnx(), f"{self._start}:{len(self.nodes)}"
        inputs = [self.nodes[-1].output[0] if self.nodes else self._start]
        if constant is not None:
            inputs.append(f"{name}:constant")
            self._graph.initializer.append(onnx.numpy_helper.from_array(constant, inputs[1]))
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], **attributes))
        return self.nodes[-1]
