"""`recognition data align`, `cluster`, `audit` and `merge`."""

import argparse
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from recognition.cli.arguments import FILE
from recognition.cli.options import (
    list_options,
    on_all_ranks,
    open_detector,
    open_finder,
    running,
)
from recognition.cli.outputs import check_output, check_outputs
from recognition.curation.align import align_album
from recognition.curation.audit import AuditOptions, TestSet, audit, open_people
from recognition.curation.cluster import cluster, threshold_for
from recognition.curation.findings import EXCLUSIONS_FILE, REVIEW_FILE, write_findings
from recognition.curation.judging.verdicts import Reason
from recognition.curation.merging.catalogue import Sources
from recognition.curation.merging.merge import CACHE, PAGE_FILE, TABLE_FILE, Merge
from recognition.curation.review import MOST_ENTRIES, Entry, Section, Shown, review_page
from recognition.curation.store import FOUND, Store
from recognition.data import ImageSet, open_dataset, open_images
from recognition.data.files import ImageFiles
from recognition.data.formats.built_in import is_demo
from recognition.data.sources import resolve_source
from recognition.data.text.paths import format_rows, listed_path
from recognition.data.trees.folders import ALIGN_PAGE, ALIGN_REVIEW
from recognition.data.views import ChosenImages, FacesInPhotos, MixedDataset
from recognition.distributed import choose_device, failing_together, rank
from recognition.errors import InputError
from recognition.evaluation.protocols.sets import name_sets
from recognition.files import remove, write_text_atomically
from recognition.inference.embedder import Embedder
from recognition.inference.finder import FaceFinder, warn_if_unaligned
from recognition.inference.neighbours import members_of
from recognition.inference.thresholds import Thresholds
from recognition.models import OpenedModel, open_model
from recognition.outputs import OutputFolder
from recognition.terminal import ResultTable, print_table, say

_TYPICAL, _DOUBTFUL = 7, 3
_PRINTED_ROWS = 5


def align_faces(arguments: argparse.Namespace) -> None:
    source, out = resolve_source(arguments.photos), arguments.destination
    check_outputs(arguments)
    model = None if arguments.model is None else open_model(arguments.model)
    embedder, digest, device = None, "", choose_device(arguments.device)
    if model is not None:
        embedder = Embedder(model.network_on(device), device, flip=False)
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
    if result.spared:
        say(
            f"{len(result.spared):,} face(s) that you changed, such as {result.spared[0]}, stay as "
            "they are. Delete one to have it made anew, or removed."
        )
    if counts["no face"]:
        say(f"{counts['no face']:,} photograph(s) with no face are left out.")
    if result.errors:
        say(
            f"{len(result.errors):,} unreadable file(s) are left out. The first: {result.errors[0]}"
        )
    if counts.total() > counts["aligned"]:
        page = f", and shown in {out / ALIGN_PAGE}" if (out / ALIGN_PAGE).exists() else ""
        say(f"They are listed in {out / ALIGN_REVIEW}{page}.")
    if not counts["aligned"]:
        raise InputError(f"No face was found in {source}. Check the photographs.")


def cluster_faces(arguments: argparse.Namespace) -> None:
    out, page = arguments.out, arguments.out.with_suffix(".html")
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out {out} must end in .csv.")
    with on_all_ranks(arguments):
        with failing_together():
            check_output(page, FILE, arguments)
            model, files = (
                open_model(arguments.model),
                open_images(arguments.images, **list_options(arguments)),
            )
            if not isinstance(files, ImageFiles) or is_demo(files.source):
                raise InputError(
                    f"A list cannot name the images in {files.source}. Give loose files."
                )
            finder = open_finder(arguments)
            model = model if finder else model.tried_on(files)
        with _scratch_store(model, arguments, finder) as store:
            records = store.embed(files)
    if not len(records):
        return
    start, found = os.path.relpath(files.root, out.parent.resolve()), records["state"] == FOUND

    def path_of(name: str) -> str:
        return listed_path(os.path.normpath(Path(start, name)))

    faces = (
        FacesInPhotos(files, records["landmarks"])
        if finder
        else ChosenImages(files, np.flatnonzero(found).data)
    )
    warn_if_unaligned([] if finder else [faces])
    embeddings = torch.from_numpy(records["embedding"][found])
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


@contextmanager
def _scratch_store(
    model: OpenedModel, arguments: argparse.Namespace, finder: FaceFinder | None = None
) -> Iterator[Store]:
    """Beside the output. It outlasts only a job that may be run again as it is."""
    folder = arguments.out.with_name(f".{arguments.out.name}.embeddings")
    is_first = rank() == 0
    try:
        yield Store(folder, running(arguments).embedder(model), model.whole_digest(), finder)
    except InputError:
        remove(folder)
        raise
    if is_first:
        remove(folder)


