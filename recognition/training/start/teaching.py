"""A run's teacher and its images, opened before anything is built."""

from contextlib import suppress
from dataclasses import dataclass

from recognition.config import TeacherConfig
from recognition.data import FaceDataset, open_dataset
from recognition.errors import InputError
from recognition.models import OpenedModel, open_model


@dataclass(frozen=True)
class Teaching:
    model: OpenedModel
    images: FaceDataset | None  # None stands for the training set

    def fingerprints(self) -> dict[str, str]:
        """What a resumed run must match. Like the training set, both may move."""
        found = {"teacher.model (checksum and pixels)": self.model.digest()}
        if self.images is not None:
            found["teacher.data (fingerprint of names and content)"] = self.images.fingerprint
        return found


def open_teaching(teacher: TeacherConfig) -> Teaching | None:
    if teacher.model is None or not teacher.is_used:
        return None
    try:
        model = open_model(teacher.model)
    except InputError as error:
        raise InputError(f"teacher.model: {error}") from error
    try:
        images = None if teacher.data is None else open_dataset(teacher.data, labelled=False)
    except InputError as error:
        raise InputError(f"teacher.data: {error}") from error
    return Teaching(model, images)


def labelled_teaching_images(teacher: TeacherConfig) -> FaceDataset | None:
    """`teacher.data` with its labels, if it has any."""
    if teacher.is_used and teacher.data is not None:
        with suppress(InputError):
            return open_dataset(teacher.data)
    return None
