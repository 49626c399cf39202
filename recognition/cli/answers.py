"""`recognition compare`, `identify` and `embed`."""

import argparse
import json
from pathlib import Path
from typing import Any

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
from recognition.data import open_dataset, open_photo
from recognition.data.index.cache import uncached
from recognition.data.sources import open_images
from recognition.distributed import failing_together, rank
from recognition.errors import InputError
from recognition.evaluation.seen import Lineage
from recognition.files import write_text_atomically
from recognition.inference.finder import warn_if_unaligned
from recognition.inference.gallery import Gallery, enrol, stored_gallery
from recognition.inference.recognizer import cosine_of, face_pixels, no_face
from recognition.inference.stored import StoredFaces, open_stored, write_embeddings
from recognition.inference.thresholds import Thresholds, how_to_calibrate, thresholds_of_all_pairs
from recognition.models import OpenedModel, Threshold, open_model
from recognition.terminal import remark, say

# Without --far, thin evidence may raise the rate this far. Beyond it, there is no answer.
_HIGHEST_RATE = 0.25


def _threshold(
    thresholds: Thresholds, asked: float | None, usual: float, chances: float, promise: str
) -> tuple[Threshold | None, str]:
    """The one for a question on which a stranger has `chances`, and what to say of it."""
    far = (asked or usual) / chances
    advice = f"{how_to_calibrate(far)} Or give --threshold COSINE."
    if not thresholds:
        return None, f"There is no verdict, as this model has no stored threshold. {advice}"
    found = thresholds.at(far)
    rate, lack = found.far * chances, f"too little evidence for a rate of {asked or usual:g}"
    if found.far > far and (asked or rate > _HIGHEST_RATE or not found.people):
        return None, f"There is no verdict, as {found.set} is {lack}. {advice}"
    words = f"The threshold is {found.cosine:.4f}"
    if not found.people:
        return found, f"{words}, from {found.set}. It records no evidence for any rate. {advice}"
    words += f", {promise.format(rate=rate, percent=100 * rate)}, measured on {found.set}"
    words += f" ({found.people:,} people)."
    return found, f"{words} They are {lack}. {how_to_calibrate(far)}" if found.far > far else words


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
    threshold, basis = arguments.threshold, ""
    if threshold is None:
        stored = Thresholds(model.facts.thresholds, not arguments.no_flip)
        found, basis = _threshold(stored, arguments.far, 0.001, 1, "for a FAR of {rate:g}")
        threshold = found.cosine if found else None
    if threshold is None:
        say(f"Cosine {cosine:.4f}")
    else:
        verdict = "the same person" if cosine > threshold else "different people"
        say(f"Cosine {cosine:.4f}: {verdict}")
    if basis:
        say(basis)


def identify(arguments: argparse.Namespace) -> int:
    check_outputs(arguments)
    model, stored = open_model(arguments.model), open_stored(arguments.gallery)
    maker = open_enroller(arguments, {arguments.model: model}, stored)
    embedder, detector = embedder_for(model, arguments), open_detector(arguments)
    enroller = embedder_for(maker, arguments) if maker else None
    if stored:
        gallery = stored_gallery(stored, arguments.min_quality)
    else:
        with uncached(Path(arguments.gallery).expanduser().resolve()):
            people = open_dataset(arguments.gallery, **list_options(arguments))
        digest = (maker or model).whole_digest()
        gallery = enrol(people, enroller or embedder, digest, detector, arguments.min_quality)
    remark(
        f"The gallery has {len(gallery.labels):,} faces of {len(set(gallery.labels.tolist())):,} "
        f"people, of which {gallery.newly_embedded:,} had to be embedded."
    )
    found, basis = None, ""
    if arguments.threshold is None:
        thresholds = _thresholds_for(gallery, model, arguments)
        promise = "or more for some faces, so that at most {percent:.3g}% of strangers get a name"
        found, basis = _threshold(thresholds, arguments.far, 0.01, gallery.chances, promise)
    answers: dict[str, list[dict[str, Any]]] = {}
    status = 0
    for photo in dict.fromkeys(arguments.sets):
        try:
            matches = gallery.identify(photo, embedder, detector, enroller)
        except InputError as error:
            remark(f"error: {error}")
            status = 1
            continue
        answers[photo] = []
        for name, cosine, box, row in matches:
            limit = found.cosine + gallery.surcharge(row, thresholds) if found else None
            limit = arguments.threshold if limit is None else limit
            answers[photo].append(
                {
                    "identity": name if limit is not None and cosine > limit else None,
                    "cosine": cosine,
                    "threshold": limit,
                    "box": [round(value, 1) for value in box],
                    "nearest": name,
                }
            )
        _print_answers(photo, answers[photo])
    if basis:
        say(basis)
    if arguments.json:
        write_text_atomically(arguments.json, json.dumps(answers, indent=1) + "\n")
    return status


def _thresholds_for(
    gallery: Gallery, model: OpenedModel, arguments: argparse.Namespace
) -> Thresholds:
    """The model's, unless they fall short and the gallery's own people are more evidence."""
    mirror, people = not arguments.no_flip, gallery.people
    stored = Thresholds(model.facts.thresholds, mirror)
    lowest = min((far for far, threshold in stored.items() if threshold.people), default=1)
    if lowest * gallery.chances <= (arguments.far or 0.01):
        return stored
    measured = thresholds_of_all_pairs(gallery.embeddings, gallery.labels, "the gallery", mirror)
    is_better = any(
        threshold.far < lowest and threshold.far * gallery.chances <= _HIGHEST_RATE
        for threshold in measured
    )
    images = [] if isinstance(people, StoredFaces) else [people]
    if is_better and not Lineage(arguments.model).found_in("", people.class_names, images):
        return Thresholds(measured, mirror)
    return stored


def _print_answers(photo: str, answers: list[dict[str, Any]]) -> None:
    if not answers:
        say(f"{photo}: no face")
    for answer in answers:
        name = answer["identity"] or "nobody"
        name = f"most like {answer['nearest']}" if answer["threshold"] is None else name
        left, top, right, bottom = map(round, answer["box"])
        say(f"{photo}: {name} (cosine {answer['cosine']:.4f}, at {left},{top} to {right},{bottom})")


def embed(arguments: argparse.Namespace) -> None:
    with on_all_ranks(arguments):
        with failing_together():
            embedder = embedder_for(model := open_model(arguments.model), arguments)
            images = open_images(*arguments.sets, **list_options(arguments))
            finder = open_finder(arguments)
        if finder:
            images = finder.faces(images)
        else:
            warn_if_unaligned([images])
        write_embeddings(embedder, images, arguments.out, model.whole_digest())
        if rank() == 0:
            count = f"{len(images):,} embeddings of {embedder.embedding_dim} numbers"
            say(f"Wrote {count} to {arguments.out}")
