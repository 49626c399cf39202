"""The trained models that a run takes: that of `init_from`, and its teacher."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from recognition.backbones import ONNX, PIXEL_KEYS, Backbone, check_allowed, complete_spec
from recognition.config import Config, TeacherConfig, section_of
from recognition.data import FaceDataset, ImageSet, open_dataset
from recognition.errors import InputError, about
from recognition.models import OpenedModel, as_trainable, open_model
from recognition.models.load import empty_backbone, weights_difference
from recognition.runs.fingerprints import TEACHER_DIGEST


def open_start(
    config: Config, teaching: "Teaching | None" = None, faces: ImageSet | None = None
) -> OpenedModel:
    assert config.init_from
    with about("init_from"):
        if teaching and config.teacher.model == config.init_from:
            return as_trainable(teaching.model)
        return as_trainable(_open(config.init_from, config, faces))


def _open(path: str, config: Config, faces: ImageSet | None) -> OpenedModel:
    """An ONNX file that is to be trained may not say which pixels it takes. The backbone can."""
    pixels = {key: config.backbone[key] for key in PIXEL_KEYS if key in config.backbone}
    is_trained_graph = path == config.init_from and path.lower().endswith(".onnx")
    model = open_model(path, pixels if is_trained_graph else None)
    model = model.tried_on(faces) if faces else model
    model.check_usable()
    return model


def with_start(
    config: Config,
    teaching: "Teaching | None",
    settings: Mapping[str, Any],
    saved: Iterable[Path],
    faces: ImageSet,
) -> tuple[Config, OpenedModel | None]:
    """The config with the backbone that its models ask for, and the model to build that from.

    `settings` are those of the checkpoint to go on from, if any. `saved` are the run's checkpoints.
    """
    stored = section_of(settings, "backbone")
    if not config.init_from:
        is_free = not config.head.weight and not config.states("backbone.embedding_dim")
        taught = teaching.model.network.embedding_dim if teaching and is_free else math.inf
        if taught < config.backbone["embedding_dim"]:  # More numbers would only leave its space.
            length = {"embedding_dim": stored.get("embedding_dim", taught)}
            return replace(config, backbone=config.backbone | length), None
        return config, None
    if not stored:
        start = open_start(config, teaching, faces)
        return replace(config, backbone=_spec_for_start(config, start)), start
    chosen = replace(config, backbone=_with_stated_keys(stored, config))
    if stored["name"] != ONNX:
        return chosen, None
    for checkpoint in saved:  # Any of them has the graph.
        with suppress(InputError):
            return chosen, open_model(checkpoint, warn=False)
    return chosen, open_start(config, teaching)


def _spec_for_start(config: Config, start: OpenedModel) -> dict[str, Any]:
    """The configured backbone if the weights fit it, and otherwise the model's own."""
    assert start.spec is not None
    if start.spec["name"] == ONNX:
        if _with_stated_keys(start.spec, config) != start.spec:
            raise InputError(
                f"init_from: {start.path} is an ONNX graph, whose shape cannot change. Leave out "
                "backbone= and its keys."
            )
        return start.spec
    spec = {key: start.spec[key] for key in PIXEL_KEYS if key in start.spec} | config.backbone
    if weights_difference(empty_backbone(spec), start.network.state_dict()):
        return _with_stated_keys(start.spec, config)
    return complete_spec(spec)


def _with_stated_keys(stored: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """A stored spec, changed by what the user has stated about the backbone."""
    configured = config.backbone
    is_same = configured["name"] == stored["name"]
    if config.states("backbone", "backbone.name", "backbone.type") and not is_same:
        return dict(configured)
    check_allowed(stored, "The backbone of this run's checkpoint")
    stated = {key: value for key, value in configured.items() if config.states(f"backbone.{key}")}
    # No checkpoint stores this one, as it may change.
    applies = is_same or ("type" not in stored and stored["name"] != ONNX)
    free = {
        key: configured[key] for key in {"activation_checkpointing"} & set(configured) if applies
    }
    return complete_spec({**stored, **stated, **free})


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
        found = {TEACHER_DIGEST: self.model.digest()}
        if self.images is not None:
            found["teacher.data (fingerprint of names and content)"] = self.images.fingerprint
        return found


def open_teaching(config: Config, faces: ImageSet | None = None) -> Teaching | None:
    teacher = config.teacher
    if teacher.model is None or not teacher.is_used:
        return None
    with about("teacher.model"):
        model = _open(teacher.model, config, faces)
    with about("teacher.data"):
        images = None if teacher.data is None else open_dataset(teacher.data, labelled=False)
    return Teaching(model, images)


def labelled_teaching_images(teacher: TeacherConfig) -> FaceDataset | None:
    """`teacher.data` with its labels, if it has any."""
    if teacher.is_used and teacher.data is not None:
        with suppress(InputError):
            return open_dataset(teacher.data)
    return None
