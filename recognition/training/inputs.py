"""What a run reads, the checks of it, and the proof that all its ranks have the same."""

import hashlib
import logging
import math
import os
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from recognition.config import Config, must_match, settings_that_ranks_share
from recognition.data import FaceDataset, ImageSet, PairSet
from recognition.data.formats.built_in import is_demo
from recognition.data.images import may_be_photograph
from recognition.data.loading.workers import map_overlapping, scan
from recognition.data.sources import resolve_source
from recognition.data.views import shared_people
from recognition.distributed import failing_together, gather_json, rank
from recognition.errors import InputError, about
from recognition.evaluation.protocols.pair_verification import PairVerification
from recognition.evaluation.protocols.sets import name_sets, open_evaluation_set
from recognition.evaluation.seen import ADVICE, Lineage, TrainingPeople, sample_of
from recognition.inference.finder import warn_if_unaligned
from recognition.optim import Schedule
from recognition.runs.arcface_torch import rank_files_in
from recognition.runs.fingerprints import DATA_FINGERPRINT
from recognition.runs.migration import UNTIL_A_RUN_IS_FOUND
from recognition.storage import is_url
from recognition.training.batches import build_dataset
from recognition.training.start.models import Teaching, open_teaching
from recognition.training.verification import SETTLING_STEPS, Verification

logger = logging.getLogger(__name__)
IMAGES_HASHED = 20_000


@dataclass(frozen=True)
class Inputs:
    dataset: FaceDataset
    verification: Verification
    teaching: Teaching | None


def open_inputs(config: Config, has_callbacks: bool = False) -> Inputs:
    _stage_sets(config)
    # A host's first process builds the index, and the others then find it in the cache.
    is_first = os.environ.get("LOCAL_RANK", "0") == "0"
    for turn in (True, False):
        with failing_together():
            if is_first == turn:
                size, labelled = config.backbone["image_size"], config.head.weight > 0
                dataset = build_dataset(config.data, size, labelled, UNTIL_A_RUN_IS_FOUND)
                teaching = open_teaching(config, dataset)
    sets = config.eval.sets
    if sets is None:
        sets = ["demo:test"] if is_demo(config.data.root) else []
    with failing_together(), about("eval.sets"):
        opened = {name: open_evaluation_set(path) for name, path in name_sets(sets).items()}
    large = {
        name: found for name, found in opened.items() if not isinstance(found, PairVerification)
    }
    pair_sets = {
        name: found.pair_set
        for name, found in opened.items()
        if isinstance(found, PairVerification)
    }
    seen = _seen_sets(config, dataset, pair_sets)
    verification = Verification(
        pair_sets,
        batch_size=config.eval.batch_size,
        best_metric=config.checkpoint.best_metric,
        seen=seen,
        large=large,
        all_pairs=config.eval.all_pairs,
    )
    verification.check_best_metric(may_be_users=has_callbacks)
    return Inputs(dataset, verification, teaching)


def _stage_sets(config: Config) -> None:
    """All ranks of a host share the work of copying those at URLs."""
    data, teacher = config.data, config.teacher
    named = {"data.root": data.root, "data.images": data.images}
    named["teacher.data"] = teacher.data if teacher.is_used else None
    with failing_together():
        for key, places in named.items():
            with about(key):
                for url in filter(is_url, places if isinstance(places, list) else [places]):
                    resolve_source(url)


def _seen_sets(config: Config, dataset: FaceDataset, sets: Mapping[str, PairSet]) -> list[str]:
    """Those with people of this run's training set, or of the runs that it starts from."""
    images = None if config.data.root is None else dataset
    known: list[TrainingPeople | Lineage] = [TrainingPeople(dataset.class_names, images)]
    known += map(Lineage, filter(None, [config.init_from, config.continue_from]))
    seen = []
    with failing_together():
        if rank() == 0:
            for name, pairs in sets.items():
                proofs = (
                    source.found_in(name, list(pairs.people), [pairs.images]) for source in known
                )
                if proof := next(filter(None, proofs), None):
                    logger.warning(
                        f"{proof} Its figures are marked, and give no thresholds. {ADVICE}"
                    )
                    seen.append(name)
    return gather_json(seen)[0]


def agreed_settings(config: Config, inputs: Inputs) -> dict[str, Any]:
    """What a checkpoint must match, once all ranks are known to have the same."""
    dataset = inputs.dataset
    settings = must_match(asdict(config)) | {
        "data (images)": len(dataset),
        "data (identities)": dataset.num_classes,
        DATA_FINGERPRINT: dataset.fingerprint,
        **{
            f"data.{key}": value
            for key in ("weights", "balance", "images_per_identity", "sampler")
            if (value := getattr(config.data, key))
        },
        **(inputs.teaching.fingerprints if inputs.teaching else {}),
    }
    sets = inputs.verification.sets.values()
    sizes = {"eval.sets (pairs, images)": [[len(pairs), len(pairs.images)] for pairs in sets]}
    large = {"eval.sets (IJB, TinyFace)": len(inputs.verification.large)}
    check_ranks_agree(settings | sizes | large | settings_that_ranks_share(config))
    return settings


