"""An ONNX graph that PyTorch runs and trains, and that is written back with nothing else changed.

Its state dict holds the graph beside the weights, so a checkpoint needs no other file.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from recognition.backbones import PIXEL_KEYS, Backbone, Pixels
from recognition.data import normalize_images
from recognition.errors import InputError, import_extra
from recognition.models.description import METADATA_KEY, Description, Facts
from recognition.models.onnx.model import OWN_FACTS_KEY, OWN_PIXELS_KEY, Input, OnnxModel
from recognition.models.onnx.operators import OPERATORS, TAKE_SETTINGS
from recognition.models.onnx.plain import attributes_of
from recognition.models.onnx.proof import drawn_faces
from recognition.models.onnx.runtime import import_onnx, inner_values, load_graph

_STATE_KEY, _PORTS_KEY = "_extra_state", "recognition.ports"
_FLOATS = (1, 10, 11)  # ONNX's numbers for fp32, fp16 and fp64
_LARGEST_SETTING = 4  # Fewer numbers are a mean colour, a limit or an epsilon, and no weights.
_LAYERS = ("Conv", "Gemm", "MatMul")
# A graph of these takes any batch, even if it was exported for one image.
_IMAGE_BY_IMAGE = (
    *("Conv", "Gemm", "BatchNormalization", "Flatten", "Concat", "Add", "Sub", "Mul", "Div"),
    *("Relu", "PRelu", "LeakyRelu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Identity", "Dropout"),
)
_ADVICE = (
    "Give the float model that this file was made from, or teach another network with "
    "experiment=distill teacher.model=FILE."
)


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

    def run(self, inputs: list[Any]) -> tuple[Tensor, ...]:
        try:
            found = OPERATORS[self.operator](*inputs, **self.attributes)
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise self.fault(f"cannot be trained in this form ({error!r:.200})") from error
        return found if isinstance(found, tuple) else (found,)

    def fault(self, problem: str) -> InputError:
        return InputError(f"{self.operator}, which gives {self.outputs[0]!r}, {problem}. {_ADVICE}")


class OnnxNetwork(Backbone):
    """BatchNorm, and whatever prepares the pixels, stay as they are."""

    def __init__(self, graph: Any, embedding_dim: int, image_size: int) -> None:
        super().__init__(embedding_dim, image_size)
        ports = json.loads(next(e.value for e in graph.metadata_props if e.key == _PORTS_KEY))
        self.output, self.input = ports.pop("output"), Input(**ports)
        self._nodes, self._constants = _nodes_for(graph, self.output), {}
        self.weights, self._keys = nn.ParameterDict(), dict[str, str]()
        fixed = _fixed_values(self._nodes, self.input.name)
        used = {name for node in self._nodes for name in node.inputs}
        for name, tensor in _stored_tensors(graph):
            if name not in used:
                continue
            if tensor.data_type not in _FLOATS or np.prod(tensor.dims) <= _LARGEST_SETTING:
                self._constants[name] = _as_tensor(tensor)
                continue
            key = self._keys[name] = f"{len(self._keys)}_" + re.sub(r"\W", "_", name)
            is_held = (
                tensor.raw_data or tensor.float_data or tensor.double_data or tensor.int32_data
            )
            values = _as_tensor(tensor) if is_held else torch.zeros(tuple(tensor.dims))
            self.weights[key] = nn.Parameter(values, requires_grad=name not in fixed)
            for field in ("raw_data", "float_data", "double_data", "int32_data"):
                tensor.ClearField(field)
        self._graph: bytes = graph.SerializeToString()
        self._varying = _varying_values(self._nodes, {self.input.name, *self._keys})
        self.takes_any_batch = not self.input.batch or (
            self.input.batch == 1 and all(map(self._keeps_images_apart, self._nodes))
        )
        self.has_prelu = any(node.operator == "PRelu" for node in self._nodes)
        self._last_users = {name: i for i, node in enumerate(self._nodes) for name in node.inputs}
        # By the images' shape and device: each node's inputs that follow from those alone.
        self._settled: dict[tuple[Any, ...], dict[tuple[int, int], Any]] = {}

    def _keeps_images_apart(self, node: _Node) -> bool:
        if node.operator == "Reshape":
            shape = self._constants.get(node.inputs[-1])
            return shape is not None and len(shape) in (2, 4) and int(shape[0]) in (-1, 0, 1)
        moves_batch = node.attributes.get("transA") or node.attributes.get("axis", 1) != 1
        return node.operator in _IMAGE_BY_IMAGE and not moves_batch

    @staticmethod
    def restored(spec: Mapping[str, Any], weights: Mapping[str, Tensor]) -> "OnnxNetwork":
        """Ready to load these weights."""
        if _STATE_KEY not in weights:
            raise InputError("its weights hold no ONNX graph. Copy it again.")
        graph = import_onnx().load_from_string(weights[_STATE_KEY].numpy().tobytes())
        network = OnnxNetwork(graph, spec["embedding_dim"], spec["image_size"])
        network.pixels = Pixels(**{key: spec[key] for key in PIXEL_KEYS if key in spec})
        return network

    def get_extra_state(self) -> Tensor:
        return torch.frombuffer(bytearray(self._graph), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        if state.numpy().tobytes() != self._graph:
            raise InputError("These weights belong to another ONNX graph. Check init_from.")

    def extract(self, images: Tensor) -> Tensor:
        if self.input.dtype == "uint8":
            images = images.round().clamp(0, 255)
        if self.input.channels_last:
            images = images.permute(0, 2, 3, 1)
        if self.takes_any_batch or not (batch := self.input.batch):
            return self.values(images)[self.output].reshape(len(images), -1)
        # A fixed batch is written into the graph's shapes, so each such batch must seem alone.
        filled = (
            torch.cat([images, *[images[:1]] * fill]) if (fill := -len(images) % batch) else images
        )
        outputs = torch.vmap(lambda part: self.values(part)[self.output])(
            filled.unflatten(0, (-1, batch))
        )
        return outputs.reshape(len(filled), -1)[: len(images)]

    def project(self, features: Tensor) -> Tensor:
        return features

    def values(self, images: Tensor, keep_all: bool = False) -> dict[str, Tensor]:
        """By name, for an input as the graph takes it.

        What follows from shapes alone is worked out on the host, in the first pass at each shape.
        So later passes make no GPU wait, and a compiler sees plain numbers.
        """
        values = {name: self.weights[key] for name, key in self._keys.items()} | self._constants
        values[self.input.name] = images
        key = (*images.shape, images.device.type, images.device.index)
        is_first = keep_all or key not in self._settled
        settled = {} if is_first else self._settled[key]
        for number, node in enumerate(self._nodes):
            is_varying = node.outputs[0] in self._varying
            if not (is_varying or is_first):
                continue
            inputs = []
            for place, name in enumerate(node.inputs):
                if not name or name in self._varying or not is_varying:
                    inputs.append(values[name] if name else None)
                    continue
                if is_first:
                    settled[number, place] = self._as_input(node, place, values[name], images)
                inputs.append(settled[number, place])
            for name, value in zip(node.outputs, node.run(inputs), strict=False):
                values[name] = value
            for name in node.inputs:
                if self._last_users[name] == number and not keep_all:
                    values.pop(name, None)
        if is_first:
            self._settled[key] = settled
        return values

    def _as_input(self, node: _Node, place: int, value: Tensor, images: Tensor) -> Any:
        if place == 0 or node.operator not in TAKE_SETTINGS:
            with torch.inference_mode(False):  # Training may use it later.
                return value.to(images.device, copy=True)
        setting: Any = value.tolist()
        if node.operator == "Reshape" and self.input.batch and self.takes_any_batch:
            return [len(images) if setting[0] == 1 else setting[0], *setting[1:]]
        return setting

    @property
    def can_be_described(self) -> bool:
        """A description says that its file takes this package's pixels."""
        is_usual = self.input.dtype == "float32" and not self.input.channels_last
        return is_usual and str(self.pixels) == str(Pixels())

    def write(self, path: Path, facts: Facts) -> None:
        """A file that takes the original's place in any program."""
        graph, description = self.as_graph(), Description(None, self.image_size, facts)
        if self.can_be_described:
            graph.metadata_props.add(key=METADATA_KEY, value=description.as_json())
        else:
            graph.metadata_props.add(key=OWN_PIXELS_KEY, value=json.dumps(astuple(self.pixels)))
            graph.metadata_props.add(key=OWN_FACTS_KEY, value=description.as_json())
            if facts.licence:
                graph.doc_string += f"\nLicence: {facts.licence}"
        path.write_bytes(graph.SerializeToString())

    def as_graph(self) -> Any:
        onnx = import_onnx()
        graph = onnx.load_from_string(self._graph)
        for name, tensor in _stored_tensors(graph):
            if name in self._keys:
                dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
                values = self.weights[self._keys[name]].detach().cpu().numpy()
                tensor.raw_data = values.astype(dtype).tobytes()
        kept = {entry.key: entry.value for entry in graph.metadata_props if entry.key != _PORTS_KEY}
        onnx.helper.set_model_props(graph, kept)
        return graph


