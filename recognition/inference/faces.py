"""From a photograph and a face in it to a model's input."""

from torch import Tensor

from recognition.data.images import resize, to_tensor
from recognition.data.photo import Photo
from recognition.errors import InputError
from recognition.inference.yunet import Face


def cosine_of(pair: Tensor) -> float:
    return float((pair[0].double() @ pair[1].double()).clamp(-1, 1))


def face_pixels(photo: Photo, face: Face | None, size: int) -> Tensor:
    """uint8 (3, size, size). With no face, the photograph is aligned already."""
    return to_tensor(photo.aligned(face.landmarks, size) if face else resize(photo.picture(), size))


def no_face(photo: Photo) -> InputError:
    return InputError(f"No face was found in {photo.where}. Give another photograph.")
