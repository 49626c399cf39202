"""Verification during training, and which step has scored best."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from PIL import Image

from recognition.backbones import Backbone
from recognition.data import PairSet
from recognition.distributed import broadcast_from_first
from recognition.errors import check_choice
from recognition.evaluation import (
    VerificationMetrics,
    hardest_pairs_picture,
    verification_metrics,
    verification_plots,
)
from recognition.evaluation.calibration import thresholds_of
from recognition.evaluation.protocols.pair_verification import pair_cosines
from recognition.evaluation.seen import SEEN_KEY
from recognition.inference.embedder import Embedder
from recognition.models import Threshold


class Verification:
    """The sets in `seen` hold training people. Their figures are marked, and give no thresholds."""

    def __init__(
        self,
        sets: Mapping[str, PairSet],
        batch_size: int,
        best_metric: str | None,
        seen: Collection[str] = (),
    ) -> None:
        self.sets, self._batch_size, self._seen = sets, batch_size, seen
        self._embeddings: dict[str, torch.Tensor] = {}
        self._latest: dict[str, VerificationMetrics] = {}
        names = sorted(sets, key=lambda name: name in seen)
        self.best_metric = best_metric or next((f"eval/{name}/accuracy" for name in names), None)
        if best_metric is not None:
            unscored = {
                name: verification_metrics(np.zeros(len(pairs.same)), pairs.same)
                for name, pairs in sets.items()
            }
            keys = [key for key in _values(unscored) if not key.endswith(("_std", "threshold"))]
            check_choice("checkpoint.best_metric", best_metric, keys or ["null"])

    def run(self, backbone: Backbone, device: torch.device) -> dict[str, float]:
        """All ranks share the work, with rank 0's BatchNorm statistics, and get the same values."""
        if self.sets:
            broadcast_from_first(backbone.buffers())
        embedder = Embedder(backbone, device, self._batch_size)
        for name, pairs in self.sets.items():
            rows = self._embeddings[name] = embedder.unit_embeddings(pairs.images)
            self._latest[name] = verification_metrics(pair_cosines(rows, pairs), pairs.same)
        return _values(self._latest) | {f"eval/{name}/{SEEN_KEY}": 1 for name in self._seen}

    def merit(self, values: Mapping[str, float]) -> float | None:
        """The chosen metric, signed so that higher is better."""
        if self.best_metric is None or self.best_metric not in values:
            return None
        return values[self.best_metric] * (-1 if self.best_metric.endswith("/eer") else 1)

    def accuracies(self) -> dict[str, float]:
        """Of the latest `run`, by set."""
        return {name: metrics.accuracy for name, metrics in self._latest.items()}

    def thresholds(self) -> tuple[Threshold, ...]:
        """Of the latest `run`, for every set of new people."""
        return tuple(
            threshold
            for name, rows in self._embeddings.items()
            if name not in self._seen
            for threshold in thresholds_of(rows, self.sets[name], name, mirror=True)
        )

    def rocs(self) -> dict[str, list[tuple[float, float]]]:
        """Of the latest `run`: (log10 FAR, TAR), from the lowest rate that each set can measure."""
        return {
            f"eval/{name}/roc_curve": [
                (power, metrics.roc.tar_at(10**power))
                for power in (twentieths / 20 for twentieths in range(-160, 1))
                if metrics.roc.can_measure(10**power)
            ]
            for name, metrics in self._latest.items()
        }

    def pictures(self, with_faces: bool) -> dict[str, Image.Image]:
        """Of the latest `run`."""
        pictures: dict[str, Image.Image] = {}
        for name, metrics in self._latest.items():
            plots = verification_plots(metrics)
            if with_faces:
                plots["hardest_pairs"] = hardest_pairs_picture(self.sets[name], metrics)
            pictures |= {f"eval/{name}/{kind}": picture for kind, picture in plots.items()}
        return pictures


def _values(results: Mapping[str, VerificationMetrics]) -> dict[str, float]:
    return {
        f"eval/{name}/{key}": value
        for name, metrics in results.items()
        for key, value in metrics.summary().items()
    }
