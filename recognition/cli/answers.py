"""`recognition compare`, `identify` and `embed`."""

import argparse
import json

import torch

from recognition.cli.options import (
    list_options,
    on_all_ranks,
    open_detector,
    open_finder,
    running,
)
from recognition.cli.outputs import check_outputs
from recognition.data import ImageSet, open_dataset, open_photo
from recognition.data.sources import open_images
from recognition.distributed import failing_together, rank
from recognition.errors import InputError
from recognition.inference.faces import cosine_of, face_pixels, no_face
from recognition.inference.finder import warn_if_unaligned
from recognition.inference.stored import write_embeddings
from recognition.inference.thresholds import Thresholds
from recognition.inference.verdicts import Limit, limit_for_pair
from recognition.models import open_model
from recognition.outputs import write_report
from recognition.tasks.identifying import Answer, Identifier, IdentifyOptions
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
    cosine = cosine_of(running(arguments).embedder(model).embed_here(torch.stack(pixels)))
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
    options = IdentifyOptions(
        far=arguments.far,
        threshold=arguments.threshold,
        min_quality=arguments.min_quality,
        gallery_model=arguments.gallery_model,
    )
    identifier = Identifier(
        open_model(arguments.model),
        arguments.model,
        arguments.gallery,
        open_detector(arguments),
        running(arguments),
        options,
        **list_options(arguments),
    )
    gallery, names, limit = identifier.gallery, identifier.names, identifier.limit
    remark(
        f"The gallery has {len(gallery.labels):,} faces of {len(names):,} people, such as "
        f"{', '.join(map(repr, names[:3]))}. Of those faces, {gallery.newly_embedded:,} had to be "
        "embedded."
    )
    written, status = {}, 0
    for photo in dict.fromkeys(arguments.sets):
        try:
            answers = identifier(photo)
        except InputError as error:
            remark(f"error: {error}")
            status = 1
            continue
        _print_answers(photo, answers)
        written[photo] = [answer.as_json() for answer in answers]
    if arguments.json:
        write_report(arguments.json, json.dumps(written, indent=1) + "\n")
    if limit.cosine is None:
        raise InputError(limit.basis)
    if limit.basis:
        say(limit.basis)
    return status


def _print_answers(photo: str, answers: list[Answer]) -> None:
    if not answers:
        say(f"{photo}: no face")
    for answer in answers:
        name = answer.identity or "nobody"
        if answer.verdict == "none":
            name = f"no verdict, but most like {answer.nearest}"
        left, top, right, bottom = map(round, answer.box)
        say(f"{photo}: {name} (cosine {answer.cosine:.4f}, at {left},{top} to {right},{bottom})")


def embed(arguments: argparse.Namespace) -> None:
    with on_all_ranks(arguments):
        with failing_together():
            model = open_model(arguments.model)
            images = open_images(*arguments.sets, **list_options(arguments))
            finder = open_finder(arguments)
            model = model if finder else model.tried_on(images)
            embedder = running(arguments).embedder(model)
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
