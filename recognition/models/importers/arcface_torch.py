"""arcface_torch's model.pt: a pickled state dict, whose names and shapes our backbones share."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from recognition.backbones.iresnet import BLOCKS_PER_STAGE
from recognition.backbones.vit import WIDTH_AND_DEPTH

NETWORKS = (*BLOCKS_PER_STAGE, "mobilefacenet", *WIDTH_AND_DEPTH)


def detect_spec(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Raises a LookupError for an unknown network."""

    def children(prefix: str) -> int:
        names = (name.removeprefix(prefix) for name in weights if name.startswith(prefix))
        return len({name.partition(".")[0] for name in names})

    if "pos_embed" in weights:
        shape = (weights["pos_embed"].shape[2], children("blocks."))
        name = {known: name for name, known in WIDTH_AND_DEPTH.items()}[shape]
        return {"name": name, "embedding_dim": weights["feature.2.weight"].shape[0]}
    if "conv_sep.layers.0.weight" in weights:
        is_plain_convolution = "layers.1.layers.0.weight" in weights
        first = 1 if is_plain_convolution else children("layers.1.layers.")
        return {
            "name": "mobilefacenet",
            "embedding_dim": weights["features.layers.2.weight"].shape[0],
            "scale": weights["layers.0.layers.0.weight"].shape[0] // 64,
            "blocks": [first, *(children(f"layers.{stage}.layers.") for stage in (3, 5, 7))],
        }
    names: dict[tuple[int, ...], str] = {known: name for name, known in BLOCKS_PER_STAGE.items()}
    blocks = tuple(children(f"layer{stage}.") for stage in (1, 2, 3, 4))
    return {"name": names[blocks], "embedding_dim": weights["fc.weight"].shape[0]}