def check_ranks_agree(values: Mapping[str, Any]) -> None:
    first, *others = gather_json(values)
    for number, other in enumerate(others, start=1):
        for key in first | other:
            if repr(other.get(key)) != repr(first.get(key)):  # NaN is not equal to itself.
                raise InputError(
                    f"{key} is {first.get(key)} on rank 0 but {other.get(key)} on rank {number}. "
                    "Give every host the same command and the same data, and leave nothing that "
                    "differs between them to auto."
                )


def content_of(config: Config, inputs: Inputs) -> str | None:
    """A digest of the bytes of all images, or of evenly spaced ones. Only rank 0 needs it."""
    sets = [inputs.dataset] if config.data.root is not None else []
    sets += [inputs.teaching.images] if inputs.teaching and inputs.teaching.images else []
    digest = hashlib.sha256()
    if rank() == 0:
        for images in sets:
            places = np.linspace(0, len(images) - 1, min(len(images), IMAGES_HASHED)).round()
            digest.update(
                b"".join(map_overlapping(partial(_digest_of, images), list(map(int, places))))
            )
    return digest.hexdigest()[:32] if rank() == 0 else None


def _digest_of(images: ImageSet, index: int) -> bytes:
    try:
        return hashlib.sha256(images.encoded(index)).digest()
    except InputError:
        return b"unreadable"


def check_settings_fit(config: Config, schedule: Schedule, classes: int) -> None:
    """Refuse what a new run of this length, on this many classes, could never do."""
    total = schedule.total_steps
    # For each setting, the shortest run in which it takes effect.
    needed = {
        "schedule.warmup_epochs": schedule.warmup_steps + 1 if schedule.warmup_steps else 0,
        "head.margin_warmup_steps": config.head.margin_warmup_steps,
        "train.freeze_backbone_steps": config.train.freeze_backbone_steps,
        "log.profile_steps": max(config.log.profile_steps, default=0),
    }
    if schedule.milestones and getattr(config.schedule, "milestones", None):
        needed["schedule.milestones"] = max(schedule.milestones) + 1
    # A few steps of a whole recipe only try the set-up, and nobody expects its schedule of them.
    is_trial = config.train.epochs and config.train.max_steps and total < SETTLING_STEPS
    for key, steps in needed.items():
        if steps > total and not is_trial:
            raise InputError(
                f"{key} takes a run of at least {steps:,} steps, and this one has {total:,}. Lower "
                "it, or train for longer. To try a recipe briefly, set train.stop_after_steps."
            )
    # The other classes' cosines average 0, which caps the right class's probability.
    rivals = max(1, config.head.sample_rate * classes - 1)
    if config.head.weight and config.head.scale < math.log(rivals):
        raise InputError(
            f"head.scale is {config.head.scale:g}, at which even a perfect embedding gives its "
            f"own class among {classes:,} less than half the probability. Usual scales are 32 "
            "and 64."
        )


def warn_about_settings(config: Config) -> None:
    if config.init_from and rank_files_in(Path(config.init_from).expanduser()):
        logger.warning("init_from takes only that backbone. continue_from also keeps the centres.")
    data = config.data
    if data.root is not None and (
        data.synthetic_classes is not None or config.states("data.synthetic_images")
    ):
        logger.warning(
            f"This run trains on data.root={data.root}, so data.synthetic_classes and "
            "data.synthetic_images do nothing. For made-up images, give data=synthetic and no "
            "data.root."
        )


def check_data(config: Config, inputs: Inputs) -> None:
    with failing_together():
        if rank() == 0 and config.data.root is not None:
            if config.data.same_names is None and (shared := shared_people(inputs.dataset)):
                names = [person.name for group in shared for person in group.values()]
                raise InputError(
                    f"data.root: {len(shared):,} name(s), such as {min(names)!r}, stand in several "
                    "sets. If each is one person, set data.same_names=join. If they are different "
                    "people, set data.same_names=apart."
                )
            sets = [inputs.dataset, *(pairs.images for pairs in inputs.verification.sets.values())]
            sets += [inputs.teaching.images] if inputs.teaching and inputs.teaching.images else []
            if not config.data.aligned:
                for images in sets:
                    _check_sizes(sample_of(images), config, inputs)
            warn_if_unaligned(sets)


def _check_sizes(images: ImageSet, config: Config, inputs: Inputs) -> None:
    """A trained model expects the template. One that starts from nothing only learns less well."""
    teacher = inputs.teaching.model.network.image_size if inputs.teaching else 0
    wanted = max(config.backbone["image_size"], teacher)
    with closing(scan(lambda i: images.photo(i).size, len(images), "Checking", None)) as sizes:
        for index, size in enumerate(sizes):
            if isinstance(size, tuple) and may_be_photograph(size, wanted):
                doubt = (
                    f"{images.describe(index)} is {size[0]}×{size[1]}, so it may be a whole "
                    "photograph and not an aligned face. `recognition data align PHOTOS OUT` "
                    "aligns photographs. If they are aligned already, set data.aligned=true."
                )
                if config.init_from or inputs.teaching:
                    raise InputError(doubt)
                logger.warning(doubt)
                return
