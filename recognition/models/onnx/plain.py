"""Rewriting a graph in place with the commonest operators, which any runtime or converter reads."""

from itertools import count
from typing import Any

import numpy as np

from recognition.errors import import_extra
from recognition.models.onnx.runtime import import_onnx, inner_values

_BROADCASTING = ("Add", "Sub", "Mul", "Div")
# int8 weights must stay small, and a branch may take the pixels from outside.
_NEVER_FOLDED = ("DequantizeLinear", "If", "Loop")


class Editor:
    """Adds nodes and constants at the end of a graph, under new names."""

    def __init__(self, model: Any) -> None:
        self.graph, self._onnx = model.graph, import_onnx()
        self.weights = {tensor.name: tensor for tensor in self.graph.initializer}
        taken = {*self.weights, *(name for node in self.graph.node for name in node.output)}
        self.names = (name for name in map("value_{}".format, count()) if name not in taken)
        del self.graph.value_info[:]

    def take_nodes(self) -> list[Any]:
        nodes = list(self.graph.node)
        del self.graph.node[:]
        return nodes

    def array(self, name: str) -> np.ndarray:
        return self._onnx.numpy_helper.to_array(self.weights[name])

    def constant(self, value: Any) -> str:
        name = next(self.names)
        self.graph.initializer.append(self._onnx.numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(self, operator: str, *inputs: Any, out: str = "", **attributes: Any) -> str:
        """Each input is a name or a constant. Returns the output's name."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        out = out or next(self.names)
        self.graph.node.append(self._onnx.helper.make_node(operator, names, [out], **attributes))
        return out


def attributes_of(node: Any) -> dict[str, Any]:
    return {entry.name: import_onnx().helper.get_attribute_value(entry) for entry in node.attribute}


def standard_opset(model: Any) -> Any:
    return next(entry for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def set_batch(model: Any, batch: int | None) -> None:
    for port in (*model.graph.input, *model.graph.output):
        length = port.type.tensor_type.shape.dim[0]
        length.MergeFrom(type(length)(dim_value=batch, dim_param=None if batch else "batch"))


def prune(model: Any) -> None:
    import_extra("onnxscript.optimizer", "onnx").remove_unused_nodes(model)


def fold_constants(model: Any, size: int) -> None:
    """Store what the graph computes without looking at the pixels, such as shapes and positions."""
    editor, varying, uses = Editor(model), {model.graph.input[0].name}, []
    for node in list(model.graph.node):
        takes_pixels = node.op_type not in ("Shape", "Size") and varying.intersection(node.input)
        if not takes_pixels and node.op_type not in _NEVER_FOLDED:
            continue
        varying.update(node.output)
        for place, name in enumerate(node.input):
            if place == 1 and node.op_type in ("Reshape", "Squeeze"):
                uses.append((node, place, editor.add("Shape", node.output[0])))
            elif name and name not in varying and name not in editor.weights:
                uses.append((node, place, name))
    names = list(dict.fromkeys(name for *_, name in uses))
    # Two sizes of a free batch show what depends on it.
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    counts = [batch] if batch else [2, 3]
    blanks = [np.zeros((count, 3, size, size), np.float32) for count in counts]
    runs = inner_values(model, names, *blanks)
    for node, place, name in uses:
        values = [run[names.index(name)] for run in runs]
        if node.op_type == "Gather" and place == 1 and all(map(_takes_all_in_order, values)):
            node.op_type, values = "Reshape", [np.array(value.shape) for value in values]
            del node.attribute[:]
        # OpenCV 4 would build a batch of 1 into a Squeeze.
        operator = "Reshape" if node.op_type == "Squeeze" else node.op_type
        if (value := _for_any_batch(operator, values)) is not None:
            node.op_type, node.input[place] = operator, editor.constant(value)
    prune(model)


def _takes_all_in_order(indices: np.ndarray) -> bool:
    """That is how PyTorch writes a change of strides, as after pooling. It crashes OpenCV."""
    return indices.ndim == 4 and np.array_equal(indices.ravel(), np.arange(indices.size))


def _for_any_batch(operator: str, values: list[np.ndarray]) -> np.ndarray | None:
    """A constant that stands for an operator's argument, from its value in each run."""
    first, last = values[0], values[-1]
    if operator == "Reshape":
        # One run cannot show where the batch is. Nearly always, it is first.
        is_free = first != last if len(values) > 1 else np.arange(len(first)) == 0
        return np.where(is_free, -1, first) if is_free.sum() <= 1 else None
    if np.array_equal(first, last):
        return first
    has_equal_rows = first.ndim and all(np.array_equal(row, first[0]) for row in last)
    return first[:1] if operator in _BROADCASTING and has_equal_rows else None


def rewrite_nodes(model: Any, opset: int) -> None:
    """For this opset, which may be lower than the graph's. onnx's converter seldom goes down."""
    editor, schemas = Editor(model), import_onnx().defs
    nodes = editor.take_nodes()
    makers = {(node.op_type, node.output[0]): node.input for node in nodes}
    for node in nodes:
        operator, given, inputs, out = node.op_type, attributes_of(node), [*node.input], node.output
        if operator == "Mul" and makers.get(("Mul", inputs[1]), [""])[0] in editor.weights:
            # GELU's x·(½·y) crashes OpenCV. As (x·y)·½, every runtime knows it.
            half, gate = makers["Mul", inputs[1]]
            editor.add("Mul", editor.add("Mul", inputs[0], gate), half, out=out[0])
        elif operator == "Div" and ("Expand", inputs[1]) in makers:  # It broadcasts anyway.
            editor.add("Div", inputs[0], makers["Expand", inputs[1]][0], out=out[0])
        elif operator == "HardSigmoid":  # OpenCV would take it and the next Mul for a HardSwish.
            editor.add("Relu", editor.add(operator, *inputs, **given), out=out[0])
        elif operator == "HardSwish" and opset < 14:
            editor.add("Mul", *inputs, editor.add("HardSigmoid", *inputs, alpha=1 / 6), out=out[0])
        elif operator == "Shape" and given:  # OpenCV overlooks its start and end.
            ends = [given.get("start", 0)], [given.get("end", 99)]
            editor.add("Slice", editor.add("Shape", *inputs), *ends, [0], out=out[0])
        elif operator == "LayerNormalization" and opset < 17:
            _add_layer_norm(editor, node)
        elif opset < standard_opset(model).version and schemas.has(operator, opset):
            known = schemas.get_schema(operator, opset).attributes
            if "axes" in known and inputs[-1] in editor.weights:
                given["axes"] = editor.array(inputs.pop()).tolist()
            editor.add(operator, *inputs, **{key: given[key] for key in given if key in known})
            model.graph.node[-1].output[:] = out
        else:
            model.graph.node.append(node)
    standard_opset(model).version = opset
    prune(model)


def _add_layer_norm(editor: Editor, node: Any) -> None:
    """In the form that converters know, and fuse again."""
    add, (values, scale, *shift) = editor.add, node.input
    axes = list(range(-editor.array(scale).ndim, 0))
    centred = add("Sub", values, add("ReduceMean", values, axes=axes))
    variance = add("ReduceMean", add("Pow", centred, np.float32(2)), axes=axes)
    epsilon = np.float32(attributes_of(node).get("epsilon", 1e-5))
    scaled = add("Mul", add("Div", centred, add("Sqrt", add("Add", variance, epsilon))), scale)
    add("Add", scaled, next(filter(None, shift), np.float32(0)), out=node.output[0])


def halve_weights(model: Any) -> None:
    """Store the matrices and filters as fp16. The arithmetic stays in fp32."""
    editor, fp32 = Editor(model), import_onnx().TensorProto.FLOAT
    nodes = editor.take_nodes()
    for name, tensor in editor.weights.items():
        if tensor.data_type == fp32 and sum(length > 1 for length in tensor.dims) > 1:
            halves, stored = editor.array(name).astype(np.float16), next(editor.names)
            tensor.CopyFrom(import_onnx().numpy_helper.from_array(halves, stored))
            editor.add("Cast", stored, to=fp32, out=name)
    model.graph.node.extend(nodes)
