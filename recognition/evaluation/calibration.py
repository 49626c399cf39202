"""The thresholds that travel with a model."""

import torch

from recognition.backbones import Backbone
from recognition.data import PairSet
from recognition.evaluation.metrics.roc import FARS, Roc
from recognition.evaluation.metrics.verification import verification_metrics
from recognition.evaluation.protocols.pair_verification import score_pairs
from recognition.inference.embedder import Embedder
from recognition.models import Threshold


def thresholds_of(roc: Roc, set_name: str, mirror: bool) -> list[Threshold]:
    """One for each FAR that the set has impostor pairs enough to measure."""
    return [
        Threshold(far, roc.threshold_at(far), roc.tar_at(far), set_name, mirror)
        for far in FARS
        if roc.can_measure(far)
    ]


def calibrate(set_name: str, pairs: PairSet, model: Backbone) -> list[Threshold]:
    """With and without the mirror image, as a file's user may do either."""
    thresholds = []
    for mirror in (True, False):
        embedder = Embedder(model, torch.device("cpu"), 64, flip=mirror, show_progress=True)
        roc = verification_metrics(score_pairs(embedder, pairs, "Calibrating"), pairs.same).roc
        thresholds += thresholds_of(roc, set_name, mirror)
    return thresholds
