"""Choosing the protocol for whatever a user names as a set."""

from pathlib import Path
from typing import TypeAlias

from recognition.evaluation.protocols.all_pairs import AllPairs
from recognition.evaluation.protocols.identification import Identification
from recognition.evaluation.protocols.ijb import is_ijb, open_ijb
from recognition.evaluation.protocols.pair_verification import PairVerification, open_checked_pairs
from recognition.evaluation.protocols.templates import TemplateVerification

# Each has `run(embedder, title)`, which all ranks call together for the same outcome.
# `with_faces(finder)` aligns its images, and `unchecked_images()` are those taken to be aligned.
EvaluationSet: TypeAlias = PairVerification | AllPairs | TemplateVerification | Identification


def open_evaluation_set(source: str, images: str | None = None) -> EvaluationSet:
    """`images` is the folder of a pair list's images, if they are not near it."""
    folder = Path(source).expanduser().absolute()
    return (
        open_ijb(folder) if is_ijb(folder) else PairVerification(open_checked_pairs(source, images))
    )