def trainable_form(model: OnnxModel) -> OnnxNetwork:
    """It is refused unless it gives onnxruntime's embeddings."""
    onnx, graph = import_onnx(), load_graph(model.path)
    if graph.functions:
        graph = import_extra("onnx.inliner", "onnx").inline_local_functions(graph)
    ours = (METADATA_KEY, OWN_PIXELS_KEY, OWN_FACTS_KEY)
    kept = {entry.key: entry.value for entry in graph.metadata_props if entry.key not in ours}
    ports = json.dumps({**asdict(model.input), "output": model.output})
    onnx.helper.set_model_props(graph, kept | {_PORTS_KEY: ports})
    is_half = any(tensor.data_type == 10 for _, tensor in _stored_tensors(graph))
    network = OnnxNetwork(graph, model.embedding_dim, model.image_size)
    network.pixels, tolerance = model.pixels, 3e-2 if is_half else 2e-3
    images = normalize_images(drawn_faces(model.image_size))
    with torch.no_grad():
        if _differ(network(images), model(images), tolerance):
            raise _first_wrong_node(network, images, tolerance)
    return network.eval()


@torch.no_grad()
def _first_wrong_node(network: OnnxNetwork, images: Tensor, tolerance: float) -> InputError:
    batch = network.input.arrange(network.pixels.convert(images[:1]).numpy())
    found = network.values(torch.from_numpy(batch).float(), keep_all=True)
    names = [node.outputs[0] for node in network._nodes]
    (expected,) = inner_values(network.as_graph(), names, batch)
    for node, name, value in zip(network._nodes, names, expected, strict=True):
        if _differ(found[name], torch.from_numpy(value), tolerance):
            return node.fault("does not give in PyTorch what it gives in onnxruntime")
    return InputError(f"in PyTorch, the graph is right only for one image at a time. {_ADVICE}")


