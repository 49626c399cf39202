"""`recognition data align`."""

import argparse
from typing import Any

from recognition.cli.faces import add_aligned_option, open_detector
from recognition.cli.options import (
    DEVICES,
    MODEL_HELP,
    add_allow_code,
    add_command,
    user_path,
)
from recognition.cli.outputs import RESUMED_FOLDER, check_outputs
from recognition.errors import InputError
from recognition.printing import say


def register(commands: Any) -> None:
    summary = "write the same tree of names, with the aligned face of each photograph"
    epilog = "The same command carries a stopped job on, and follows changes in PHOTOS."
    add = add_command(commands, "align", run, summary, epilog, destination=RESUMED_FOLDER)
    add("photos", type=user_path, metavar="PHOTOS", help="a folder, with one for each person")
    add("destination", type=user_path, metavar="DEST", help="a new folder")
    add("--model", help=f"choose the face most like the rest of its folder; {MODEL_HELP}")
    add_allow_code(add)
    add_aligned_option(add)
    add("--workers", type=int, metavar="N", help="default: one for each core")
    add("--device", choices=DEVICES, default="auto", help="for the model")


def run(arguments: argparse.Namespace) -> None:
    from recognition.data.formats.folders import ALIGN_REVIEW, ALIGN_SHEET
    from recognition.data.sources import resolve_source
    from recognition.distributed import choose_device
    from recognition.inference.album.align import align_album
    from recognition.inference.embedder import Embedder
    from recognition.models import open_model

    source, out = resolve_source(arguments.photos), arguments.destination.resolve()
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
