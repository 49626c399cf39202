"""Deciding who is who in labelled sets, from their embeddings alone. `merge` and `audit` do so."""

import heapq
import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from recognition.curation.judging.limits import LIMITS, Limits
from recognition.curation.judging.parts import Parts
from recognition.curation.judging.people import People
from recognition.curation.judging.scale import Scale, centre, obscurity
from recognition.curation.judging.settling import settle
from recognition.curation.judging.verdicts import Judgement, Reason
from recognition.curation.store import FOUND, UNREADABLE, TestPeople
from recognition.inference.copies import is_near_copy
from recognition.inference.neighbours import members_of

logger = logging.getLogger(__name__)
_RECENT_ORIGINALS, _COMPARED_ORIGINALS = 2000, 3


def judge(
    faces: np.ndarray,
    labels: np.ndarray,
    sets: np.ndarray,
    nobody: Tensor,
    tested: Sequence[TestPeople],
    limits: Limits = LIMITS,
) -> Judgement:
    """`faces` are `face_records`, whose embeddings get centred. `sets` has each label's set.

    `nobody` is the embedding of what is no face. `tested` has the people of each test set.
    """
    rows, result = torch.from_numpy(faces["embedding"]), _all_dropped(faces)
    is_shown = (faces["state"] == FOUND) & (np.ptp(faces["thumbnail"], axis=1) > 0)
    obscure = obscurity(rows, is_shown, sets[labels], nobody, limits)
    clear = np.flatnonzero(is_shown & (obscure <= 0))
    if not len(clear):
        return result
    test_people = centre(rows, clear, labels, sets, [people.means for people in tested])
    scale = Scale(rows, clear, labels, limits)
    parts = Parts(rows, clear, labels, sets, scale)
    if not parts.is_judged.all():
        numbers = ", ".join(str(number + 1) for number in np.flatnonzero(~parts.is_judged))
        which = f"set {numbers}" if len(parts.is_judged) > 1 else "this set"
        logger.warning(
            f"The model cannot hold the people of {which} together, so no image there leaves its "
            "label. A better model would find more."
        )
    people = People(parts, scale)
    settled = settle(parts, people, scale, test_people)

    first_images = clear[np.unique(people.of_part[parts.of_image], return_index=True)[1]]
    result.person[clear] = settled.person[parts.of_image]
    result.reason[clear] = settled.reason[parts.of_image]
    result.score[clear] = settled.score[parts.of_image]
    result.rival[clear] = np.where(settled.rival < 0, -1, first_images[settled.rival])[
        parts.of_image
    ]

    # What the model cannot tell from a picture of nothing stays only where its label is borne out.
    homes = dict(zip(parts.label[parts.home].tolist(), parts.home.tolist(), strict=True))
    for index in np.flatnonzero(is_shown & (obscure > 0)).tolist():
        result.score[index] = obscure[index]
        if (home := homes.get(int(labels[index]))) is not None:
            fit = float(parts.means[home] @ rows[index].float()) - scale.at(limits.plainly_unlike)
            result.score[index] = abs(fit)
            if fit > 0 or not parts.is_judged[parts.set[home]]:
                result.person[index] = settled.person[home]
                result.reason[index] = settled.reason[home]
    _drop_people_with_test_images(faces, result, tested)
    _drop_copies(faces, result, limits)
    return result


def _all_dropped(faces: np.ndarray) -> Judgement:
    reason = np.where(faces["state"] == UNREADABLE, Reason.UNREADABLE, Reason.NO_FACE)
    return Judgement(
        person=np.full(len(faces), -1, np.int64),
        reason=reason.astype(np.int8),
        score=np.ones(len(faces), np.float32),
        rival=np.full(len(faces), -1, np.int64),
    )


def _drop_people_with_test_images(
    faces: np.ndarray, result: Judgement, tested: Sequence[TestPeople]
) -> None:
    """A copy of a test image gives its person away, however weak the model is."""
    for people in tested:
        shown = result.person[people.are_among(faces)]
        leaks = np.isin(result.person, shown[shown >= 0])
        result.person[leaks] = result.rival[leaks] = -1
        result.reason[leaks], result.score[leaks] = Reason.TEST_PERSON, 1


def _drop_copies(faces: np.ndarray, result: Judgement, limits: Limits) -> None:
    """Of a person's copies, the largest file stays."""
    embeddings, thumbnails, sizes = faces["embedding"], faces["thumbnail"], faces["bytes"]
    for members in members_of(result.person + 1)[1:]:
        members = members[np.argsort(-sizes[members], kind="stable")]
        # The originals found so far are moved to the front of these two.
        rows, originals = torch.from_numpy(embeddings[members]).float().numpy(), 1
        for place in range(1, len(members)):
            index, first = members[place], max(0, originals - _RECENT_ORIGINALS)
            cosines = rows[first:originals] @ rows[place]
            alike = np.flatnonzero(cosines > limits.may_be_copy)
            for near in heapq.nlargest(_COMPARED_ORIGINALS, alike, key=cosines.item):
                original = members[first + near]
                if is_near_copy(thumbnails[index], thumbnails[original]):
                    result.person[index], result.reason[index] = -1, Reason.COPY
                    result.score[index] = cosines[near] - limits.may_be_copy
                    result.rival[index] = original
                    break
            else:
                rows[originals], members[originals] = rows[place], index
                originals += 1
