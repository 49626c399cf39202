"""What it takes to run an ONNX file on one image."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.runtime import import_onnx, inner_values, open_session

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 1.0, 5, 200


def count_parameters(model: OnnxModel) -> int:
    weights = import_onnx().load(model.path).graph.initializer
    return sum(math.prod(tensor.dims) for tensor in weights)


def count_multiply_adds(model: OnnxModel) -> int:
    """In convolutions and matrix products, which is how papers count."""
    onnx = import_onnx()
    graph = onnx.load(model.path)
    nodes = [node for node in graph.graph.node if node.op_type in _PRODUCTS]
    names = list(dict.fromkeys(name for node in nodes for name in (*node.input[:2], *node.output)))
    if not names:
        return 0
    shape_names = [f"shape of {name}" for name in names]
    for name, shape_name in zip(names, shape_names, strict=True):
        graph.graph.node.append(onnx.helper.make_node("Shape", [name], [shape_name]))
    images = _one_batch(model)
    shapes = dict(zip(names, inner_values(graph, shape_names, images)[0], strict=True))
    total = 0
    for node in nodes:
        left, right, result = (shapes[name] for name in (*node.input[:2], *node.output))
        terms = left[-1]
        if node.op_type != "MatMul":  # All that a filter or a column holds, however it is laid out.
            terms = math.prod(right) // result[1]
        total += int(math.prod(result) * terms)
    return total // len(images)


def latencies(models: Sequence[OnnxModel]) -> list[float]:
    """Median milliseconds for an image on one thread. The models take turns, to be comparable."""
    runs: list[tuple[Any, str, np.ndarray, list[float]]] = [
        (open_session(model.path, timed=True), model.input.name, _one_batch(model), [])
        for model in models
    ]
    deadline = time.perf_counter() + _SECONDS
    for number in range(_MOST_ROUNDS):
        if number >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for session, name, images, times in runs:
            start = time.perf_counter()
            session.run(None, {name: images})
            times.append((time.perf_counter() - start) / len(images))
    return [1000 * statistics.median(times) for *_, times in runs]


def _one_batch(model: OnnxModel) -> np.ndarray:
    shape = (1, 3, model.image_size, model.image_size)
    return model.input.arrange(np.random.default_rng(0).uniform(-1, 1, shape))
