"""Any state as JSON and tensors, so that nothing is pickled and every type comes back as it was."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recognition.errors import InputError

_KIND = "__kind__"
_NESTED = "/"  # It starts the name of a tensor that lies within a container.
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def packed(state: Mapping[str, Any], owner: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Copies of its plain values and of its tensors, each by key."""
    tensors: dict[str, Tensor] = {}

    def keep(tensor: Tensor, key: str) -> str:
        tensors[key] = tensor.detach().to("cpu", copy=True)
        return key

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Tensor):
            return {_KIND: "tensor", "key": keep(value, f"{_NESTED}{len(tensors)}")}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            tensor = torch.from_numpy(value.copy())
            return {_KIND: "array", "key": keep(tensor, f"{_NESTED}{len(tensors)}")}
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, deque):
            return {_KIND: "deque", "items": list(map(plain, value)), "maxlen": value.maxlen}
        if isinstance(value, Mapping):
            if all(isinstance(key, str) and key != _KIND for key in value):
                return {key: plain(item) for key, item in value.items()}
            return {
                _KIND: "dict",
                "items": [[plain(key), plain(item)] for key, item in value.items()],
            }
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {_KIND: name, "items": list(map(plain, value))}
        raise InputError(
            f"The state of {owner} holds a {type(value).__name__}, which a checkpoint cannot keep "
            "without pickling. Give tensors, arrays, numbers, texts, and containers of those."
        )

    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise InputError(f"The state_dict of {owner} must return a dict whose keys are texts.")
    values = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            keep(value, key)
        else:
            values[key] = plain(value)
    return values, tensors


def unpacked(values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    def restored(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(restored, value))
        if not isinstance(value, dict):
            return value
        match value.get(_KIND):
            case None:
                return {key: restored(item) for key, item in value.items()}
            case "tensor":
                return tensors[value["key"]]
            case "array":
                return tensors[value["key"]].numpy()
            case "dict":
                return dict(restored(value["items"]))
            case "deque":
                return deque(restored(value["items"]), value["maxlen"])
            case name:
                return _SEQUENCES[name](restored(value["items"]))

    outer = {key: tensor for key, tensor in tensors.items() if not key.startswith(_NESTED)}
    return {key: restored(value) for key, value in values.items()} | outer
