"""onnxruntime's sessions, and a look at the values inside a graph."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from recognition.data.loading.workers import available_cores
from recognition.errors import InputError, import_extra


def import_onnxruntime() -> ModuleType:
    """onnxruntime, with its telemetry off."""
    runtime = import_extra("onnxruntime", "onnx")
    runtime.disable_telemetry_events()
    return runtime


def import_onnx() -> ModuleType:
    return import_extra("onnx", "onnx")


def load_graph(path: Path) -> Any:
    """With its weights. onnx itself refuses those in linked files, as in the Hub's cache."""
    onnx = import_onnx()
    model = onnx.load(path, load_external_data=False)
    for tensor, place in _outside_tensors(model, path):
        with (path.parent / place.location).open("rb") as file:
            file.seek(place.offset or 0)
            tensor.raw_data = file.read(place.length or -1)
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return model


def weight_files(path: Path) -> list[str]:
    """Those that a graph names, relative to its folder."""
    model = import_onnx().load(path, load_external_data=False)
    return sorted({place.location for _, place in _outside_tensors(model, path)})


def _outside_tensors(model: Any, path: Path) -> Iterator[tuple[Any, Any]]:
    helper = import_onnx().external_data_helper
    for tensor in filter(helper.uses_external_data, helper._get_all_tensors(model)):
        name = Path((place := helper.ExternalDataInfo(tensor)).location)
        if name.is_absolute() or ".." in name.parts:
            raise InputError(f"{path} names weights outside its folder: {name}. Export it again.")
        yield tensor, place


def has_cuda() -> bool:
    return "CUDAExecutionProvider" in import_onnxruntime().get_available_providers()


def open_session(path: Path, device: torch.device | None = None) -> Any:
    runtime = import_onnxruntime()
    providers: list[Any] = ["CPUExecutionProvider"]
    options = _options()
    if device is not None and device.type == "cuda":
        # torchrun gives each process one thread, though beside a GPU the cores are idle.
        options.intra_op_num_threads = max(
            1, available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        )
        if has_cuda():
            providers.insert(
                0, ("CUDAExecutionProvider", {"device_id": device.index, "use_tf32": 0})
            )
    try:
        return runtime.InferenceSession(str(path), options, providers=providers)
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise InputError(
            f"onnxruntime cannot open {path}: {error}\nCopy or export it again, with any "
            "files of weights that lay beside it."
        ) from error


def inner_values(model: Any, names: Sequence[str], *inputs: np.ndarray) -> list[list[np.ndarray]]:
    """For each of `inputs`, the named values."""
    if not names:
        return [[] for _ in inputs]
    outputs = list(model.graph.output)
    del model.graph.output[:]
    model.graph.output.extend(import_onnx().ValueInfoProto(name=name) for name in names)
    content = model.SerializeToString()
    del model.graph.output[:]
    model.graph.output.extend(outputs)
    try:
        session = import_onnxruntime().InferenceSession(
            content, _options(), ["CPUExecutionProvider"]
        )
        return [session.run(None, {session.get_inputs()[0].name: batch}) for batch in inputs]
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        raise InputError(f"onnxruntime cannot run the graph: {str(error)[:500]}") from error


def _options() -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Its errors reach the user as exceptions.
    # A waiting thread that spins takes a core from PyTorch, which decodes or trains meanwhile.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Without VNNI, other programs' int8 files can saturate. This takes a slower, exact path.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return options
