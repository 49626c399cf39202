"""Weights that need no file, and so can be given to another program's network too."""

import hashlib
import json
import warnings
import zlib

import numpy as np
import torch

from recognition.backbones import build_backbone
from recognition.models.onnx.runtime import import_onnx

ONLY_ONNXRUNTIME = ["--skip-runtime", "opencv", "--skip-runtime", "openvino"]


def layout_digest(state):
    layout = sorted((name, list(tensor.shape)) for name, tensor in state.items())
    return hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:12]


def weights_from_names(state):
    """Values that depend only on each tensor's name and shape."""
    weights = {}
    for name, tensor in state.items():
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        noise = 2 * generator.random(tensor.shape or 1, dtype=np.float32) - 1
        if tensor.ndim > 1:
            noise *= (3 / tensor[0].numel()) ** 0.5
        else:
            is_scale = name.endswith(("running_var", "weight"))
            noise = 0.2 * noise + (0.7 if is_scale else 0)
        weights[name] = torch.from_numpy(noise).view(tensor.shape).to(tensor.dtype)
    return weights


def ramp_image():
    return torch.arange(3 * 112 * 112).remainder(97).view(1, 3, 112, 112) / 48 - 1


def empty_state(**spec):
    with torch.device("meta"):
        return build_backbone(**spec).state_dict()


def save_without_values(state, path):
    torch.save({name: torch.zeros(()).expand(value.shape) for name, value in state.items()}, path)
    return path


def exported(path, network, shape=(1, 3, 20, 20), dtype=torch.float32, **options):
    """As another program would write it."""
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(shape, dtype=dtype),)
        torch.onnx.export(network.eval(), example, path, **{"dynamo": False, **options})
    return path


def wanting(pixels, source, its_pixels, path):
    """An ONNX file rewritten for other pixels, with the conversion hidden in a first layer."""
    onnx = import_onnx()
    model = onnx.load(source)
    weights, biases = np.zeros((3, 3, 1, 1), np.float32), np.zeros(3, np.float32)
    for colour in range(3):
        given = colour if pixels.color_order == "RGB" else 2 - colour
        weights[colour, given] = pixels.std[colour] / its_pixels.std[colour]
        biases[colour] = (pixels.mean[colour] - its_pixels.mean[colour]) / its_pixels.std[colour]
    port = model.graph.input[0].name
    for node in model.graph.node:
        node.input[:] = ["converted" if name == port else name for name in node.input]
    model.graph.node.insert(0, onnx.helper.make_node("Conv", [port, "mix", "add"], ["converted"]))
    model.graph.initializer.extend(
        map(onnx.numpy_helper.from_array, (weights, biases), ("mix", "add"))
    )
    del model.metadata_props[:]
    onnx.save(model, path)
    return path
