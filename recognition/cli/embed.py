"""`recognition embed`."""

import argparse
from typing import Any

from recognition.cli.options import (
    MODEL_HELP,
    add_command,
    add_inference_options,
    check_writable,
    inference,
    user_path,
)
from recognition.printing import say


def register(commands: Any) -> None:
    summary = "write an embedding for each image"
    add = add_command(commands, "embed", run, summary)
    add("model", metavar="MODEL", help=MODEL_HELP)
    add("images", metavar="IMAGES", help="a folder, a list, RecordIO or one image")
    add(
        "--out",
        type=user_path,
        required=True,
        metavar="FILE.npz",
        help="gets paths, embeddings and norms; a new folder gets them as .npy files",
    )
    add(
        "--landmarks",
        type=user_path,
        metavar="FILE",
        help="align each image first, by its line `image x1 y1 ... x5 y5`",
    )
    add_inference_options(add)


def run(arguments: argparse.Namespace) -> None:
    from recognition.data import open_images
    from recognition.data.text.landmarks import with_landmarks
    from recognition.distributed import failing_together, rank
    from recognition.inference.embedding_files import write_embeddings

    with inference(arguments) as open_model:
        with failing_together():
            if rank() == 0:
                check_writable(arguments.out)
            embedder = open_model(arguments.model)
            images = open_images(arguments.images)
            if arguments.landmarks:
                images = with_landmarks(images, arguments.landmarks)
        write_embeddings(embedder, images, arguments.out)
        if rank() == 0:
            count = f"{len(images):,} embeddings of {embedder.embedding_dim} numbers"
            say(f"Wrote {count} to {arguments.out}")
