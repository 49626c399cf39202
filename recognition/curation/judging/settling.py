"""Stage 4: a part moves to the person that it joined, or stays unless it is plainly another's."""

import numpy as np
from torch import Tensor

from recognition.curation.judging.parts import Parts
from recognition.curation.judging.people import People
from recognition.curation.judging.scale import Scale
from recognition.curation.judging.verdicts import Judgement, Reason
from recognition.inference.neighbours import neighbours


def settle(parts: Parts, people: People, scale: Scale, test_people: Tensor) -> Judgement:
    """For each part, and not for each image. A `rival` is the person whom it nearly joined."""
    limits, joined, sizes = scale.limits, people.of_part, people.sizes()
    plainly_unlike = scale.at(limits.plainly_unlike)
    # Of equal parts, the one that belongs nowhere else is the label's.
    parts.home = home = parts.first_by(-parts.size, sizes)
    homes = np.unique(home)
    fit = parts.products(parts.means, home)
    to_rest = people.cosines_to_rest(parts)
    limit = parts.stranger_limits[parts.set]
    # Several faces that agree with each other need no evidence of other dirt.
    limit = np.where(parts.size > 2, limit.clip(min=plainly_unlike), limit)
    is_away = joined != joined[home]

    # A person has a label, or a large part. Many strays that resemble each other are no person, but
    # faces that the model cannot make out, such as blurred ones. Their labels stand.
    has_label = 3 * np.bincount(joined[homes], parts.size[homes], len(fit))[joined] >= sizes
    is_tied = parts.size == parts.size[home]
    is_large = np.where(is_tied, 3 * parts.size >= sizes, (2 * parts.size >= sizes) & (sizes > 1))
    is_person = has_label | np.isin(joined, joined[is_large])
    is_foreign = is_away & (fit < limit) & (is_person | (sizes < limits.many_strays))

    lengths = parts.means.norm(dim=1).numpy()
    lead = (to_rest - fit / lengths / lengths[home]) / scale.deviation
    is_nearer = is_away & parts.may_move[parts.set] & (lead > limits.clearly_nearer)
    is_misfiled = has_label & (is_foreign | is_nearer)
    is_stranger = is_foreign & ~is_person
    owner = np.where(is_misfiled | is_foreign, joined, joined[home])
    is_shared = np.bincount(joined[homes], minlength=len(fit))[joined] > 1
    to_test_person, _ = neighbours(people.means, test_people, 1)
    leak = to_test_person[:, 0].numpy() - people.limit
    leak = np.maximum(leak[joined], leak[owner])

    # The first case that applies gives the reason, and its distance from the limit the score.
    cases = {
        Reason.TEST_PERSON: (leak > 0, leak),
        Reason.STRANGER: (is_stranger, limit - fit),
        Reason.WRONG_LABEL: (is_misfiled, to_rest - people.limit),
        Reason.TWO_PEOPLE: (is_foreign, limit - fit),
        Reason.FITS: (is_away, fit - limit.clip(min=plainly_unlike)),
        Reason.JOINED: (is_shared, to_rest - people.limit),
    }
    applies = [where for where, _ in cases.values()]
    scores = [score for _, score in cases.values()]
    rival, likeness = (found[joined].numpy() for found in people.nearest_refused)
    rival[np.any(applies, axis=0) | np.isinf(likeness)] = -1
    owner[(leak > 0) | is_stranger] = -1
    return Judgement(
        person=owner,
        reason=np.select(applies, list(cases), Reason.FITS),
        score=np.select(applies, scores, -likeness).clip(0, 1),
        rival=rival,
    )
