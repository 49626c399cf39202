"""From the options that commands share to what they describe."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from recognition.cli.outputs import check_outputs
from recognition.data.sources import resolve_source
from recognition.distributed import choose_device, failing_together, process_group, rank
from recognition.errors import InputError
from recognition.inference.detector import FaceDetector
from recognition.inference.finder import FaceFinder
from recognition.inference.yunet import YuNet
from recognition.tasks.running import Running


def list_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """As `open_dataset` and `open_images` take them."""
    names = vars(arguments).keys() & {"path_column", "label_column", "labels_from"}
    return {"images": arguments.folder, **{name: getattr(arguments, name) for name in names}}


def if_larger(arguments: argparse.Namespace) -> str | None:
    """How to tell this command what an image is that may be a whole photograph."""
    if arguments.aligned:
        return None
    how = (
        "Give --detect or --landmarks"
        if "detect" in arguments
        else "Run `recognition data align PHOTOS OUT`"
    )
    return f"{how} to align the faces. If they are aligned already, give --aligned."


def running(arguments: argparse.Namespace) -> Running:
    return Running(
        device=choose_device(arguments.device),
        batch_size=arguments.batch_size,
        mirror=not arguments.no_flip,
        if_larger=if_larger(arguments),
    )


@contextmanager
def on_all_ranks(arguments: argparse.Namespace) -> Iterator[None]:
    """Join torchrun's processes, if any. Only the first writes, and all hear if it cannot."""
    with process_group(choose_device(arguments.device)):
        with failing_together():
            if rank() == 0:
                check_outputs(arguments)
        yield


def open_detector(arguments: argparse.Namespace) -> FaceDetector | None:
    """None if the command was told --aligned."""
    if getattr(arguments, "aligned", False):
        if arguments.detector:
            raise InputError("--aligned says not to detect, and --detector says to. Give one.")
        return None
    network = YuNet(arguments.detector)
    network.keep_at_hand()
    return FaceDetector(find=network)


def open_finder(arguments: argparse.Namespace, skips_unreadable: bool = False) -> FaceFinder | None:
    """None if the images are aligned already."""
    if arguments.aligned and (arguments.detect or arguments.detector or arguments.landmarks):
        raise InputError("--aligned says that there is no face to find or align. Leave it out.")
    if arguments.detect or arguments.detector:
        if arguments.landmarks:
            raise InputError(
                "--landmarks gives the faces, so there is nothing to detect. Give one."
            )
        workers = getattr(arguments, "workers", None)
        return FaceFinder(open_detector(arguments), None, workers, skips_unreadable)
    return FaceFinder(file=resolve_source(arguments.landmarks)) if arguments.landmarks else None
