"""Scoring models on verification and identification sets."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from recognition.backbones import allowing_code
from recognition.distributed import choose_device, failing_together, gather_json, rank
from recognition.errors import InputError
from recognition.evaluation.metrics.outcome import Outcome
from recognition.evaluation.protocols.all_pairs import open_all_pairs, with_all_pairs
from recognition.evaluation.protocols.identification import open_identification
from recognition.evaluation.protocols.pair_verification import PairVerification
from recognition.evaluation.protocols.sets import (
    EvaluationSet,
    name_models,
    name_sets,
    open_evaluation_set,
)
from recognition.evaluation.report.comparison import compare as compare_outcomes
from recognition.evaluation.seen import ADVICE, Lineage
from recognition.inference.detector import FaceDetector
from recognition.inference.finder import FaceFinder, warn_if_unaligned
from recognition.inference.stored import StoredFaces
from recognition.models import find_model_folder, open_model
from recognition.runs.results import SEEN_KEY
from recognition.tasks.running import Running, open_enroller
from recognition.terminal import printable

logger = logging.getLogger(__name__)
_Path = str | os.PathLike[str]
_IF_LARGER = "Give evaluate detector=FaceDetector(), or aligned=True if they are aligned already."


class Figures(dict[str, Any]):
    """One set's figures, under the keys of `recognition evaluate --json`."""

    @property
    def accuracy(self) -> float | None:
        return self.get("accuracy")

    @property
    def auc(self) -> float | None:
        return self.get("auc")

    @property
    def eer(self) -> float | None:
        return self.get("eer")


@dataclass(frozen=True, kw_only=True)
class Request:
    """Models and sets are paths, or name=path."""

    models: Sequence[str]
    sets: Sequence[str]
    all_pairs: bool = False
    one_to_many: bool = False
    gallery: str | None = None
    probes: str | None = None
    gallery_model: str | None = None
    lists: Mapping[str, Any] = field(default_factory=dict)  # the options of `open_dataset`

    def __post_init__(self) -> None:
        if bool(self.gallery) != bool(self.probes):
            raise InputError("Identification needs both --gallery and --probes.")
        if not self.sets and not self.probes:
            raise InputError("Name a SET to evaluate on, or give --gallery and --probes.")
        if self.all_pairs and not self.sets:
            raise InputError("--all-pairs scores the pairs of a SET. Name one, or leave it out.")
        if self.probes or self.all_pairs:
            return
        if self.lists.get("path_column") or self.lists.get("label_column"):
            raise InputError(
                "Columns are named for --gallery and --probes, which are not given, or for "
                "--all-pairs."
            )
        if self.lists.get("labels_from"):
            raise InputError(
                "--labels-from is for --gallery and --probes. For a SET, add --all-pairs."
            )


