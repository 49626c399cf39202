"""The IR network, which AdaFace trains on BGR and CVLface on RGB. Only its key prefix tells."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from recognition.models.importers.shapes import count_children, image_size_of

SUPPORTED = "the IR and IR-SE networks of AdaFace and CVLface"
MARKERS = ("input_layer.0.weight",)


def detect_spec(weights: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Any], bool]:
    bottleneck = "body.0.res_layer.7.weight" in weights
    widths = [
        len(weights[f"body.{block}.res_layer.{7 if bottleneck else 4}.weight"])
        for block in range(count_children(weights, "body."))
    ]
    last = weights["output_layer.3.weight"]
    spec = {
        "name": "ir",
        "embedding_dim": last.shape[0],
        "image_size": image_size_of(last, widths[-1]),
        "blocks": list(Counter(widths).values()),
        "bottleneck": bottleneck,
        "squeeze_excite": "body.0.res_layer.se_block.fc1.weight" in weights,
    }
    if prefix.split(".")[-2:] == ["net", ""]:
        return spec, prefix in ("net.", "model.net.")
    return spec | {"color_order": "BGR"}, prefix == "state_dict.model."
