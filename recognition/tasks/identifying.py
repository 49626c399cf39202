"""Naming the faces in photographs, from a gallery."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np

from recognition.data import open_dataset
from recognition.data.index.cache import uncached
from recognition.data.photo import AnyPhoto
from recognition.evaluation.seen import Lineage
from recognition.inference.detector import FaceDetector
from recognition.inference.gallery import Match, enrol, stored_gallery
from recognition.inference.stored import StoredFaces, open_stored
from recognition.inference.thresholds import Thresholds
from recognition.inference.verdicts import Limit, limit_for_gallery
from recognition.models import OpenedModel
from recognition.storage import local_path
from recognition.tasks.running import Running, open_enroller


@dataclass(frozen=True, kw_only=True)
class Answer:
    """About one face."""

    verdict: Literal["known", "stranger", "none"]
    identity: str | None  # None unless the verdict is "known"
    cosine: float  # to the nearest face of the gallery
    threshold: float | None
    box: tuple[float, ...]  # left, top, right, bottom
    nearest: str  # the person of that face

    def as_json(self) -> dict[str, Any]:
        """With no verdict it has no `identity`, as null there means a stranger."""
        fields = asdict(self) | {"box": [round(value, 1) for value in self.box]}
        if self.verdict == "none":
            del fields["identity"]
        return fields


@dataclass(frozen=True, kw_only=True)
class IdentifyOptions:
    far: float | None = None  # the share of strangers who may get a name
    threshold: float | None = None  # a cosine, in place of that
    min_quality: float | None = None
    gallery_model: str | None = None


class Identifier:
    """A model with an enrolled gallery. `lists` has the options of `open_dataset`."""

    def __init__(
        self,
        model: OpenedModel,
        model_name: str,
        gallery: str,
        detector: FaceDetector | None,
        running: Running,
        options: IdentifyOptions,
        **lists: Any,
    ) -> None:
        stored = open_stored(gallery)
        if stored:
            model = model.as_in(stored.model)
        else:
            with uncached(local_path(gallery).resolve()):
                people = open_dataset(gallery, **lists)
            model = model if detector else model.tried_on(people)
        maker = open_enroller(options.gallery_model, {model_name: model}, stored)
        self._model_name, self._detector = model_name, detector
        self._embedder = running.embedder(model)
        self._enroller = running.embedder(maker) if maker else None
        if stored:
            self.gallery = stored_gallery(stored, options.min_quality)
        else:
            enroller, digest = self._enroller or self._embedder, (maker or model).whole_digest()
            self.gallery = enrol(people, enroller, digest, detector, options.min_quality)
        self.limit = Limit(options.threshold)
        if options.threshold is None:
            thresholds = Thresholds(model.facts.thresholds, running.mirror)
            self.limit = limit_for_gallery(
                self.gallery, thresholds, options.far, running.mirror, self._was_trained_on_gallery
            )

    @property
    def names(self) -> list[str]:
        labels = np.unique(self.gallery.labels).tolist()
        return [self.gallery.people.class_names[label] for label in labels]

    def __call__(self, photo: AnyPhoto) -> list[Answer]:
        matches = self.gallery.identify(photo, self._embedder, self._detector, self._enroller)
        return list(map(self._answer, matches))

    def _answer(self, match: Match) -> Answer:
        threshold = self.limit.for_face(self.gallery, match.row)
        is_known = threshold is not None and match.cosine > threshold
        return Answer(
            verdict="none" if threshold is None else "known" if is_known else "stranger",
            identity=match.name if is_known else None,
            cosine=match.cosine,
            threshold=threshold,
            box=tuple(map(float, match.box)),
            nearest=match.name,
        )

    def _was_trained_on_gallery(self) -> bool:
        people = self.gallery.people
        images = [] if isinstance(people, StoredFaces) else [people]
        return bool(Lineage(self._model_name).found_in("", people.class_names, images))
