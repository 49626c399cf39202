"""Weights that need no file, and so can be given to another program's network too."""

import hashlib
import json
import warnings
import zlib

import numpy as np
import torch

from recognition.backbones import build_backbone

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
