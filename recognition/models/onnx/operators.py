"""ONNX's operators in PyTorch, as far as face models use them.

Arguments have ONNX's names, so an attribute of one opset and an input of another arrive alike.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_BOOL, _FLOATS = 9, (1, 10, 11, 16)  # ONNX's numbers for these types


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def _pad(
    x: Tensor, pads: Any, value: Any = 0.0, axes: Any = None, mode: str = "constant"
) -> Tensor:
    pads, widths = _plain(pads), [(0, 0)] * x.dim()
    for place, axis in enumerate(_plain(axes) or range(-len(pads) // 2, 0)):
        widths[axis] = pads[place], pads[place + len(pads) // 2]
    flat = [width for pair in reversed(widths) for width in pair]
    if mode != "constant":
        return functional.pad(x, flat[:4], {"reflect": "reflect", "edge": "replicate"}[mode])
    return functional.pad(x, flat, value=0 if value is None else float(value))


def _padded(
    x: Tensor, kernel: Any, strides: Any, pads: Any, auto_pad: str, fill: float = 0.0
) -> tuple[Tensor, list[int]]:
    """PyTorch pads both sides alike, so any other padding is done here."""
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], kernel, strides, strict=False)
        totals = [max(0, width - (length % stride or stride)) for length, width, stride in axes]
        before = [(total + (auto_pad == "SAME_LOWER")) // 2 for total in totals]
        pads = [*before, *(total - first for total, first in zip(totals, before, strict=True))]
    pads, half = pads or [0] * 2 * len(kernel), len(kernel)
    return (x, pads[:half]) if pads[:half] == pads[half:] else (_pad(x, pads, fill), [0] * half)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any) -> Tensor:
    ones = [1] * (x.dim() - 2)
    strides, dilations = given.get("strides", ones), given.get("dilations", ones)
    x, pads = _padded(x, weight.shape[2:], strides, given.get("pads"), given.get("auto_pad", ""))
    convolve = functional.conv2d if len(ones) == 2 else functional.conv1d
    return convolve(x, weight, bias, strides, pads, dilations, given.get("group", 1))


def _pool(
    x: Tensor, is_max: bool, kernel_shape: Any, strides: Any = (1, 1), **given: Any
) -> Tensor:
    padding = given.get("pads"), given.get("auto_pad", ""), -math.inf if is_max else 0.0
    x, pads = _padded(x, kernel_shape, strides, *padding)
    window = x, kernel_shape, strides, pads
    if is_max:
        return functional.max_pool2d(*window, ceil_mode=bool(given.get("ceil_mode")))
    flags = (bool(given.get(key)) for key in ("ceil_mode", "count_include_pad"))
    return functional.avg_pool2d(*window, *flags)


def _gemm(a: Tensor, b: Tensor, c: Any = None, **given: Any) -> Tensor:
    product = (a.T if given.get("transA") else a) @ (b.T if given.get("transB") else b)
    return given.get("alpha", 1) * product + (0 if c is None else given.get("beta", 1) * c)


def _batch_norm(x: Tensor, *numbers: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    scale, shift, mean, variance = (row.view(-1, *[1] * (x.dim() - 2)) for row in numbers)
    scale = scale * (variance + epsilon).rsqrt()
    return torch.addcmul(shift - mean * scale, x, scale)


def _layer_norm(
    x: Tensor, scale: Tensor, shift: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, shift, epsilon)


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    is_by_channel = slope.dim() >= x.dim() - 1 > 0 and slope.shape[1 - x.dim()] == slope.numel()
    return functional.prelu(x, slope.flatten()) if is_by_channel else x.where(x > 0, slope * x)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    low, high = _plain(min), _plain(max)
    return x.clamp(low, high) if None in (low, high) else functional.hardtanh(x, low, high)


def _reduce(
    function: Any, x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    axes = _plain(axes) or ([] if noop_with_empty_axes else list(range(x.dim())))
    return function(x, dim=axes, keepdim=bool(keepdims)) if axes else x


def _reshape(x: Tensor, shape: Any, allowzero: int = 0) -> Tensor:
    lengths = enumerate(_plain(shape))
    return x.reshape([length if length or allowzero else x.shape[i] for i, length in lengths])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = _plain(axes)
    axes = axes if isinstance(axes, list) else [axes]
    for axis in sorted(axis % (x.dim() + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    earlier_axes: list[Any] = [slice(None)] * (axis % x.dim())
    return x[(*earlier_axes, indices.long().to(x.device))]


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    axes, steps = _plain(axes) or range(len(starts)), _plain(steps) or [1] * len(starts)
    for axis, *limits in zip(axes, _plain(starts), _plain(ends), steps, strict=True):
        places = range(x.shape[axis])[slice(*limits)]
        if places.step == 1 and len(places) > 0:
            x = x.narrow(axis, places[0], len(places))
        else:
            x = _gather(x, torch.tensor(list(places)), axis)
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.chunk(num_outputs, axis) if split is None else x.split(_plain(split), axis)


def _cast(x: Tensor, to: int, **_: Any) -> Tensor:
    """Training holds every kind of float in fp32."""
    return x.to(torch.float32 if to in _FLOATS else torch.bool if to == _BOOL else torch.int64)


# All their inputs but the first are shapes, axes or limits, which the host must read.
TAKE_SETTINGS = (
    *("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Split", "Slice", "Pad", "Clip"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "CumSum"),
)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name.lower())
        for name in [
            "Add",
            "Sub",
            "Mul",
            "Pow",
            "Neg",
            "Abs",
            "Sqrt",
            "Reciprocal",
            "Exp",
            "Log",
            "Erf",
            "Sin",
            "Cos",
            "Floor",
            "Ceil",
            "Tanh",
            "Sigmoid",
            "Relu",
            "MatMul",
            "Where",
            "Greater",
            "Less",
        ]
    },
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Equal": torch.eq,
    "Not": torch.logical_not,
    "Sum": lambda *values: reduce(torch.add, values),
    "Max": lambda *values: reduce(torch.maximum, values),
    "Min": lambda *values: reduce(torch.minimum, values),
    "Conv": _conv,
    "Gemm": _gemm,
    "MaxPool": partial(_pool, is_max=True),
    "AveragePool": partial(_pool, is_max=False),
    "GlobalAveragePool": lambda x: x.mean(tuple(range(2, x.dim())), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(tuple(range(2, x.dim())), keepdim=True),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda x, scale, shift, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=shift, eps=epsilon
    ),
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
    "PRelu": _prelu,
    "Clip": _clip,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Softplus": functional.softplus,
    "Gelu": lambda x, approximate="none": functional.gelu(x, approximate=approximate),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "ReduceMean": partial(_reduce, torch.mean),
    "ReduceSum": partial(_reduce, torch.sum),
    "ReduceMax": partial(_reduce, torch.amax),
    "ReduceL2": partial(_reduce, torch.linalg.vector_norm),
    "CumSum": lambda x, axis, **_: x.cumsum(int(axis)),
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": _cast,
    "CastLike": lambda x, like, **_: x.to(like.dtype),
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end]),
    "ConstantOfShape": lambda shape, value=0.0: (
        torch.as_tensor(value).squeeze().expand(_plain(shape))
    ),
    "Range": lambda *limits: torch.arange(*map(_plain, limits)),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_plain(axes)),
    "Unsqueeze": _unsqueeze,
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.dim()))[::-1]),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _plain(shape))),
    "Tile": lambda x, repeats: x.repeat(_plain(repeats)),
    "Concat": lambda *values, axis: torch.cat(values, axis),
    "Split": _split,
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
}
