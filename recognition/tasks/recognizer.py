"""A model that answers questions about photographs."""

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from types import EllipsisType
from typing import TypeAlias

import torch
from PIL import Image
from torch import Tensor

from recognition.backbones import allowing_code
from recognition.data.images import check_aligned
from recognition.data.photo import AnyPhoto, Photo, open_photo
from recognition.errors import InputError
from recognition.inference.detector import FaceDetector
from recognition.inference.embedder import Embedder
from recognition.inference.faces import cosine_of, face_pixels, no_face
from recognition.inference.finder import RUNNERS_UP
from recognition.inference.thresholds import Thresholds
from recognition.inference.yunet import Face, prominence
from recognition.models import open_model
from recognition.tasks.identifying import Answer, Identifier, IdentifyOptions
from recognition.tasks.running import Running

_PHOTOS_AT_ONCE = 64
_Detector: TypeAlias = Callable[[Image.Image], Sequence[Face]] | EllipsisType | None
_IF_LARGER = "Give Recognizer detector=FaceDetector(), or detector=None if it is aligned already."


class Recognizer:
    """`model` is anything that `load_model` opens. A photograph is a path, a PIL image or a uint8
    RGB tensor (3, H, W).

    `detector` is a `FaceDetector`, or any function from a PIL image to faces with `.box`,
    `.landmarks` and `.score`. None says that the photographs are aligned faces already. Without
    either, images larger than 112×112 and than the model's input are refused.

    `thresholds` maps a false accept rate to an object with the `.cosine` above which two faces are
    one person, and the `.set` that this was measured on. For a rate below what that set could show,
    it gives the lowest one's, and `.far` says which. It may be empty.

    `allow_code` is as for `load_model`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        detector: _Detector = ...,
        *,
        device: str | torch.device = "cpu",
        allow_code: Iterable[str] = (),
    ) -> None:
        with allowing_code(allow_code):
            opened = open_model(model)
        self._name, self._model, self._device = os.fspath(model), opened, torch.device(device)
        self._detector = detector
        self._embedder = Embedder(opened.network_on(torch.device(device)), torch.device(device))
        self.thresholds = Thresholds(opened.facts.thresholds, mirror=True)

    def embed(self, photos: Iterable[AnyPhoto]) -> Tensor:
        """(N, D) on the CPU: a row of length 1 for each photograph's large central face."""
        return self._rows(photos, graded=False)

    def quality(self, photos: Iterable[AnyPhoto]) -> Tensor:
        """(N,) from 0 to 1, for the same faces. Below 0.25, a face is too blurred to enrol."""
        return self._rows(photos, graded=True)[:, -1]

    def compare(self, first: AnyPhoto, second: AnyPhoto) -> float:
        """The cosine between the two main faces."""
        return cosine_of(self.embed([first, second]))

    def enrol(
        self,
        gallery: str | os.PathLike[str],
        *,
        far: float | None = None,
        threshold: float | None = None,
        min_quality: float | None = None,
    ) -> Identifier:
        """A gallery to pass to `identify`, so that many photographs need not each open it."""
        detector = self._detector
        if callable(detector) and not isinstance(detector, FaceDetector):
            detector = FaceDetector(find=detector)
        identifier = Identifier(
            self._model,
            self._name,
            os.fspath(gallery),
            detector if isinstance(detector, FaceDetector) else None,
            Running(device=self._device, if_larger=_IF_LARGER if detector is ... else None),
            IdentifyOptions(far=far, threshold=threshold, min_quality=min_quality),
        )
        if identifier.limit.cosine is None:
            raise InputError(f"{identifier.limit.basis} In Python, that is threshold=COSINE.")
        return identifier

    def identify(
        self, photo: AnyPhoto, gallery: str | os.PathLike[str] | Identifier, **options: float | None
    ) -> list[Answer]:
        """An answer for each face, as `recognition identify` gives. `options` are `enrol`'s."""
        if not isinstance(gallery, Identifier):
            gallery = self.enrol(gallery, **options)
        elif options:
            raise InputError(f"This gallery is enrolled already. Give {min(options)} to enrol().")
        if self._detector is ...:
            opened = open_photo(photo)
            check_aligned(opened.size, self._embedder.model.image_size, opened.where, _IF_LARGER)
        return gallery(photo)

    def _rows(self, photos: Iterable[AnyPhoto], graded: bool) -> Tensor:
        if isinstance(photos, str | os.PathLike | Image.Image):
            method = "quality" if graded else "embed"
            raise InputError(f"{method} takes a list of photographs. Write {method}([photo]).")
        embedder, size = self._embedder, self._embedder.model.image_size
        rows = [torch.empty(0, embedder.embedding_dim + graded)]
        faces = (_main_face(open_photo(photo), self._detector, size) for photo in photos)
        while batch := list(islice(faces, _PHOTOS_AT_ONCE)):
            rows.append(embedder.embed_here(torch.stack(batch), graded))
        return torch.cat(rows)


def _main_face(photo: Photo, detector: _Detector, size: int) -> Tensor:
    if detector is ...:
        check_aligned(photo.size, size, photo.where, _IF_LARGER)
    if not callable(detector):
        return face_pixels(photo, None, size)
    if type(detector) is FaceDetector:
        faces: Sequence[Face] = detector.search(photo, RUNNERS_UP)
    else:
        faces = detector(photo.picture())
    if not faces:
        raise no_face(photo)
    return face_pixels(photo, max(faces, key=lambda face: prominence(face, photo.size)), size)
