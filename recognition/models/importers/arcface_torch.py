"""arcface_torch's networks, whose names and shapes our backbones share. CVLface has them too."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from recognition.backbones.iresnet import BLOCKS_PER_STAGE
from recognition.backbones.vit import PATCH, WIDTH_AND_DEPTH
from recognition.models.importers.shapes import count_children, image_size_of

NETWORKS = (*BLOCKS_PER_STAGE, "mobilefacenet", *WIDTH_AND_DEPTH)
SUPPORTED = f"arcface_torch's {', '.join(NETWORKS)}"
MARKERS = ("pos_embed", "conv_sep.layers.0.weight", "layer1.0.prelu.weight")


def detect_spec(weights: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Any], bool]:
    if "pos_embed" in weights:
        return _transformer(weights), True
    if "conv_sep.layers.0.weight" in weights:
        return _mobilefacenet(weights), True
    names: dict[tuple[int, ...], str] = {known: name for name, known in BLOCKS_PER_STAGE.items()}
    blocks = tuple(count_children(weights, f"layer{stage}.") for stage in (1, 2, 3, 4))
    last = weights["fc.weight"]
    sizes = {"embedding_dim": last.shape[0], "image_size": image_size_of(last, 512)}
    return {"name": names[blocks], **sizes}, True


def _transformer(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    _, patches, width = weights["pos_embed"].shape
    names = {known: name for name, known in WIDTH_AND_DEPTH.items()}
    # Nine sizes give these patches, as the rest is cut off. The roundest is the likeliest.
    covered = PATCH * math.isqrt(patches)
    return {
        "name": names[width, count_children(weights, "blocks.")],
        "embedding_dim": weights["feature.2.weight"].shape[0],
        "image_size": max(range(covered, covered + PATCH), key=lambda size: math.gcd(size, 16)),
    }


def _mobilefacenet(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    blocks = [count_children(weights, f"layers.{stage}.layers.") for stage in (1, 3, 5, 7)]
    if "layers.1.layers.0.weight" in weights:  # One plain convolution, with its norm and PReLU.
        blocks[0] = 1
    return {
        "name": "mobilefacenet",
        "embedding_dim": weights["features.layers.2.weight"].shape[0],
        "image_size": 16 * weights["features.layers.0.layers.0.weight"].shape[2],
        "scale": weights["layers.0.layers.0.weight"].shape[0] // 64,
        "blocks": blocks,
    }
