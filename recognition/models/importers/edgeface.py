"""EdgeFace in its four sizes, with whole or low-rank linear layers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from recognition.backbones.edgeface import ARCHITECTURES, low_rank

SUPPORTED = f"EdgeFace {', '.join(ARCHITECTURES)}"
MARKERS = ("stages.1.blocks.1.xca.temperature", "stages.1.blocks.2.xca.temperature")
_FIRST, _SECOND = ".linear1.weight", ".linear2.weight"


def detect_spec(weights: Mapping[str, Tensor], prefix: str) -> tuple[dict[str, Any], bool]:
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
