"""What a run reads, and the proof that all its ranks have the same."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from recognition.config import Config, settings_that_must_match, settings_that_ranks_share
from recognition.data import FaceDataset, PairSet
from recognition.data.formats.demo import is_demo
from recognition.distributed import failing_together, gather_json, rank
from recognition.errors import InputError
from recognition.evaluation import open_verification_sets
from recognition.evaluation.seen import ADVICE, Lineage, TrainingPeople
from recognition.training import parts
from recognition.training.checkpoint.content import content_digest
from recognition.training.start.known_classes import DATA_FINGERPRINT
from recognition.training.start.teaching import Teaching, open_teaching
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    dataset: FaceDataset
    verification: Verification
    teaching: Teaching | None


def open_inputs(config: Config) -> Inputs:
    # A host's first process builds the index, and the others then find it in the cache.
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    for turn in (True, False):
        with failing_together():
            if is_first == turn:
                size, labelled = config.backbone["image_size"], config.head.weight > 0
                dataset = parts.build_dataset(config.data, size, labelled)
                teaching = open_teaching(config.teacher)
    sets = config.eval.sets
    if sets is None:
        sets = ["demo:test"] if is_demo(config.data.root) else []
    with failing_together():
        try:
            pair_sets = open_verification_sets(sets)
        except InputError as error:
            raise InputError(f"eval.sets: {error}") from error
    seen = _seen_sets(config, dataset, pair_sets)
    batch_size, metric = config.eval.batch_size, config.checkpoint.best_metric
    return Inputs(dataset, Verification(pair_sets, batch_size, metric, seen), teaching)


def _seen_sets(config: Config, dataset: FaceDataset, sets: Mapping[str, PairSet]) -> list[str]:
    """Those with people of this run's training set, or of the runs that it starts from."""
    images = None if config.data.root is None else dataset
    known: list[TrainingPeople | Lineage] = [TrainingPeople(dataset.class_names, images)]
    known += [Lineage(config.init_from)] if config.init_from else []
    seen = []
    with failing_together():
        for name, pairs in sets.items() if rank() == 0 else ():
            proofs = (own.found_in(name, list(pairs.people), [pairs.images]) for own in known)
            if proof := next(filter(None, proofs), None):
                logger.warning(f"{proof} Its figures are marked, and give no thresholds. {ADVICE}")
                seen.append(name)
    return gather_json(seen)[0]


def agreed_settings(config: Config, inputs: Inputs) -> dict[str, Any]:
    """What a checkpoint must match, once all ranks are known to have the same."""
    dataset = inputs.dataset
    settings = settings_that_must_match(config) | {
        "data (images)": len(dataset),
        "data (identities)": dataset.num_classes,
        DATA_FINGERPRINT: dataset.fingerprint,
        **(inputs.teaching.fingerprints() if inputs.teaching else {}),
    }
    sets = inputs.verification.sets.values()
    sizes = {"eval.sets (pairs, images)": [[len(own), len(own.images)] for own in sets]}
    first, *others = gather_json(settings | sizes | settings_that_ranks_share(config))
    for number, other in enumerate(others, start=1):
        for key in first | other:
            if other.get(key) != first.get(key):
                raise InputError(
                    f"{key} is {first.get(key)} on rank 0 but {other.get(key)} on rank {number}. "
                    "Give every host the same command and the same data."
                )
    return settings


def content_of(config: Config, inputs: Inputs) -> str | None:
    """Only rank 0 compares it, and writes it."""
    sets = [inputs.dataset] if config.data.root is not None else []
    sets += [inputs.teaching.images] if inputs.teaching and inputs.teaching.images else []
    return content_digest(sets) if rank() == 0 else None
