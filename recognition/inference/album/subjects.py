"""Which face of each photograph is the person whose folder it is in, and how sure that is."""

from collections.abc import Sequence

import numpy as np

from recognition.inference.album.survey import Sighting
from recognition.inference.detection.face import side_of

_REFERENCE_PHOTOS = 64
# Added to a cosine. It decides between a person and someone who is always beside them.
_PROMINENCE_WEIGHT = 0.1
_CLEAR_SCORE, _SMALLEST_SIDE, RIVAL_SHARE, _UNLIKE_SHARE = 0.8, 32, 0.75, 0.5


def choose_subjects(entries: Sequence[Sighting]) -> list[tuple[int, list[str]]]:
    """For one person's photographs with a face: the subject's number, and any reasons for doubt."""
    shares = [own.prominences() for own in entries]
    likeness = None
    if len(entries) > 1 and entries[0].embeddings.size:
        chosen, likeness = most_alike([own.embeddings.astype("f4") for own in entries], shares)
        usual = np.median(likeness)
    else:
        chosen = [0] * len(entries)
    subjects = []
    for index, (entry, number) in enumerate(zip(entries, chosen, strict=True)):
        face = entry.faces[number]
        doubts = {
            "unlike the others": likeness is not None and likeness[index] < _UNLIKE_SHARE * usual,
            "several faces": likeness is None and np.sum(shares[index] >= RIVAL_SHARE) > 1,
            "unclear": face.score < _CLEAR_SCORE,
            "small": side_of(face) < _SMALLEST_SIDE,
        }
        subjects.append((number, [doubt for doubt, applies in doubts.items() if applies]))
    return subjects


def most_alike(photos: list[np.ndarray], shares: list[np.ndarray]) -> tuple[list[int], list[float]]:
    """Each photograph's chosen face, and its mean cosine to the other chosen ones."""
    references = range(0, len(photos), -(-len(photos) // _REFERENCE_PHOTOS))
    faces = np.concatenate([photos[index] for index in references])
    starts = np.cumsum([0, *(len(photos[index]) for index in references[:-1])])

    def choose(index: int, cosines: np.ndarray) -> int:
        return int(np.argmax(cosines + _PROMINENCE_WEIGHT * shares[index]))

    # At first nobody is known, so each face is set against the likest in every other photograph.
    chosen = []
    for index, own in enumerate(photos):
        likest = np.maximum.reduceat(own @ faces.T, starts, axis=1)
        chosen.append(choose(index, likest[:, np.not_equal(references, index)].mean(axis=1)))
    total = np.sum([own[number] for own, number in zip(photos, chosen, strict=True)], axis=0)
    likeness = []
    for index, own in enumerate(photos):
        total -= own[chosen[index]]
        cosines = own @ total / (len(photos) - 1)
        chosen[index] = choose(index, cosines)
        total += own[chosen[index]]
        likeness.append(float(cosines[chosen[index]]))
    return chosen, likeness