def _cluster_threshold(
    model: OpenedModel, embeddings: Tensor, arguments: argparse.Namespace
) -> float:
    if arguments.threshold is not None:
        return arguments.threshold
    stored = Thresholds(model.facts.thresholds, not arguments.no_flip)
    threshold, basis = threshold_for(embeddings, stored, arguments.images)
    say(
        f"--threshold {threshold:.4f}, {basis}. To split more or join more, run this again with "
        "--overwrite and a higher or lower one."
    )
    return threshold


def _page(faces: ImageSet, embeddings: Tensor, labels: np.ndarray, names: Sequence[str]) -> str:
    members, entries = members_of(labels), []
    for label, name in enumerate(names[:MOST_ENTRIES]):
        rows = embeddings[members[label]].float()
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
    with ExitStack() as scratch:
        _audit_faces(arguments, scratch)


def _audit_faces(arguments: argparse.Namespace, scratch: ExitStack) -> None:
    out = arguments.out
    with on_all_ranks(arguments):
        with failing_together():
            model = open_model(arguments.model)
            dataset = open_dataset(arguments.source, **list_options(arguments))
            sets = {name: open_people(path) for name, path in name_sets(arguments.against).items()}
            if dataset.num_classes < 2:
                raise InputError(
                    f"{dataset.source} holds one identity. An audit compares two or more."
                )
            model = model.tried_on(dataset)
        warn_if_unaligned([dataset])
        store = scratch.enter_context(_scratch_store(model, arguments))
        found = {name: store.test_people(people) for name, people in sets.items()}
        faces = store.embed(dataset)
    if not len(faces):  # The other ranks leave, as deciding can take longer than they would wait.
        return
    tested = {name: TestSet(sets[name], people) for name, people in found.items() if people}
    options = AuditOptions(arguments.top, arguments.margin, arguments.same_person)
    findings = audit(dataset, faces, tested, store, options)
    write_findings(out, findings, dataset)
    say(f"{len(dataset):,} images of {dataset.num_classes:,} identities.")
    for finding in findings:
        rows = [
            [finding.subject(n), *row[1:]] for n, row in enumerate(finding.rows[:_PRINTED_ROWS])
        ]
        title = f"{finding.name}.csv: {finding.excluded:,} excluded"
        print_table(ResultTable(title, finding.header, rows))
    print()
    say(f"Review them by eye in {out / REVIEW_FILE}.")
    say(f"To take them as they are, train with data.exclude={out / EXCLUSIONS_FILE}")
    say("`recognition data merge` mends such faults, and so keeps more of the images.")


def merge_faces(arguments: argparse.Namespace) -> None:
    with ExitStack() as claim:
        _merge_faces(arguments, claim)


def _merge_faces(arguments: argparse.Namespace, claim: ExitStack) -> None:
    out, job = arguments.out, None
    with on_all_ranks(arguments):
        with failing_together():
            model, finder = open_model(arguments.model), open_finder(arguments)
            sets = open_dataset(arguments.sets, sequential=True, **list_options(arguments))
            mix = sets if isinstance(sets, MixedDataset) else MixedDataset([sets])
            for part in mix.parts:
                if out.is_relative_to(part.source):
                    raise InputError(
                        f"{out} lies in {part.source}, which must not change. Write elsewhere."
                    )
            test_sets = list(map(open_people, arguments.against))
            if rank() == 0:
                folder = claim.enter_context(OutputFolder(out, "merge").claimed())
                table = resolve_source(arguments.decisions) if arguments.decisions else None
                job = Merge(Sources(mix, arguments.sets), folder, table, arguments.overwrite)
            model = model if finder else model.tried_on(mix)
        warn_if_unaligned([] if finder else mix.parts)
        embedder = running(arguments).embedder(model)
        store = Store(out / CACHE / "embeddings", embedder, model.whole_digest(), finder)
        tested = [store.test_people(people) for people in test_sets]
        faces = store.embed(mix)
    if job is None:  # The other ranks leave, as deciding can take longer than they would wait.
        return
    merged = job.finish(store, faces, list(filter(None, tested)))
    decisions, packed = merged.decisions, merged.packed
    counts = enumerate(np.bincount(decisions.reason))
    rows = [[str(Reason(reason)), f"{count:,}"] for reason, count in counts if count]
    title = f"{len(mix):,} images under {mix.num_classes:,} labels"
    print_table(ResultTable(title, ["reason", "images"], rows))
    if decisions.waiting:
        say(f"{decisions.waiting:,} of your edits wait for images that are not in the sets now.")
    if decisions.overruled:
        say(
            f"{decisions.overruled:,} image(s) that you kept show people of --against, and are "
            "dropped. To keep one all the same, change its row again."
        )
    say(f"Packed {packed.images:,} images of {packed.classes:,} people in {out}")
    say(f"Look over the closest calls in {out / PAGE_FILE}. {out / TABLE_FILE} has every decision.")
