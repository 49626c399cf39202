"""The trained models that a run takes: that of `init_from`, and its teacher."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from recognition.backbones import PIXEL_KEYS, Backbone, check_allowed, complete_spec
from recognition.config import TeacherConfig
from recognition.data import FaceDataset, open_dataset
from recognition.errors import InputError, about
from recognition.models import OpenedModel, open_model, open_trainable
from recognition.models.load import empty_backbone, weights_difference


def open_start(init_from: str) -> OpenedModel:
    with about("init_from"):
        return open_trainable(init_from)


def spec_for_start(
    configured: Mapping[str, Any], typed_keys: Collection[str], start: OpenedModel
) -> dict[str, Any]:
    """The configured backbone if the weights fit it, and otherwise the model's own."""
    assert start.spec is not None
    spec = {key: start.spec[key] for key in PIXEL_KEYS if key in start.spec} | dict(configured)
    if weights_difference(empty_backbone(spec), start.network.state_dict()):
        return with_typed_keys(start.spec, configured, typed_keys)
    return complete_spec(spec)


def with_typed_keys(
    stored: Mapping[str, Any], configured: Mapping[str, Any], typed_keys: Collection[str]
) -> dict[str, Any]:
    """A stored spec, changed by what the command line says about the backbone."""
    is_same = configured["name"] == stored["name"]
    if {"backbone", "backbone.name", "backbone.type"} & set(typed_keys) and not is_same:
        return dict(configured)
    check_allowed(stored, "The backbone of this run's checkpoint")
    typed = {key: value for key, value in configured.items() if f"backbone.{key}" in typed_keys}
    # No checkpoint stores this one, as it may change.
    applies = is_same or "type" not in stored
    free = {
        key: configured[key] for key in {"activation_checkpointing"} & set(configured) if applies
    }
    return complete_spec({**stored, **typed, **free})


def load_start(backbone: Backbone, start: OpenedModel) -> None:
    weights = start.network.state_dict()
    if difference := weights_difference(backbone, weights):
        raise InputError(
            f"init_from: {start.path} holds another architecture than the command asks for: "
            f"{difference}. Leave out backbone= and the keys that set its shape, and the model's "
            "own are used."
        )
    backbone.load_state_dict(weights)


@dataclass(frozen=True)
class Teaching:
    model: OpenedModel
    images: FaceDataset | None  # None stands for the training set

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """What a resumed run must match. Like the training set, both may move."""
        found = {"teacher.model (checksum and pixels)": self.model.digest()}
        if self.images is not None:
            found["teacher.data (fingerprint of names and content)"] = self.images.fingerprint
        return found


def open_teaching(teacher: TeacherConfig) -> Teaching | None:
    if teacher.model is None or not teacher.is_used:
        return None
    with about("teacher.model"):
        model = open_model(teacher.model)
    with about("teacher.data"):
        images = None if teacher.data is None else open_dataset(teacher.data, labelled=False)
    return Teaching(model, images)


def labelled_teaching_images(teacher: TeacherConfig) -> FaceDataset | None:
    """`teacher.data` with its labels, if it has any."""
    if teacher.is_used and teacher.data is not None:
        with suppress(InputError):
            return open_dataset(teacher.data)
    return None
