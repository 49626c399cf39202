"""The options by which every command finds the faces in photographs."""

import argparse
from typing import TYPE_CHECKING, Any

from recognition.cli.options import user_path
from recognition.errors import InputError

if TYPE_CHECKING:
    from recognition.inference.detection.detector import FaceDetector
    from recognition.inference.detection.sets import FaceFinder


def add_detector_option(add: Any, help: str = "YuNet's file, which is otherwise fetched") -> None:
    add("--detector", type=user_path, metavar="FILE", help=help)


def add_face_options(add: Any) -> None:
    add("--detect", action="store_true", help="find and align each photograph's main face")
    add_detector_option(add, "detect with this copy of YuNet, which is otherwise fetched")
    add("--landmarks", metavar="FILE", help="align each image by its line `image x1 y1 ... x5 y5`")
    add_aligned(add)


def add_aligned(add: Any) -> None:
    add("--aligned", action="store_true", help="the images are aligned faces, whatever their size")


def add_aligned_option(add: Any) -> None:
    add_aligned(add)
    # Abbreviations that --allow-code would make ambiguous.
    add("--a", "--al", dest="aligned", action="store_true", help=argparse.SUPPRESS)
    add_detector_option(add)


def open_detector(arguments: argparse.Namespace) -> "FaceDetector | None":
    """None if the command was told --aligned."""
    from recognition.inference.detection.detector import FaceDetector
    from recognition.inference.detection.yunet import YuNet

    if getattr(arguments, "aligned", False):
        if arguments.detector:
            raise InputError("--aligned says not to detect, and --detector says to. Give one.")
        return None
    network = YuNet(arguments.detector)
    network.keep_at_hand()
    return FaceDetector(find=network)


def open_finder(
    arguments: argparse.Namespace, skips_unreadable: bool = False
) -> "FaceFinder | None":
    """None if the images are aligned already."""
    from recognition.data.sources import resolve_source
    from recognition.inference.detection.sets import FaceFinder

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
