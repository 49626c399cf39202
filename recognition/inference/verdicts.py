"""Which threshold answers a question, and what its rate rests on."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from recognition.inference.gallery import Gallery
from recognition.inference.thresholds import (
    Thresholds,
    check_tells_apart,
    evenly_by_person,
    how_to_calibrate,
    thresholds_of_all_pairs,
)
from recognition.models import Threshold

logger = logging.getLogger(__name__)
PAIR_RATE, STRANGER_RATE = 0.001, 0.01  # where no rate is asked for
# Thin evidence may raise those this far: for a pair, and for a gallery too small to speak itself.
_HIGHEST_PAIR_RATE, _HIGHEST_STRANGER_RATE = 0.25, 0.05
FEWEST_PEOPLE = 5
_DEVIATIONS = 5.5
# A few people can seem less spread than faces are. So the usual deviation counts as five of them.
_USUAL_DEVIATION = 0.075
_MOST_PROBES, _PROBES_AT_ONCE = 2048, 128
_ONE_PERSON, _NEVER_REACHED = 0.7, 0.95  # cosines
_FOR_GALLERY = "a proven threshold with a gallery of this size"


@dataclass(frozen=True)
class Limit:
    """A cosine above which two faces are one person. Without one, there is no verdict."""

    cosine: float | None
    basis: str = ""  # in words
    calibration: Thresholds | None = None  # that it came from, if its faces' kind may differ

    def for_face(self, gallery: Gallery, row: int) -> float | None:
        if self.cosine is None or self.calibration is None:
            return self.cosine
        return self.cosine + gallery.surcharge(row, self.calibration)


def limit_for_pair(stored: Thresholds, far: float | None) -> Limit:
    wanted = far or PAIR_RATE
    found = _supported(stored, wanted, highest=far or _HIGHEST_PAIR_RATE)
    if found is None:
        return _no_verdict(stored, wanted, how_to_calibrate(wanted))
    words = _described(found, f"for a FAR of {found.far:g}")
    if found.far > wanted:
        words += f" {how_to_calibrate(wanted)}"
    return Limit(found.cosine, words)


def limit_for_gallery(
    gallery: Gallery,
    stored: Thresholds,
    far: float | None,
    mirror: bool,
    was_trained_on: Callable[[], bool] = lambda: False,
) -> Limit:
    """`far` is the share of strangers who may get a name. A proven rate comes before a rule."""
    wanted, chances = far or STRANGER_RATE, gallery.chances
    people = len(np.unique(gallery.labels))
    highest = far or (2 * STRANGER_RATE if people >= FEWEST_PEOPLE else _HIGHEST_STRANGER_RATE)

    def proven(thresholds: Thresholds) -> Limit | None:
        if found := _supported(thresholds, wanted / chances, highest / chances):
            percent = 100 * found.far * chances
            promise = (
                f"or more for some faces, so that at most {percent:.3g}% of strangers get a name"
            )
            return Limit(found.cosine, _described(found, promise), thresholds)
        return None

    if limit := proven(stored):
        return limit
    if people >= FEWEST_PEOPLE:
        check_tells_apart(gallery.embeddings, gallery.people.source)
        own = thresholds_of_all_pairs(gallery.embeddings, gallery.labels, "the gallery", mirror)
        if (limit := proven(Thresholds(own, mirror))) and not was_trained_on():
            return limit
        if wanted >= STRANGER_RATE:
            return _by_spread(gallery, stored, people)
    more = f" Or enrol {FEWEST_PEOPLE} or more people." if wanted >= STRANGER_RATE else ""
    return _no_verdict(stored, wanted, how_to_calibrate(wanted / chances, _FOR_GALLERY) + more)


def _supported(thresholds: Thresholds, far: float, highest: float) -> Threshold | None:
    """Thresholds that record no evidence decide only at the rates that they list."""
    if not thresholds:
        return None
    found = thresholds.at(far)
    return found if found.far <= (highest if found.people else far) else None


def _described(found: Threshold, promise: str) -> str:
    words = f"The threshold is {found.cosine:.4f}"
    if not found.people:
        advice = how_to_calibrate(found.far)
        return f"{words}, from {found.set}. It records no evidence for any rate. {advice}"
    return f"{words}, {promise}, measured on {found.set} ({found.people:,} people)."


def _no_verdict(stored: Thresholds, asked: float, remedy: str) -> Limit:
    cause = "this model has no stored threshold"
    if stored:
        cause = f"the model was calibrated on too few people for --far {asked:g}"
    return Limit(None, f"There is no verdict, as {cause}. {remedy} Or give --threshold COSINE.")


def _by_spread(gallery: Gallery, stored: Thresholds, people: int) -> Limit:
    """Each enrolled face is a stranger to the other people, and so shows how strangers score."""
    labels = torch.tensor(gallery.labels)
    probes = torch.from_numpy(evenly_by_person(gallery.labels, _MOST_PROBES))
    count, total, squares, nearest, rivals = 0, 0.0, 0.0, [], []
    for part in probes.split(_PROBES_AT_ONCE):
        cosines = gallery.embeddings[part] @ gallery.embeddings.T
        is_other = labels[part, None] != labels
        # Fisher's transformation, as cosines end at 1 and a normal distribution does not.
        impostors = cosines[is_other].double().clamp(-0.999, 0.999).atanh()
        count += len(impostors)
        total += float(impostors.sum())
        squares += float(impostors.square().sum())
        best = cosines.where(is_other, -1).max(dim=1)
        nearest += best.values.tolist()
        rivals += best.indices.tolist()
    mean = total / count
    variance = squares / count - mean**2
    blended = (people * variance + FEWEST_PEOPLE * _USUAL_DEVIATION**2) / (people + FEWEST_PEOPLE)
    deviation = max(variance, blended) ** 0.5
    # Relatives score far above that spread. The gallery's closest pairs show roughly how far.
    lookalike = min(0.999, np.quantile(nearest, 1 - STRANGER_RATE / 2, method="higher"))
    cosine = max(
        math.tanh(max(0, mean) + _DEVIATIONS * deviation),
        math.tanh(math.atanh(lookalike) + deviation),
        stored[min(stored)].cosine if stored else -1,
    )
    if nearest[closest := int(np.argmax(nearest))] > _ONE_PERSON:
        rows = int(probes[closest]), rivals[closest]
        first, second = (gallery.people.class_names[int(labels[row])] for row in rows)
        logger.warning(
            f"The gallery's {first!r} and {second!r} seem to share a face, which raises the "
            "threshold. If they are one person, or a photograph is misfiled, mend that."
        )
    advice = how_to_calibrate(STRANGER_RATE / gallery.chances, _FOR_GALLERY)
    if cosine > _NEVER_REACHED:
        return Limit(
            None,
            f"There is no verdict, as the model finds the people of {gallery.people.source} too "
            "alike. Check that each has one folder. Or give --threshold COSINE.",
        )
    return Limit(
        cosine,
        f"The threshold is {cosine:.4f}, by a rule of thumb measured on the gallery ({people:,} "
        "people). On public sets, that rule mistook at most about 1% of strangers for somebody in "
        f"the gallery. It is not proven for your faces. {advice}",
    )
