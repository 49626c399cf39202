"""onnxruntime's sessions, and a look at the values inside a graph."""

import os
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from recognition.errors import InputError, import_extra


def import_onnxruntime() -> ModuleType:
    """onnxruntime, with its telemetry off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    return runtime


def import_onnx() -> ModuleType:
    return import_extra("onnx", "onnx")


def open_session(path: Path, device: torch.device | None = None, timed: bool = False) -> Any:
    """A `timed` session has one thread, and takes the paths that it would in another program."""
    runtime = import_onnxruntime()
    providers: list[Any] = ["CPUExecutionProvider"]
    has_cuda = "CUDAExecutionProvider" in runtime.get_available_providers()
    if device is not None and device.type == "cuda" and has_cuda:
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index}))
    try:
        return runtime.InferenceSession(str(path), _options(timed), providers=providers)
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise InputError(
            f"onnxruntime cannot open {path}: {error}\nCopy or export the file again."
        ) from error


def inner_values(model: Any, names: Sequence[str], *inputs: np.ndarray) -> list[list[np.ndarray]]:
    """For each of `inputs`, the named values. They become the outputs of `model`."""
    del model.graph.output[:]
    model.graph.output.extend(import_onnx().ValueInfoProto(name=name) for name in names)
    session = import_onnxruntime().InferenceSession(
        model.SerializeToString(), _options(timed=False), providers=["CPUExecutionProvider"]
    )
    return [session.run(None, {session.get_inputs()[0].name: own}) for own in inputs]


def _options(timed: bool) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = 1 if timed else torch.get_num_threads()
    options.log_severity_level = 4  # Its errors reach the user as exceptions.
    # A waiting thread that spins takes a core from PyTorch, which decodes or trains meanwhile.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # On x86 without VNNI, sums of int8 products would saturate. This takes a slower, exact path.
    options.add_session_config_entry("session.x64quantprecision", "0" if timed else "1")
    return options
