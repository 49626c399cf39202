"""`recognition data align`, `cluster` and `audit`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from recognition.cli.arguments import FILE
from recognition.cli.options import (
    embedder_for,
    list_options,
    on_all_ranks,
    open_detector,
    open_finder,
)
from recognition.cli.outputs import check_output, check_outputs
from recognition.curation.align import align_album
from recognition.curation.audit import audit, open_people
from recognition.curation.cluster import cluster, estimate_threshold, far_for
from recognition.curation.findings import (
    EXCLUSIONS_FILE,
    REVIEW_FILE,
    cell_text,
    rank_findings,
    write_findings,
)
from recognition.curation.review import MOST_ENTRIES, Entry, Members, Section, Shown, review_page
from recognition.data import ImageSet, open_dataset, open_images
from recognition.data.formats.built_in import is_demo
from recognition.data.formats.files import ALIGN_REVIEW, ALIGN_SHEET, ImageFiles
from recognition.data.images import check_aligned
from recognition.data.sources import resolve_source
from recognition.data.text.paths import format_rows, listed_path
from recognition.data.views import ChosenImages
from recognition.distributed import choose_device, failing_together, rank
from recognition.errors import InputError
from recognition.evaluation.protocols.sets import name_sets
from recognition.files import write_text_atomically
from recognition.inference.embedder import Embedder
from recognition.inference.finder import FaceFinder, faces_at, warn_if_unaligned
from recognition.inference.subjects import readable, survey
from recognition.inference.thresholds import Thresholds
from recognition.models import OpenedModel, open_model
from recognition.terminal import ResultTable, print_table, say

_TYPICAL, _DOUBTFUL = 7, 3
_PRINTED_ROWS = 5


def align_faces(arguments: argparse.Namespace) -> None:
    source, out = resolve_source(arguments.photos), arguments.destination
    check_outputs(arguments)
    model = None if arguments.model is None else open_model(arguments.model)
    embedder, digest, device = None, "", choose_device(arguments.device)
    if model is not None:
        # To tell the people in one photograph apart, the mirror image is not worth its time.
        embedder = Embedder(model.network.to(device), device, flip=False)
        digest = model.whole_digest()
    detector = open_detector(arguments)
    result = align_album(
        source, out, detector, embedder, digest, arguments.workers, arguments.overwrite
    )
    counts = result.counts
    if result.done_before:
        say(f"{result.done_before:,} photographs were done before.")
    if result.removed:
        say(f"{result.removed:,} photograph(s) have left {source}, and their faces are removed.")
    say(f"{counts['aligned']:,} faces are in {out}, of which {counts['doubtful']:,} are doubtful.")
    if counts["no face"]:
        say(f"{counts['no face']:,} photograph(s) with no face are left out.")
    if result.errors:
        say(
            f"{len(result.errors):,} unreadable file(s) are left out. The first: {result.errors[0]}"
        )
    if counts.total() > counts["aligned"]:
        sheet = f", and shown in {out / ALIGN_SHEET}" if (out / ALIGN_SHEET).exists() else ""
        say(f"They are listed in {out / ALIGN_REVIEW}{sheet}.")
    if not counts["aligned"]:
        raise InputError(f"No face was found in {source}. Check the photographs.")


def cluster_faces(arguments: argparse.Namespace) -> None:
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

    finder = open_finder(arguments)
    faces, embeddings = _embed_main_faces(files, finder, embedder_for(model, arguments))
    labels = cluster(embeddings, _cluster_threshold(model, embeddings, arguments))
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


def _embed_main_faces(
    files: ImageSet, finder: FaceFinder | None, embedder: Embedder
) -> tuple[ImageSet, Tensor]:
    """Of the images that are readable and show one."""
    if finder and finder.file:
        return (listed := finder.faces(files)), embedder.unit_embeddings(listed)
    detector, points, rows = (
        finder.detector if finder else None,
        np.full((len(files), 5, 2), np.nan),
        [],
    )
    for index, found in readable(
        survey(files, range(len(files)), detector, embedder, "Embedding", 1)
    ):
        if not detector and embedder.if_larger:
            size, where = embedder.model.image_size, files.describe(index)
            check_aligned(found.size, size, where, embedder.if_larger)
        if found.faces:
            points[index] = found.faces[0].landmarks
            rows.append(found.embeddings[0])
    faces = faces_at(files, points, "show no face or are unreadable")
    warn_if_unaligned([] if detector else [ChosenImages(files, faces.kept.tolist())])
    return faces, torch.from_numpy(np.stack(rows))


def _cluster_threshold(
    model: OpenedModel, embeddings: Tensor, arguments: argparse.Namespace
) -> float:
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


def _page(faces: ImageSet, embeddings: Tensor, labels: np.ndarray, names: Sequence[str]) -> str:
    members, entries = Members(labels), []
    for label, name in enumerate(names[:MOST_ENTRIES]):
        rows = embeddings[members[label]]
        order = members[label][(rows @ rows.mean(0)).argsort(descending=True).numpy()].tolist()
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


def audit_faces(arguments: argparse.Namespace) -> None:
    out = arguments.out
    with on_all_ranks(arguments):
        is_first = rank() == 0
        with failing_together():
            embedder = embedder_for(open_model(arguments.model), arguments)
            dataset = open_dataset(arguments.source, **list_options(arguments))
            sets = {name: open_people(path) for name, path in name_sets(arguments.against).items()}
        warn_if_unaligned([dataset])
        result = audit(embedder, dataset, sets, arguments.same_person, arguments.margin)
    if not is_first:
        return
    findings = rank_findings(result, dataset, sets, arguments.top)
    write_findings(out, findings, f"Audit of {arguments.source}")
    print(
        f"{len(dataset):,} images of {dataset.num_classes:,} identities. Excluding at "
        f"--margin {result.margin:.3f} --same-person {result.same_person:.3f}"
    )
    for finding in findings:
        rows = [list(map(cell_text, row)) for row in finding.rows[:_PRINTED_ROWS]]
        for row, file in zip(rows, finding.files or [], strict=False):
            row[0] = file
        title = f"{finding.name}.csv: {finding.excluded:,} excluded"
        print_table(ResultTable(title, finding.header, rows))
    print()
    say(f"Review them by eye in {out / REVIEW_FILE}.")
    say(f"To take them as they are, train with data.exclude={out / EXCLUSIONS_FILE}")
