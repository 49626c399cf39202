"""Augmentation of a whole batch on the training device, in a fixed number of launches.

The draws and the operations are those of augmentation.py. Pixels differ slightly, as they are
rounded only once. The loader has already flipped the images, so the other changes are mirrored.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from recognition.data.loading.augmentation import MID_GREY, Augmentation

_LUMA = np.array([0.299, 0.587, 0.114])


@dataclass
class BatchChanges:
    """What is to be done to each of N images of S×S pixels. It lacks what none of them needs.

    warps (N, 2, 2, S)      the source's x and y, as a part by column plus a part by row
    kept, erased (N, 2, S)  whether a column, and whether a row, is inside the rectangle
    filtered (M,)           the images that are blurred or shrunk
    filters (M, S, S)       for each of them, the linear map along either axis
    colors (N, 5, 3)        the three factors, the weights of grey, and the matrix of saturation
    """

    arrays: dict[str, Tensor]

    @staticmethod
    def plan(
        augmentation: Augmentation, draws: Sequence[Sequence[float]], side: int, pin_memory: bool
    ) -> "BatchChanges":
        chosen, size = list(map(augmentation.chosen, draws)), (side, side)
        needed, arrays = set[str]().union(*chosen), {}

        def each(name: str, parameters: Callable[[Any], object], otherwise: object) -> np.ndarray:
            return np.array([parameters(own[name]) if name in own else otherwise for own in chosen])

        mirrored, grey = (each(name, lambda _: True, False) for name in ("flip", "grey"))
        if "affine" in needed:
            maps = each("affine", partial(augmentation.to_source, size), (1, 0, 0, 0, 1, 0))
            arrays["warps"] = _warps(maps.reshape(-1, 2, 3), mirrored, side)
        if "crop" in needed:
            boxes = each("crop", partial(augmentation.kept_box, size), (0, 0, *size))
            arrays["kept"] = _inside(boxes, mirrored, side)
        if rows := [n for n, own in enumerate(chosen) if own.keys() & {"low_resolution", "blur"}]:
            arrays["filtered"] = np.array(rows)
            arrays["filters"] = np.stack([_filter(augmentation, chosen[n], side) for n in rows])
        if needed & {"color", "grey"}:
            arrays["colors"] = _colors(each("color", augmentation.color_factors, [1.0] * 3), grey)
        if "erase" in needed:
            boxes = each("erase", partial(augmentation.erased_box, size), (0, 0, 0, 0))
            arrays["erased"] = _inside(boxes, mirrored, side)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return BatchChanges(
            {name: own.pin_memory() if pin_memory else own for name, own in tensors.items()}
        )

    def apply(self, images: Tensor) -> Tensor:
        """uint8 (N, 3, S, S) in and out, on any device."""
        if not self.arrays:
            return images
        own = {
            name: array.to(images.device, non_blocking=True) for name, array in self.arrays.items()
        }
        values = images.float()
        if (warps := own.get("warps")) is not None:
            grid = warps[:, :, 0, None, :] + warps[:, :, 1, :, None]
            values = functional.grid_sample(values, grid.permute(0, 2, 3, 1), align_corners=False)
        if (kept := own.get("kept")) is not None:
            values *= _mask(kept)
        if (filters := own.get("filters")) is not None:
            chosen = values[own["filtered"]]
            across = (chosen.flatten(1, 2) @ filters.mT).view_as(chosen)
            values[own["filtered"]] = (filters[:, None] @ across).clamp_(0, 255)
        if (colors := own.get("colors")) is not None:
            values = _recolored(values.flatten(2), colors).view(images.shape)
        images = values.round_().to(torch.uint8)
        if (erased := own.get("erased")) is not None:
            images.masked_fill_(_mask(erased), MID_GREY)
        return images


def _recolored(values: Tensor, colors: Tensor) -> Tensor:
    brightness, contrast = colors[:, 0, :2, None, None].unbind(1)
    values.mul_(brightness).clamp_(max=255)
    grey = colors[:, 1, None] @ values.mean(2, keepdim=True)
    values.mul_(contrast).add_(grey.addcmul_(grey, contrast, value=-1)).clamp_(0, 255)
    return (colors[:, 2:] @ values).clamp_(0, 255)


def _mask(inside: Tensor) -> Tensor:
    return inside[:, None, 0, None, :] & inside[:, None, 1, :, None]


def _warps(to_source: np.ndarray, mirrored: np.ndarray, side: int) -> np.ndarray:
    parts = to_source[:, :, :2, None] * (np.arange(side) + 0.5) * (2 / side)
    parts[:, :, 1] += to_source[:, :, 2:] * (2 / side) - 1
    parts[mirrored, :, 0] = parts[mirrored, :, 0, ::-1]
    parts[mirrored, 0] *= -1
    return parts.astype(np.float32)


def _inside(boxes: np.ndarray, mirrored: np.ndarray, side: int) -> np.ndarray:
    edges, places = boxes.reshape(-1, 2, 2, 1), np.arange(side)
    inside = (edges[:, 0] <= places) & (places < edges[:, 1])
    inside[mirrored, 0] = inside[mirrored, 0, ::-1]
    return inside


def _colors(factors: np.ndarray, grey: np.ndarray) -> np.ndarray:
    saturation = np.where(grey, 0, factors[:, 2])[:, None, None]
    matrices = saturation * np.eye(3) + (1 - saturation) * _LUMA
    rows = [factors[:, None], np.broadcast_to(_LUMA, (len(grey), 1, 3)), matrices]
    return np.concatenate(rows, axis=1, dtype=np.float32)


def _filter(
    augmentation: Augmentation, chosen: dict[str, Sequence[float]], side: int
) -> np.ndarray:
    matrix = np.eye(side, dtype=np.float32)
    if "low_resolution" in chosen:
        (small, _), down, up = augmentation.shrinking((side, side), chosen["low_resolution"])
        matrix = _resampling(small, side, up) @ _resampling(side, small, down)
    if "blur" in chosen:
        sigma, places = max(augmentation.sigma((side, side), chosen["blur"]), 0.01), np.arange(side)
        weights = np.exp(-0.5 * (places / sigma) ** 2)
        weights = np.where(weights > 1e-6, weights, 0)[abs(places[:, None] - places)]
        matrix = (weights / weights.sum(1, keepdims=True)).astype(np.float32) @ matrix
    return matrix


@functools.lru_cache(maxsize=1024)
def _resampling(before: int, after: int, kind: Image.Resampling) -> np.ndarray:
    """(after, before): what Pillow's resizing does along one axis."""
    identity = Image.fromarray(np.eye(before, dtype=np.float32))
    return np.asarray(identity.resize((before, after), kind))
