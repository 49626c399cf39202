"""The families of published networks, and how each one's architecture is read off its weights."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from recognition.backbones.edgeface import ARCHITECTURES, low_rank
from recognition.backbones.iresnet import BLOCKS_PER_STAGE
from recognition.backbones.vit import SHAPES

NETWORKS = (*BLOCKS_PER_STAGE, "mobilefacenet", "vit_t", "vit_s", "vit_b", "vit_l")
_FIRST, _SECOND = ".linear1.weight", ".linear2.weight"
_MAGFACE_PIXELS = {"color_order": "BGR", "mean": [0.0] * 3, "std": [255.0] * 3}


def count_children(weights: Mapping[str, Tensor], prefix: str) -> int:
    names = (name.removeprefix(prefix) for name in weights if name.startswith(prefix))
    return len({name.partition(".")[0] for name in names})


def image_size_of(projection: Tensor, channels: int) -> int:
    """For a linear layer over a square map that is a sixteenth as wide as the image."""
    return 16 * math.isqrt(projection.shape[1] // channels)


def _ir(weights: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Any], bool]:
    """The IR network, which AdaFace trains on BGR and CVLface on RGB. Only its key prefix tells."""
    is_original = "body.0.res_layer.2.running_mean" not in weights
    bottleneck = "body.0.res_layer.7.weight" in weights
    widths = [
        len(weights[f"body.{block}.res_layer.{7 if bottleneck else 4}.weight"])
        for block in range(count_children(weights, "body."))
    ]
    gate = "5" if is_original else "se_block"
    last = weights["output_layer.3.weight"]
    spec = {
        "name": "ir_original" if is_original else "ir",
        "embedding_dim": last.shape[0],
        "image_size": image_size_of(last, widths[-1]),
        "blocks": list(Counter(widths).values()),
        "bottleneck": bottleneck,
        "squeeze_excite": f"body.0.res_layer.{gate}.fc1.weight" in weights,
    }
    if is_original:  # Its pixels vary from one release to the next.
        return spec, False
    if prefix.split(".")[-2:] == ["net", ""]:
        return spec, prefix in ("net.", "model.net.")
    return spec | {"color_order": "BGR"}, prefix == "state_dict.model."


def _arcface_torch(weights: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Any], bool]:
    """Our backbones share their names and shapes, as do CVLface's and MagFace's."""
    if "pos_embed" in weights:
        return _transformer(weights), True
    if "conv_sep.layers.0.weight" in weights:
        return _mobilefacenet(weights), True
    names: dict[tuple[int, ...], str] = {known: name for name, known in BLOCKS_PER_STAGE.items()}
    blocks = tuple(count_children(weights, f"layer{stage}.") for stage in (1, 2, 3, 4))
    last = weights["fc.weight"]
    width = len(weights["conv1.weight"])
    spec = {
        "name": names.get(blocks, "iresnet18"),
        "embedding_dim": last.shape[0],
        "image_size": image_size_of(last, 8 * width),
    }
    if blocks not in names or width != 64:
        spec |= {"width": width, "blocks": list(blocks)}
    if prefix.split(".")[-2:] == ["features", ""]:
        return spec | _MAGFACE_PIXELS, True
    return spec, True


def _transformer(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    _, patches, width = weights["pos_embed"].shape
    patch = weights["patch_embed.proj.weight"].shape[-1]
    names = {known[:3]: name for name, known in SHAPES.items()}
    # Several sizes give these patches, as the rest is cut off. The roundest is the likeliest.
    covered = patch * math.isqrt(patches)
    return {
        "name": names[width, count_children(weights, "blocks."), patch],
        "embedding_dim": weights["feature.2.weight"].shape[0],
        "image_size": max(range(covered, covered + patch), key=lambda size: math.gcd(size, 16)),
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


def _edgeface(weights: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Any], bool]:
    """EdgeFace in its four sizes, with whole or low-rank linear layers."""
    sizes = {channels: size for size, (_, channels) in ARCHITECTURES.items()}
    spec: dict[str, Any] = {"name": "edgeface", "size": sizes[len(weights["stem.0.weight"])]}
    splits = [
        (*first.shape, len(weights[name.removesuffix(_FIRST) + _SECOND]))
        for name, first in weights.items()
        if name.endswith(_FIRST)
    ]
    if splits:
        fitting = [
            percent / 100
            for percent in sorted(range(1, 100), key=lambda percent: percent % 5)
            if all(low_rank(ins, outs, percent / 100) == rank for rank, ins, outs in splits)
        ]
        spec |= {"rank_ratio": fitting[0], "low_rank_head": f"head.fc{_FIRST}" in weights}
    last = f"head.fc{_SECOND}" if spec.get("low_rank_head") else "head.fc.weight"
    # ImageNet's EdgeNeXt has the same layout, with 1,000 classes.
    return spec | {"embedding_dim": len(weights[last])}, len(weights[last]) == 512


class Family(NamedTuple):
    """`detect_spec` gives the arguments of `build_backbone`, and whether their pixels are certain.

    It raises a LookupError if the network is unknown.
    """

    networks: str
    markers: tuple[str, ...]  # names of tensors, one of which each of its networks has
    detect_spec: Callable[[Mapping[str, Tensor], str], tuple[dict[str, Any], bool]]


FAMILIES = (
    Family(
        f"EdgeFace {', '.join(ARCHITECTURES)}",
        ("stages.1.blocks.1.xca.temperature", "stages.1.blocks.2.xca.temperature"),
        _edgeface,
    ),
    Family(
        "the IR and IR-SE networks of AdaFace, CVLface, face.evoLVe and FaceX-Zoo",
        ("input_layer.0.weight",),
        _ir,
    ),
    Family(
        f"arcface_torch's {', '.join(NETWORKS)}, MagFace's IResNets, and CVLface's plain ViTs",
        ("pos_embed", "conv_sep.layers.0.weight", "layer1.0.prelu.weight"),
        _arcface_torch,
    ),
)
