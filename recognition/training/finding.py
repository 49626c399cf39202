"""Which run a command means. A stored one goes on as it began, whatever a new one would do."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from recognition.backbones import Pixels
from recognition.config import Config
from recognition.data import FaceDataset
from recognition.runs.claiming import RunPlace
from recognition.runs.fingerprints import DATA_FINGERPRINT, TEACHER_DIGEST
from recognition.runs.migration import (
    EARLIER_SMALL_SCALE,
    SMALL_SCALE,
    as_first_read,
    began_with_earlier_scale,
    began_with_exact_gradient,
    default_output_dir,
)
from recognition.training.batches import build_dataset
from recognition.training.inputs import Inputs, agreed_settings
from recognition.training.own_parts import build_margin, has_gradient_choice
from recognition.training.start.models import Teaching

logger = logging.getLogger(__name__)


def as_begun_with(config: Config, inputs: Inputs) -> Inputs:
    """With the files and the teacher's pixels that the stored run had, if there is one."""

    def has_run(dataset: FaceDataset) -> bool:
        stored = _stored_settings(config, replace(inputs, dataset=dataset))
        has_its_people = stored.get("data (identities)") == dataset.num_classes
        return has_its_people and stored.get(DATA_FINGERPRINT) == dataset.fingerprint

    size, labelled = config.backbone["image_size"], config.head.weight > 0
    reopen = partial(build_dataset, config.data, size, labelled)
    dataset = as_first_read(inputs.dataset, reopen, has_run)
    if labelled and config.data.root is not None:
        for whole in dataset.wholes():
            logger.info(f"Training on {whole.labels_line()}")
    return _with_teachers_pixels(config, replace(inputs, dataset=dataset))


def _with_teachers_pixels(config: Config, inputs: Inputs) -> Inputs:
    if inputs.teaching is None or inputs.teaching.model.first_guess is None:
        return inputs
    model, images = inputs.teaching.model, inputs.teaching.images
    found = model.network.pixels
    # Earlier releases took the first guess.
    candidates: list[Pixels] = [found, inputs.teaching.model.first_guess]
    for pixels in candidates:
        model = model.assuming(pixels)
        stored = _stored_settings(config, replace(inputs, teaching=Teaching(model, images)))
        if TEACHER_DIGEST in stored:
            return replace(inputs, teaching=Teaching(model.as_in(stored[TEACHER_DIGEST]), images))
    return replace(inputs, teaching=Teaching(model.assuming(found), images))


def _stored_settings(config: Config, inputs: Inputs) -> dict[str, Any]:
    settled, _ = with_defaults_as_begun(config, inputs)
    return place_of(settled, inputs).newest_manifest().get("settings", {})


def with_defaults_as_begun(config: Config, inputs: Inputs) -> tuple[Config, bool]:
    """With the stored run's defaults, and whether those are an earlier release's."""
    if config.head.scale == SMALL_SCALE and not config.states("head.scale"):
        rescaled = replace(config, head=replace(config.head, scale=EARLIER_SMALL_SCALE))
        earlier, _ = _with_gradient(rescaled, inputs)
        if began_with_earlier_scale(place_of(earlier, inputs).newest_manifest()):
            return earlier, True
    return _with_gradient(config, inputs)


def _with_gradient(config: Config, inputs: Inputs) -> tuple[Config, bool]:
    """With the margin's gradient settled, and whether that is an earlier release's default."""
    if config.margin.get("straight_through") is not None or not has_gradient_choice(config.margin):
        return config, False

    def chosen(straight_through: bool) -> Config:
        return replace(config, margin=config.margin | {"straight_through": straight_through})

    # A margin's file of the user's own may have had no such key, which gave another folder.
    given = {key: value for key, value in config.margin.items() if value is not None}
    keyless = replace(config, margin=given)
    for earlier in (chosen(False), keyless):
        place = place_of(earlier, inputs)
        if began_with_exact_gradient(place.newest_manifest()):
            settled = chosen(False)
            if place_of(settled, inputs).name != place.name:
                settled = replace(settled, output_dir=place.name)
            return settled, True
    margin: Any = build_margin(config.margin)
    return chosen(margin.straight_through), False


def place_of(config: Config, inputs: Inputs) -> RunPlace:
    default = default_output_dir(config.name, agreed_settings(config, inputs))
    return RunPlace(config.output_dir or default)
