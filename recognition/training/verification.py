"""Judging the model during training: on the verification sets."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from statistics import fmean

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
from recognition.evaluation.metrics.roc import FARS, rate_label
from recognition.evaluation.protocols.pair_verification import check_not_swapped, pair_cosines
from recognition.evaluation.protocols.sets import EvaluationSet
from recognition.inference.embedder import Embedder
from recognition.models import Threshold
from recognition.runs.results import ALL_PAIRS_KEY, SEEN_KEY
from recognition.training.start.baseline import is_crowd, over_all_pairs

# Until BatchNorm's statistics have forgotten their first values, any new model may look collapsed.
SETTLING_STEPS = 50


class Verification:
    """The sets in `seen` hold training people. Their figures are marked, and give no thresholds.

    The `large` ones, such as IJB, are scored less often. With `all_pairs`, a set of many known
    people is also scored over all its pairs, as drawn pairs hold too few look-alikes.
    """

    def __init__(
        self,
        sets: Mapping[str, PairSet],
        *,
        batch_size: int,
        best_metric: str | None,
        seen: Collection[str],
        large: Mapping[str, EvaluationSet],
        all_pairs: bool = False,
    ) -> None:
        self.sets, self._batch_size, self._seen, self.large = sets, batch_size, seen, large
        self.embeddings: dict[str, torch.Tensor] = {}  # of the latest `run`
        self._latest: dict[str, VerificationMetrics] = {}
        self._crowds = [name for name, pairs in sets.items() if all_pairs and is_crowd(pairs)]
        deciding = (
            f"eval/{name}/{ALL_PAIRS_KEY if name in self._crowds else 'accuracy'}"
            for name in sorted(sets, key=lambda name: name in seen)
        )
        self._chosen_metric = best_metric
        self.best_metric = best_metric or next(deciding, None)
        self.has_scored_large = False  # in the latest `run`
        # It writes the weights' average as a model folder, as of the latest verification.
        self.save_average: Callable[[Path], None] | None = None

    def check_best_metric(self, may_be_users: bool) -> None:
        """With callbacks, any key that is not of one of the sets may be theirs."""
        of_sets = tuple(f"eval/{name}/" for name in (*self.sets, *self.large))
        metric = self._chosen_metric
        if metric is None or (may_be_users and not metric.startswith(of_sets)):
            return
        unscored = {
            name: verification_metrics(np.zeros(len(pairs.same)), pairs.same)
            for name, pairs in self.sets.items()
        }
        keys = [key for key in _values(unscored) if not key.endswith(("_std", "threshold"))]
        keys += [f"eval/{name}/tar_at_far_{rate_label(far)}" for name in self.large for far in FARS]
        keys += [f"eval/{name}/{ALL_PAIRS_KEY}" for name in self._crowds]
        check_choice("checkpoint.best_metric", metric, keys or ["null"])

    def fresh(self) -> "Verification":
        """The same sets, for another model."""
        return Verification(
            self.sets,
            batch_size=self._batch_size,
            best_metric=None,
            seen=self._seen,
            large=self.large,
            all_pairs=bool(self._crowds),
        )

    def run(self, backbone: Backbone, device: torch.device, with_large: bool) -> dict[str, float]:
        """All ranks share the work, with rank 0's BatchNorm statistics, and get the same values."""
        self.has_scored_large = with_large
        if self.sets or self.large:
            broadcast_from_first(backbone.buffers())
        embedder = Embedder(backbone, device, self._batch_size)
        for name, pairs in self.sets.items():
            rows = self.embeddings[name] = embedder.unit_embeddings(pairs.images)
            self._latest[name] = verification_metrics(pair_cosines(rows, pairs), pairs.same)
        values = _values(self._latest) | {f"eval/{name}/{SEEN_KEY}": 1 for name in self._seen}
        for name in self._crowds:
            outcome = over_all_pairs(self.embeddings[name], self.sets[name])
            values[f"eval/{name}/{ALL_PAIRS_KEY}"] = outcome.roc.tar_at(1e-3)
        if with_large:
            for name, scored in self.large.items():
                figures = scored.run(embedder, name).figures.items()
                values |= {
                    f"eval/{name}/{key}": value for key, value in figures if value is not None
                }
        return values

    def check_labels(self) -> None:
        """Swapped labels would choose a poor `best`, and give wrong thresholds."""
        for name, metrics in self._latest.items():
            check_not_swapped(metrics.scores, self.sets[name])

    def accuracies(self) -> dict[str, float]:
        """Of the latest `run`, by set."""
        return {name: metrics.accuracy for name, metrics in self._latest.items()}

    def thresholds(self) -> tuple[Threshold, ...]:
        """Of the latest `run`, for every set of new people."""
        return tuple(
            threshold
            for name, rows in self.embeddings.items()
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
    values = {
        f"eval/{name}/{key}": value
        for name, metrics in results.items()
        for key, value in metrics.summary().items()
    }
    if len(results) > 1:
        values["eval/mean_accuracy"] = fmean(metrics.accuracy for metrics in results.values())
    return values
