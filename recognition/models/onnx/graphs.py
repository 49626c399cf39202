"""A model's graph. It takes `images`, as float NCHW RGB in [-1, 1], and gives `embeddings`."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recognition.backbones import Backbone
from recognition.errors import InputError, import_extra
from recognition.models.description import METADATA_KEY, Description
from recognition.models.onnx.model import OWN_FACTS_KEY, OWN_PIXELS_KEY, OnnxModel
from recognition.models.onnx.plain import Editor, fold_constants, rewrite_nodes, standard_opset
from recognition.models.onnx.runtime import import_onnx, load_graph


def plain_graph(network: Backbone, opset: int | None, lowest_opset: int) -> Any:
    onnx, converter = import_onnx(), import_onnx().version_converter
    model = _with_our_ports(network) if isinstance(network, OnnxModel) else _traced(network)
    present = standard_opset(model).version
    opset = opset or max(present, lowest_opset)
    try:
        if present < opset:
            model = converter.convert_version(model, opset)
        fold_constants(model, network.image_size)
        rewrite_nodes(model, opset)
        if opset < present:
            onnx.checker.check_model(model)
    except (RuntimeError, onnx.checker.ValidationError, converter.ConvertError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(f"opset {opset} does not fit ({cause}). Try --opset {present}.") from error
    return model


def take_pixels(model: Any, batch: int | None, size: int, length: int) -> None:
    """Make it take uint8 NHWC, and give the unit sum of a face's and its mirror image's output."""
    onnx = import_onnx()
    onnx.compose.add_prefix_graph(model.graph, "network/", inplace=True)
    editor = Editor(model)
    add, nodes = editor.add, editor.take_nodes()
    levels = add("Transpose", add("Cast", "images", to=onnx.TensorProto.FLOAT), perm=[0, 3, 1, 2])
    images = add("Sub", add("Div", levels, np.float32(127.5)), np.float32(1))
    mirrored = add("Gather", images, np.arange(size)[::-1], axis=3)
    add("Concat", images, mirrored, axis=0, out="network/images")
    model.graph.node.extend(nodes)
    sums = add("ReduceSum", add("Reshape", "network/embeddings", [2, -1, length]), [0], keepdims=0)
    add("Div", sums, add("Sqrt", add("ReduceSum", add("Mul", sums, sums), [1])), out="embeddings")
    _declare_ports(model.graph, onnx.TensorProto.UINT8, (batch or "batch", size, size, 3), length)


def write_graph(path: Path, model: Any, description: Description) -> None:
    """It declares no more than it uses, as older runtimes refuse what they do not know."""
    helper, domains = import_onnx().helper, {node.domain for node in model.graph.node}
    if domains <= {"", "ai.onnx"}:
        opsets = [helper.make_opsetid("", standard_opset(model).version)]
        del model.opset_import[:], model.functions[:]
        model.opset_import.extend(opsets)
        model.ir_version = max(4, helper.find_min_ir_version_for(opsets))
    for index, node in enumerate(model.graph.node):
        # InsightFace skips normalising if early nodes have names that start with Sub and Mul.
        node.name = f"node_{index}_{node.op_type}"
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]  # Stack traces, with paths of the exporting machine.
    outdated = (OWN_PIXELS_KEY, OWN_FACTS_KEY)
    others = {entry.key: entry.value for entry in model.metadata_props if entry.key not in outdated}
    helper.set_model_props(model, others | {METADATA_KEY: description.as_json()})
    path.write_bytes(model.SerializeToString())


def _traced(backbone: Backbone) -> Any:
    import_extra("onnxscript", "onnx")
    weight_bytes = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    if weight_bytes > 2e9:
        raise InputError(f"The weights take {weight_bytes / 1e9:.1f} GB; an ONNX file holds 2.")
    # A batch of 1 would be traced as a constant.
    example = torch.zeros(2, 3, backbone.image_size, backbone.image_size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                backbone,
                (example,),
                input_names=["images"],
                output_names=["embeddings"],
                dynamic_shapes=({0: "batch"},),
                opset_version=18,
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
    if network.description and not network.description.is_bundled:
        return model
    onnx.compose.add_prefix_graph(model.graph, "source/", inplace=True)
    editor, value = Editor(model), "images"
    nodes = editor.take_nodes()
    if pixels.is_rescaled:
        # Casting to whole levels cuts off the fraction, so a half makes it round.
        shifts = np.add(pixels.shifts, 0.5 * (port.dtype == "uint8"))
        for operator, values in (("Mul", pixels.scales), ("Add", shifts)):
            value = editor.add(operator, value, np.array(values, np.float32).reshape(1, 3, 1, 1))
    if pixels.color_order == "BGR":
        value = editor.add("Gather", value, [2, 1, 0], axis=1)
    if port.channels_last:
        value = editor.add("Transpose", value, perm=[0, 2, 3, 1])
    dtype, fp32 = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype)), onnx.TensorProto.FLOAT
    editor.add("Cast", value, to=dtype, out=f"source/{port.name}")
    model.graph.node.extend(nodes)
    editor.add("Cast", editor.add("Flatten", f"source/{network.output}"), to=fp32, out="embeddings")
    shape = (port.batch or "batch", 3, network.image_size, network.image_size)
    _declare_ports(model.graph, fp32, shape, network.embedding_dim)
    model.ir_version = max(4, model.ir_version)  # Before that, each weight had to be an input too.
    return model


def _declare_ports(graph: Any, dtype: int, shape: tuple[int | str, ...], length: int) -> None:
    onnx = import_onnx()
    port = onnx.helper.make_tensor_value_info
    del graph.input[:], graph.output[:]
    graph.input.append(port("images", dtype, shape))
    graph.output.append(port("embeddings", onnx.TensorProto.FLOAT, (shape[0], length)))
