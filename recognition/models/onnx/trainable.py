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
from recognition.models.onnx.operators import OPERATORS
from recognition.models.onnx.plain import attributes_of
from recognition.models.onnx.proof import drawn_faces
from recognition.models.onnx.runtime import import_onnx, inner_values, load_graph

_STATE_KEY, _PORTS_KEY = "_extra_state", "recognition.ports"
_FLOATS = (1, 10, 11)  # ONNX's numbers for fp32, fp16 and fp64
_LARGEST_SETTING = 4  # Fewer numbers are a mean colour, a limit or an epsilon, and no weights.
_LAYERS = ("Conv", "Gemm", "MatMul")
_ADVICE = (
    "Give the float model that this file was made from, or teach another network with "
    "experiment=distill teacher.model=FILE."
)


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]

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
        if not (batch := self.input.batch):
            return self.values(images)[self.output].flatten(1)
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
        """By name, for an input as the graph takes it."""
        values = {name: self.weights[key] for name, key in self._keys.items()} | self._constants
        values[self.input.name] = images
        last_users = {name: node for node in self._nodes for name in node.inputs}
        for node in self._nodes:
            inputs = [_beside(values[name], images) if name else None for name in node.inputs]
            try:
                found = OPERATORS[node.operator](*inputs, **node.attributes)
            except (TypeError, ValueError, LookupError, RuntimeError) as error:
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                raise node.fault(f"cannot be trained in this form ({error!r:.200})") from error
            values |= zip(
                node.outputs, found if isinstance(found, tuple) else [found], strict=False
            )
            for name in () if keep_all else node.inputs:
                if last_users[name] is node:
                    values.pop(name, None)
        return values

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


def _beside(value: Tensor, images: Tensor) -> Tensor:
    """Shapes and single numbers stay on the CPU, where reading them makes no GPU wait."""
    return value.to(images.device) if value.dim() and value.dtype != torch.int64 else value


def _nodes_for(graph: Any, output: str) -> list[_Node]:
    """Those that the output needs, in order."""
    needed, nodes = {output}, []
    for stored in reversed(graph.graph.node):
        if stored.op_type == "Constant" or needed.isdisjoint(stored.output):
            continue
        needed.update(filter(None, stored.input))
        operator = f"{stored.domain}.{stored.op_type}".removeprefix("ai.onnx.").lstrip(".")
        node = _Node(operator, [*stored.input], [*stored.output], attributes_of(stored))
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