class Evaluation:
    """Making one opens and checks everything. All ranks make it, and go through `figures`."""

    def __init__(self, request: Request, running: Running, finder: FaceFinder | None) -> None:
        self._request, self._running = request, running
        with failing_together():
            self.paths = name_models(request.models)
            self.sets = self._open_sets()
            self._open_models(are_aligned=not finder)
        with failing_together():
            self._seen = _seen(self.paths, self.sets, not finder) if rank() == 0 else set()
        self.seems_unaligned = False
        if finder:
            self.sets = {name: scored.with_faces(finder) for name, scored in self.sets.items()}
        else:
            self.seems_unaligned = warn_if_unaligned(self._unchecked_images())
        self.outcomes: dict[str, dict[str, Outcome]] = {}  # by set and by model

    def figures(self) -> Iterator[tuple[str, Figures]]:
        """Scores each set in turn. Only the first rank gets anything."""
        for name, scored in self.sets.items():
            self.outcomes[name] = {title: self._score(title, name, scored) for title in self.paths}
            if rank() == 0:
                yield name, Figures(compare_outcomes(self.outcomes[name]))

    def _score(self, title: str, name: str, scored: EvaluationSet) -> Outcome:
        outcome = scored.run(
            self._embedders[title], printable(f"{title} on {name}"), self._enroller
        )
        outcome.details[SEEN_KEY] = (title, name) in self._seen
        outcome.protocol += f" Mirror images: {'added' if self._running.mirror else 'no'}."
        if old := self._request.gallery_model:
            outcome.protocol += f" The gallery, or each pair's first image, is by {Path(old).name}."
        return outcome

    def _unchecked_images(self) -> list[Any]:
        return [images for scored in self.sets.values() for images in scored.unchecked_images()]

    def _open_models(self, are_aligned: bool) -> None:
        galleries = (getattr(scored, "gallery", None) for scored in self.sets.values())
        stored = next((found for found in galleries if isinstance(found, StoredFaces)), None)
        faces = self._unchecked_images() if are_aligned else []
        models = {}
        for path in self.paths.values():
            model = open_model(path).tried_on(faces[0]) if faces else open_model(path)
            models[path] = model.as_in(stored.model if stored else None)
        embedder = self._running.embedder
        self._embedders = {title: embedder(models[path]) for title, path in self.paths.items()}
        maker = open_enroller(self._request.gallery_model, models, stored)
        self._enroller = embedder(maker) if maker else None

    def _open_sets(self) -> dict[str, EvaluationSet]:
        request = self._request
        paths = name_sets([*request.sets, *filter(None, [request.probes])])
        if not (request.gallery and request.probes):
            return {name: self._open_set(path) for name, path in paths.items()}
        name, probes = paths.popitem()
        sets = {name: self._open_set(path) for name, path in paths.items()}
        # Beside other sets, the folder of images is that of their pair lists.
        lists = {**request.lists, "images": None} if request.sets else request.lists
        return sets | {name: open_identification(request.gallery, probes, **lists)}

    def _open_set(self, path: str) -> EvaluationSet:
        request = self._request
        try:
            if request.all_pairs:
                return open_all_pairs(path, **request.lists)
            found = open_evaluation_set(path, request.lists.get("images"), request.one_to_many)
            return with_all_pairs(found) if isinstance(found, PairVerification) else found
        except InputError as error:
            if path and (
                find_model_folder(path) or path.lower().endswith((".onnx", ".pt", ".pth"))
            ):
                advice = f"If {path} is a model, write --compare before it."
                raise InputError(f"{error}\n{advice}") from error
            raise


def _seen(
    paths: dict[str, str], sets: dict[str, EvaluationSet], are_aligned: bool
) -> set[tuple[str, str]]:
    """The models and sets that share people. Each is warned of."""
    seen = set()
    for model, lineage in zip(paths, map(Lineage, paths.values()), strict=True):
        for name, scored in sets.items():
            images = scored.unchecked_images()
            people = [person for part in images for person in getattr(part, "class_names", ())]
            people += scored.pair_set.people if isinstance(scored, PairVerification) else []
            if proof := lineage.found_in(name, people, images if are_aligned else []):
                logger.warning(f"{proof} The figures of {model} on it are too good. {ADVICE}")
                seen.add((model, name))
    return seen


def evaluate(
    model: _Path,
    sets: _Path | Iterable[_Path] = (),
    *,
    compare: Iterable[_Path] = (),
    all_pairs: bool = False,
    gallery: _Path | None = None,
    probes: _Path | None = None,
    images: _Path | None = None,
    detector: FaceDetector | None = None,
    aligned: bool = False,
    device: str | torch.device = "auto",
    batch_size: int = 64,
    allow_code: Iterable[str] = (),
) -> dict[str, Figures]:
    """By each set's name, the figures that `recognition evaluate --json` writes.

    The keywords are that command's options. In a process group, all ranks call it.
    """

    def texts(paths: _Path | Iterable[_Path]) -> list[str]:
        listed = [paths] if isinstance(paths, str | os.PathLike) else paths
        return [os.fspath(path) for path in listed]

    request = Request(
        models=texts(model) + texts(compare),
        sets=texts(sets),
        all_pairs=all_pairs,
        gallery=None if gallery is None else os.fspath(gallery),
        probes=None if probes is None else os.fspath(probes),
        lists={"images": images},
    )
    running = Running(
        device=choose_device() if device == "auto" else torch.device(device),
        batch_size=batch_size,
        if_larger=None if aligned else _IF_LARGER,
    )
    with allowing_code(allow_code):
        evaluation = Evaluation(request, running, FaceFinder(detector) if detector else None)
    of_first_rank = gather_json(dict(evaluation.figures()))[0]
    return {name: Figures(figures) for name, figures in of_first_rank.items()}
