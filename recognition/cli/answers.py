"""`recognition compare` and `recognition identify`."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from recognition.cli.faces import add_aligned_option, open_detector
from recognition.cli.options import (
    MODEL_HELP,
    add_command,
    add_inference_options,
    add_list_options,
    check_output_file,
    embedder_for,
    list_options,
    number_within,
    user_path,
)
from recognition.errors import InputError
from recognition.files import write_text_atomically
from recognition.printing import remark, say

if TYPE_CHECKING:
    from recognition.inference.thresholds import Cutoff
    from recognition.models import OpenedModel


def register(commands: Any) -> None:
    add = add_command(commands, "compare", _compare, "say whether two photographs show one person")
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("photos", nargs=2, metavar="PHOTO")
    _add_shared_options(add, 0.001, "the share of pairs of two people that may pass")

    add = add_command(commands, "identify", _identify, "name each face in some photographs")
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("sets", nargs="+", metavar="PHOTO")
    add("--gallery", required=True, metavar="PEOPLE", help="a folder for each person, or a list")
    add("--json", type=user_path, metavar="FILE", help="write the answers")
    add_list_options(add)
    _add_shared_options(add, 0.01, "the share of strangers who may get a name")


def _add_shared_options(add: Any, far: float, meaning: str) -> None:
    add("--threshold", type=number_within(-1, 1), metavar="COSINE", help="default: the model's")
    rate = number_within(1e-9, 0.5)
    add("--far", type=rate, default=far, metavar="RATE", help=f"{meaning} (default: %(default)s)")
    add_aligned_option(add)
    add_inference_options(add)


def _cutoff(model: "OpenedModel", arguments: argparse.Namespace, far: float) -> "Cutoff | None":
    from recognition.inference.thresholds import cutoff_at, usable_thresholds

    if arguments.threshold is not None:
        return None
    return cutoff_at(usable_thresholds(model.facts.thresholds, not arguments.no_flip), far)


def _compare(arguments: argparse.Namespace) -> None:
    import torch

    from recognition.data import open_photo
    from recognition.inference.recognizer import cosine_of, face_pixels, no_face
    from recognition.inference.thresholds import HOW_TO_CALIBRATE
    from recognition.models import open_model

    model, detector, pixels = open_model(arguments.model), open_detector(arguments), []
    for photo in map(open_photo, arguments.photos):
        faces = detector.search(photo) if detector else [None]
        if not faces:
            raise no_face(photo)
        if len(faces) > 1:
            remark(f"{photo.where} shows several faces. The large central one is compared.")
        pixels.append(face_pixels(photo, faces[0], model.network.image_size))
    cosine = cosine_of(embedder_for(model, arguments).embed_here(torch.stack(pixels)))
    cutoff = _cutoff(model, arguments, arguments.far)
    threshold = cutoff.cosine if cutoff else arguments.threshold
    if threshold is None:
        say(f"Cosine {cosine:.4f}")
        say(HOW_TO_CALIBRATE)
        return
    say(f"Cosine {cosine:.4f}: {'the same person' if cosine > threshold else 'different people'}")
    if cutoff:
        say(f"The threshold is {threshold:.4f}, for a FAR of {cutoff.far:g}, {cutoff.basis}.")


def _identify(arguments: argparse.Namespace) -> int:
    from recognition.data import open_dataset
    from recognition.inference.detection.sets import FaceFinder
    from recognition.inference.gallery import enrol
    from recognition.inference.thresholds import HOW_TO_CALIBRATE
    from recognition.models import open_model

    if arguments.json:
        check_output_file(arguments.json)
    model = open_model(arguments.model)
    people = open_dataset(arguments.gallery, **list_options(arguments))
    embedder, detector = embedder_for(model, arguments), open_detector(arguments)
    finder = FaceFinder(detector, skips_unreadable=True) if detector else None
    gallery = enrol(people, embedder, model.digest(), finder)
    # A stranger has a chance of a false match with each of the gallery's faces.
    enrolled = len(gallery.labels)
    cutoff = _cutoff(model, arguments, arguments.far / enrolled)
    threshold = cutoff.cosine if cutoff else arguments.threshold
    remark(
        f"The gallery has {enrolled:,} faces of {len(set(gallery.labels.tolist())):,} people, of "
        f"which {gallery.newly_embedded:,} had to be embedded."
    )
    answers: dict[str, list[dict[str, Any]]] = {}
    status = 0
    for photo in dict.fromkeys(arguments.sets):
        try:
            matches = gallery.identify(photo, embedder, detector)
        except InputError as error:
            remark(f"error: {error}")
            status = 1
            continue
        answers[photo] = [
            {
                "identity": own.name if threshold is not None and own.cosine > threshold else None,
                "cosine": own.cosine,
                "box": [round(value, 1) for value in own.box],
                "nearest": own.name,
            }
            for own in matches
        ]
        _print_answers(photo, answers[photo], threshold is not None)
    if cutoff:
        say(
            f"The threshold is {threshold:.4f}, so that about {100 * arguments.far:g}% of "
            f"strangers get a name: a FAR of {cutoff.far:.1e} for each face, {cutoff.basis}."
        )
    elif threshold is None:
        say(HOW_TO_CALIBRATE)
    if arguments.json:
        write_text_atomically(arguments.json, json.dumps(answers, indent=1) + "\n")
    return status


def _print_answers(photo: str, answers: list[dict[str, Any]], has_threshold: bool) -> None:
    if not answers:
        say(f"{photo}: no face")
    for own in answers:
        name = (own["identity"] or "nobody") if has_threshold else f"most like {own['nearest']}"
        left, top, right, bottom = map(round, own["box"])
        say(f"{photo}: {name} (cosine {own['cosine']:.4f}, at {left},{top} to {right},{bottom})")
