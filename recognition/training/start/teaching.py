"""A run's teacher and its images, opened before anything is built."""

import hashlib
from dataclasses import dataclass

import safetensors.torch

from recognition.config import TeacherConfig
from recognition.data import FaceDataset, open_dataset
from recognition.errors import InputError
from recognition.files import sha256_of
from recognition.models import OpenedModel, open_model
from recognition.models.folder import plain_weights


@dataclass(frozen=True)
class Teaching:
    model: OpenedModel
    images: FaceDataset | None  # None stands for the training set

    def fingerprints(self) -> dict[str, str]:
        """What a resumed run must match. Like the training set, both may move."""
        network = self.model.network
        if self.model.spec is None:
            weights = sha256_of(self.model.path)
        else:
            weights = hashlib.sha256(safetensors.torch.save(plain_weights(network))).hexdigest()
        found = {"teacher.model (checksum and pixels)": f"{weights[:32]}, {network.pixels}"}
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
