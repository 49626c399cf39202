"""`recognition data cluster`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recognition.cli.faces import add_face_options, open_finder
from recognition.cli.options import (
    MODEL_HELP,
    add_command,
    add_inference_options,
    add_list_options,
    embedder_for,
    list_options,
    number_within,
    user_path,
)
from recognition.cli.outputs import FILE, check_output, check_outputs
from recognition.errors import InputError
from recognition.files import write_text_atomically
from recognition.printing import say

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

    from recognition.data import ImageSet
    from recognition.models import OpenedModel

_TYPICAL, _DOUBTFUL = 7, 3


def register(commands: Any) -> None:
    summary = "group unlabelled faces by person, into a training list"
    add = add_command(commands, "cluster", run, summary, out=FILE)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("images", metavar="IMAGES", help="a folder, or a list of paths")
    meaning = "a new list of path,label; FILE.html gets the groups' pictures"
    add("--out", type=user_path, required=True, metavar="FILE.csv", help=meaning)
    meaning = "groups join while their mean cosine is above this; default: from the model's"
    add("--threshold", type=number_within(-1, 1), metavar="COSINE", help=meaning)
    add_list_options(add, labels=False)
    add_face_options(add)
    add_inference_options(add)


def run(arguments: argparse.Namespace) -> None:
    import numpy as np

    from recognition.data import open_images
    from recognition.data.formats.demo import is_demo
    from recognition.data.formats.folders import ImageFiles
    from recognition.data.text.fields import format_rows, listed_path
    from recognition.data.tools.check import readable_images
    from recognition.inference.clustering import cluster
    from recognition.inference.detection.unaligned import warn_if_unaligned
    from recognition.models import open_model

    out, page = arguments.out, arguments.out.with_suffix(".html")
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out {out} must end in .csv.")
    check_outputs(arguments)
    check_output(page, FILE, arguments)
    model, files = (
        open_model(arguments.model),
        open_images(arguments.images, **list_options(arguments)),
    )
    if not isinstance(files, ImageFiles) or is_demo(files.source):
        raise InputError(f"A list cannot name the images in {files.source}. Give loose files.")
    start = os.path.relpath(files.root, out.parent.resolve())

    def path_of(name: str) -> str:
        return listed_path(os.path.normpath(Path(start, name)))

    finder = open_finder(arguments, skips_unreadable=True)
    faces = finder.faces(files) if finder else readable_images(files)
    warn_if_unaligned([] if finder else [faces])
    embeddings = embedder_for(model, arguments).unit_embeddings(faces)
    labels = cluster(embeddings, _threshold(model, embeddings, arguments))
    sizes = np.bincount(labels)
    names = [f"person_{number + 1:0{len(str(len(sizes)))}}" for number in range(len(sizes))]
    order = np.argsort(labels, kind="stable").tolist()
    rows = [(path_of(faces.image_name(index)), names[labels[index]]) for index in order]
    write_text_atomically(out, format_rows([("path", "label"), *rows], ","))
    write_text_atomically(page, _page(faces, embeddings, labels, names))
    say(
        f"{len(faces):,} faces make {len(sizes):,} people, of whom {np.sum(sizes == 1):,} have one "
        f"image. Wrote {out}; review it by eye in {page}."
    )
    if finder:
        say(
            "Only each photograph's main face was taken, and other faces are left out. The list "
            "names whole photographs, so give `data pack` the same option to align them."
        )


def _threshold(model: "OpenedModel", embeddings: "Tensor", arguments: argparse.Namespace) -> float:
    from recognition.inference.clustering import estimate_threshold, far_for
    from recognition.inference.thresholds import Thresholds

    if arguments.threshold is not None:
        return arguments.threshold
    stored, far = (
        Thresholds(model.facts.thresholds, not arguments.no_flip),
        far_for(len(embeddings)),
    )
    if stored and (found := stored.at(far)).far <= far and found.people:
        threshold, basis = found.cosine, f"for a FAR of {far:.1e}, measured on {found.set}"
    elif (estimate := estimate_threshold(embeddings)) is not None:
        threshold, basis = estimate, "estimated from these faces, as the model stores none for them"
    elif stored:
        threshold, basis = found.cosine, f"the highest that was measured on {found.set}"
    else:
        raise InputError(
            f"The faces in {arguments.images} are too alike to show how alike two people are. "
            "They may all be one person's. To group them all the same, give --threshold COSINE."
        )
    say(
        f"--threshold {threshold:.4f}, {basis}. To split more or join more, run this again with "
        "--overwrite and a higher or lower one."
    )
    return threshold


def _page(
    faces: "ImageSet", embeddings: "Tensor", labels: "np.ndarray", names: Sequence[str]
) -> str:
    from recognition.evaluation.audit.review import (
        MOST_ENTRIES,
        Entry,
        Members,
        Section,
        Shown,
        review_page,
    )

    members, entries = Members(labels), []
    for label, name in enumerate(names[:MOST_ENTRIES]):
        own = embeddings[members[label]]
        order = members[label][(own @ own.mean(0)).argsort(descending=True).numpy()].tolist()
        groups = [
            Shown("most typical", faces, order[:_TYPICAL]),
            Shown("least typical", faces, order[_TYPICAL:][-_DOUBTFUL:]),
        ]
        entries.append(Entry(f"{name}: {len(order):,} image(s)", groups))
    explanation = (
        f"The largest {len(entries):,} of {len(names):,}. Point at a face for its file's name. To "
        "mend a mistake, change that file's label in the list."
    )
    return review_page(f"The people in {faces.source}", [Section("Groups", explanation, entries)])
