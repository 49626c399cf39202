"""Static quantisation of the convolutions and products that bear it, with weights by channel.

Norms, activation functions and sums stay in fp32, as a face model bears no rounding there.
"""

from bisect import bisect_left
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recognition.data import ImageSet, normalize_images
from recognition.errors import InputError
from recognition.models.onnx.costs import PRODUCTS
from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.plain import Editor, attributes_of, prune
from recognition.models.onnx.runtime import inner_values, load_graph

_SAMPLED_FACES, _RANKING_FACES = 512, 16
_CLOSE_COSINE = 0.99  # the mean, to fp32's embeddings
# With 8-bit weights, sums of products saturate on x86 CPUs without VNNI.
_LARGEST_WEIGHT = 63
_EXTREMES, _RELUS = ("ReduceMin", "ReduceMax"), ("Relu", "Clip")


def sample_faces(images: ImageSet, size: int, if_larger: str | None = None) -> Tensor:
    indices = np.linspace(0, len(images) - 1, min(len(images), _SAMPLED_FACES)).astype(np.int64)
    return torch.stack([images.image(index, size, if_larger) for index in indices.tolist()])


def quantized(model: OnnxModel, faces: Tensor) -> tuple[Any, int]:
    """The graph, and how many layers it leaves in fp32 to stay close on the uint8 `faces`.

    Those are the layers that, rounded alone, move the embeddings most for the bytes that they save.
    """
    quantizer, few = _Quantizer(model, faces), faces[:: -(-len(faces) // _RANKING_FACES)]
    layers, spared = list(quantizer.sizes), 0

    def is_close_without(count: int) -> bool:
        return quantizer.distance(layers[count:], faces) <= 1 - _CLOSE_COSINE

    if not is_close_without(0):
        layers.sort(key=lambda layer: -quantizer.distance([layer], few) / quantizer.sizes[layer])
        spared = bisect_left(range(len(layers)), True, lo=1, key=is_close_without)
    if spared >= len(layers):
        raise InputError("no layer of this model bears int8. Give --fp16 in its place.")
    prune(graph := quantizer.graph(layers[spared:]))
    return graph, spared


class _Quantizer:
    """A layer is the index of its node. A value's range is the one that it takes on `faces`."""

    def __init__(self, model: OnnxModel, faces: Tensor) -> None:
        self._model, self._source = model, load_graph(model.path)
        probe = deepcopy(self._source)
        editor, nodes = Editor(probe), self._source.graph.node
        if any(node.op_type == "DequantizeLinear" for node in nodes):
            raise InputError("this model is quantised already. Give the one that it was made from.")
        self.sizes = {
            layer: editor.array(node.input[1]).size
            for layer, node in enumerate(nodes)
            if node.op_type in PRODUCTS and editor.weights.keys() >= set(node.input[1:])
        }
        # Runtimes fuse a convolution only if its output is rounded too. A ReLU is part of it.
        after_relu = {node.input[0]: node.output[0] for node in nodes if node.op_type in _RELUS}
        outputs = {at: node.output[0] for at, node in enumerate(nodes) if node.op_type == "Conv"}
        self._results = {layer: after_relu.get(name, name) for layer, name in outputs.items()}
        names = list({*self._results.values(), *(nodes[layer].input[0] for layer in self.sizes)})
        ends = [editor.add(end, name, keepdims=0) for name in names for end in _EXTREMES]
        found = np.array(inner_values(probe, ends, *self._batches(faces)))
        lows, highs = found[:, ::2].min(axis=0, initial=0), found[:, 1::2].max(axis=0, initial=1e-9)
        steps = (highs - lows) / 255
        zeros = np.round(-lows / steps).astype(np.uint8)
        self._scales = dict(zip(names, zip(steps, zeros, strict=True), strict=True))

    def distance(self, layers: Collection[int], faces: Tensor) -> float:
        """1 minus the mean cosine to fp32's embeddings."""
        runs = inner_values(self.graph(layers), ["embeddings"], *self._batches(faces))
        found = torch.from_numpy(np.concatenate([rows for (rows,) in runs])[: len(faces)])
        exact = torch.cat([self._model(part) for part in normalize_images(faces).split(8)])
        return 1 - float(torch.cosine_similarity(found.double(), exact).mean())

    def graph(self, layers: Collection[int]) -> Any:
        model = deepcopy(self._source)
        editor, rounded = Editor(model), {}
        results = {self._results[layer] for layer in layers if layer in self._results}
        for index, node in enumerate(editor.take_nodes()):
            if index in layers:
                name = node.input[0]
                if name not in rounded:
                    rounded[name] = self._add_rounding(editor, name, name)
                node.input[0] = rounded[name]
                _round_weights(editor, node, self._scales[name][0])
            model.graph.node.append(node)
            if (name := node.output[0]) in results:
                exact = model.graph.node[-1].output[0] = next(editor.names)
                rounded[name] = self._add_rounding(editor, exact, name, out=name)
        return model

    def _add_rounding(self, editor: Editor, value: str, name: str, out: str = "") -> str:
        levels = editor.add("QuantizeLinear", value, *self._scales[name])
        return editor.add("DequantizeLinear", levels, *self._scales[name], out=out)

    def _batches(self, faces: Tensor) -> list[np.ndarray]:
        parts = normalize_images(faces).split(self._model.input.batch or 8)
        return [self._model.input.arrange(part.numpy()) for part in parts]


def _round_weights(editor: Editor, node: Any, input_step: np.float32) -> None:
    weights, *bias = map(editor.array, node.input[1:])
    axis = 0 if node.op_type == "Conv" or attributes_of(node).get("transB") else weights.ndim - 1
    channels = np.moveaxis(weights, axis, -1)
    steps = np.abs(channels).reshape(-1, channels.shape[-1]).max(axis=0) / _LARGEST_WEIGHT
    for values in bias:  # That of a channel with tiny weights must still fit in 32 bits.
        steps = np.maximum(steps, np.abs(values).ravel() / input_step / 2**30)
    steps = steps.clip(min=1e-20).astype(np.float32)
    levels = np.moveaxis(np.round(channels / steps), -1, axis).astype(np.int8)
    zeros = np.zeros(len(steps), np.int8)
    node.input[1] = editor.add("DequantizeLinear", levels, steps, zeros, axis=axis)
    for values in bias:
        levels = np.round(values.ravel() / (steps * input_step)).astype(np.int32)
        node.input[2] = editor.add("DequantizeLinear", levels, steps * input_step, axis=0)
