"""`recognition embed`."""

import argparse
from typing import Any

from recognition.cli.faces import add_face_options, open_finder
from recognition.cli.options import (
    MODEL_HELP,
    add_command,
    add_inference_options,
    add_list_options,
    embedder_for,
    list_options,
    on_all_ranks,
    user_path,
)
from recognition.cli.outputs import FILE_OR_FOLDER
from recognition.printing import say


def register(commands: Any) -> None:
    summary = "write an embedding for each image"
    add = add_command(commands, "embed", run, summary, out=FILE_OR_FOLDER)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("images", metavar="IMAGES", help="a folder, a list, RecordIO or an image")
    add("sets", metavar="IMAGES", nargs="*", default=[], help="more of those")
    add(
        "--out",
        type=user_path,
        required=True,
        metavar="FILE.npz",
        help="gets paths, embeddings and norms; a new folder gets them as .npy files",
    )
    add_list_options(add, labels=False)
    add_face_options(add)
    add_inference_options(add)


def run(arguments: argparse.Namespace) -> None:
    from recognition.data.sources import open_several
    from recognition.distributed import failing_together, rank
    from recognition.inference.detection.unaligned import warn_if_unaligned
    from recognition.inference.embedding_files import write_embeddings
    from recognition.models import open_model

    with on_all_ranks(arguments):
        with failing_together():
            embedder = embedder_for(open_model(arguments.model), arguments)
            images = open_several([arguments.images, *arguments.sets], **list_options(arguments))
            finder = open_finder(arguments)
        if finder:
            images = finder.faces(images)
        else:
            warn_if_unaligned([images])
        write_embeddings(embedder, images, arguments.out)
        if rank() == 0:
            count = f"{len(images):,} embeddings of {embedder.embedding_dim} numbers"
            say(f"Wrote {count} to {arguments.out}")
