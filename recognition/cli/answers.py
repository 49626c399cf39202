"""`recognition compare`, `identify` and `embed`."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recognition.cli.options import (
    embedder_for,
    list_options,
    on_all_ranks,
    open_detector,
    open_enroller,
    open_finder,
)
from recognition.cli.outputs import check_outputs
from recognition.data import ImageSet, open_dataset, open_photo
from recognition.data.index.cache import uncached
from recognition.data.sources import open_images
from recognition.distributed import failing_together, rank
from recognition.errors import InputError
from recognition.evaluation.seen import Lineage
from recognition.inference.finder import warn_if_unaligned
from recognition.inference.gallery import Gallery, Match, enrol, stored_gallery
from recognition.inference.recognizer import cosine_of, face_pixels, no_face
from recognition.inference.stored import StoredFaces, open_stored, write_embeddings
from recognition.inference.thresholds import Thresholds
from recognition.inference.verdicts import Limit, limit_for_gallery, limit_for_pair
from recognition.models import OpenedModel, open_model
from recognition.outputs import write_report
from recognition.terminal import remark, say


def compare(arguments: argparse.Namespace) -> None:
    model, detector, pixels = open_model(arguments.model), open_detector(arguments), []
    for photo in map(open_photo, arguments.photos):
        faces = detector.search(photo) if detector else [None]
        if not faces:
            raise no_face(photo)
        if len(faces) > 1:
            remark(f"{photo.where} shows several faces. The large central one is compared.")
        pixels.append(face_pixels(photo, faces[0], model.network.image_size))
    cosine = cosine_of(embedder_for(model, arguments).embed_here(torch.stack(pixels)))
    limit = Limit(arguments.threshold)
    if arguments.threshold is None:
        stored = Thresholds(model.facts.thresholds, not arguments.no_flip)
        limit = limit_for_pair(stored, arguments.far)
    if limit.cosine is None:
        say(f"Cosine {cosine:.4f}")
    else:
        verdict = "the same person" if cosine > limit.cosine else "different people"
        say(f"Cosine {cosine:.4f}: {verdict}")
    if limit.basis:
        say(limit.basis)


def identify(arguments: argparse.Namespace) -> int:
    check_outputs(arguments)
    model, stored = open_model(arguments.model), open_stored(arguments.gallery)
    detector = open_detector(arguments)
    if stored:
        model = model.as_in(stored.model)
    else:
        with uncached(Path(arguments.gallery).expanduser().resolve()):
            people = open_dataset(arguments.gallery, **list_options(arguments))
        model = model if detector else model.tried_on(people)
    maker = open_enroller(arguments, {arguments.model: model}, stored)
    embedder = embedder_for(model, arguments)
    enroller = embedder_for(maker, arguments) if maker else None
    if stored:
        gallery = stored_gallery(stored, arguments.min_quality)
    else:
        digest = (maker or model).whole_digest()
        gallery = enrol(people, enroller or embedder, digest, detector, arguments.min_quality)
    names = [gallery.people.class_names[label] for label in np.unique(gallery.labels).tolist()]
    remark(
        f"The gallery has {len(gallery.labels):,} faces of {len(names):,} people, such as "
        f"{', '.join(map(repr, names[:3]))}. Of those faces, {gallery.newly_embedded:,} had to be "
        "embedded."
    )
    limit = _limit(gallery, model, arguments)
    answers: dict[str, list[dict[str, Any]]] = {}
    status = 0
    for photo in dict.fromkeys(arguments.sets):
        try:
            matches = gallery.identify(photo, embedder, detector, enroller)
        except InputError as error:
            remark(f"error: {error}")
            status = 1
            continue
        answers[photo] = [_answer(match, limit.for_face(gallery, match.row)) for match in matches]
        _print_answers(photo, answers[photo])
    if arguments.json:
        write_report(arguments.json, json.dumps(answers, indent=1) + "\n")
    if limit.cosine is None:
        raise InputError(limit.basis)
    if limit.basis:
        say(limit.basis)
    return status


def _limit(gallery: Gallery, model: OpenedModel, arguments: argparse.Namespace) -> Limit:
    if arguments.threshold is not None:
        return Limit(arguments.threshold)

    def was_trained_on() -> bool:
        images = [] if isinstance(gallery.people, StoredFaces) else [gallery.people]
        return bool(Lineage(arguments.model).found_in("", gallery.people.class_names, images))

    mirror = not arguments.no_flip
    stored = Thresholds(model.facts.thresholds, mirror)
    return limit_for_gallery(gallery, stored, arguments.far, mirror, was_trained_on)


def _answer(match: Match, threshold: float | None) -> dict[str, Any]:
    """With no verdict it has no `identity`, as null there means a stranger."""
    verdict: dict[str, str | None] = {"verdict": "none"}
    if threshold is not None and match.cosine > threshold:
        verdict = {"verdict": "known", "identity": match.name}
    elif threshold is not None:
        verdict = {"verdict": "stranger", "identity": None}
    return {
        **verdict,
        "cosine": match.cosine,
        "threshold": threshold,
        "box": [round(value, 1) for value in match.box],
        "nearest": match.name,
    }


def _print_answers(photo: str, answers: list[dict[str, Any]]) -> None:
    if not answers:
        say(f"{photo}: no face")
    for answer in answers:
        name = answer.get("identity") or "nobody"
        if answer["verdict"] == "none":
            name = f"no verdict, but most like {answer['nearest']}"
        left, top, right, bottom = map(round, answer["box"])
        say(f"{photo}: {name} (cosine {answer['cosine']:.4f}, at {left},{top} to {right},{bottom})")


def embed(arguments: argparse.Namespace) -> None:
    with on_all_ranks(arguments):
        with failing_together():
            model = open_model(arguments.model)
            images = open_images(*arguments.sets, **list_options(arguments))
            finder = open_finder(arguments)
            model = model if finder else model.tried_on(images)
            embedder = embedder_for(model, arguments)
            people = _listed_people(images, arguments) if rank() == 0 else None
        if finder:
            images = finder.faces(images)
        else:
            warn_if_unaligned([images])
        write_embeddings(embedder, images, arguments.out, model.whole_digest(), people)
        if rank() == 0:
            count = f"{len(images):,} embeddings of {embedder.embedding_dim} numbers"
            say(f"Wrote {count} to {arguments.out}")


def _listed_people(images: ImageSet, arguments: argparse.Namespace) -> dict[str, str] | None:
    """By image, its label, if the set has labels."""
    source, *others = arguments.sets
    if others:
        return None
    try:
        dataset = open_dataset(source, sequential=True, **list_options(arguments))
    except InputError:  # It has no labels.
        return None
    if len(dataset) < len(images):  # Some lie in nobody's folder, so the paths must speak.
        return None
    names = (dataset.class_names[label] for label in dataset.labels.tolist())
    paths = (dataset.wrappers + dataset.image_name(index) for index in range(len(dataset)))
    return dict(zip(paths, names, strict=True))