def _differ(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return True
    return not (found.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def _stored_tensors(graph: Any) -> Iterator[tuple[str, Any]]:
    yield from ((tensor.name, tensor) for tensor in graph.graph.initializer)
    for node in (node for node in graph.graph.node if node.op_type == "Constant"):
        if (entry := node.attribute[0]).name == "value":
            yield node.output[0], entry.t
        else:
            (value,) = attributes_of(node).values()
            array = np.array(value, np.float32 if "float" in entry.name else None)
            yield node.output[0], import_onnx().numpy_helper.from_array(array)


def _as_tensor(stored: Any) -> Tensor:
    tensor = torch.tensor(import_onnx().numpy_helper.to_array(stored))
    return tensor.float() if tensor.is_floating_point() else tensor


def _varying_values(nodes: list[_Node], sources: set[str]) -> set[str]:
    """Those that depend on the pixels or the weights, and not on their shapes alone."""
    varying = set(sources)
    for node in nodes:
        if node.operator != "Shape" and varying.intersection(node.inputs):
            varying.update(node.outputs)
    return varying


def _nodes_for(graph: Any, output: str) -> list[_Node]:
    """Those that the output needs, in order."""
    needed, nodes = {output}, []
    for stored in reversed(graph.graph.node):
        if stored.op_type == "Constant" or needed.isdisjoint(stored.output):
            continue
        needed.update(filter(None, stored.input))
        operator = f"{stored.domain}.{stored.op_type}".removeprefix("ai.onnx.").lstrip(".")
        attributes = {
            name: value.decode() if isinstance(value, bytes) else value
            for name, value in attributes_of(stored).items()
        }
        node = _Node(operator, [*stored.input], [*stored.output], attributes)
        if operator not in OPERATORS:
            raise node.fault("is an operator that cannot be trained")
        if operator == "Split":
            node.attributes["num_outputs"] = len(node.outputs)
        elif operator == "ConstantOfShape" and node.attributes:
            node.attributes["value"] = _as_tensor(node.attributes["value"])
        nodes.append(node)
    return nodes[::-1]


def _fixed_values(nodes: list[_Node], images: str) -> set[str]:
    """What is not to be trained, or would get no gradient."""
    raw, fixed, reached = {images}, set[str](), set(nodes[-1].outputs)
    for node in nodes:
        if node.operator not in (*_LAYERS, "Shape") and raw.intersection(node.inputs):
            raw.update(node.outputs)
            fixed.update(node.inputs)
        elif node.operator == "BatchNormalization":
            fixed.update(node.inputs[1:])
    for node in reversed(nodes):
        if node.operator == "Identity" and node.outputs[0] in fixed:
            fixed.update(node.inputs)
        if node.operator != "Shape" and reached.intersection(node.outputs):
            reached.update(node.inputs)
    return fixed | {name for node in nodes for name in node.inputs} - reached
