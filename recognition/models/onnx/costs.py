"""What it takes to run an ONNX file on one image."""

import math

import numpy as np

from recognition.models.onnx.model import OnnxModel
from recognition.models.onnx.plain import Editor
from recognition.models.onnx.runtime import inner_values, load_graph

PRODUCTS = ("Conv", "Gemm", "MatMul")


def count_costs(model: OnnxModel) -> tuple[int, int]:
    """The stored numbers, and the multiply-adds of the products, which is how papers count."""
    editor = Editor(graph := load_graph(model.path))
    nodes = [node for node in graph.graph.node if node.op_type in PRODUCTS]
    values = [name for node in nodes for name in (*node.input[:2], *node.output)]
    names = [editor.add("Shape", name) for name in values]
    images = model.input.arrange(np.zeros((1, 3, model.image_size, model.image_size)))
    shapes, total = iter(inner_values(graph, names, images)[0]), 0
    for node, left, right, result in zip(nodes, shapes, shapes, shapes, strict=False):
        # For a filter or a column, all that it holds, however it is laid out.
        terms = left[-1] if node.op_type == "MatMul" else math.prod(right) // result[1]
        total += int(math.prod(result) * terms)
    return sum(math.prod(tensor.dims) for tensor in editor.weights.values()), total // len(images)
