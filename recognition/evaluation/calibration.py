"""What a labelled set settles about a model: its thresholds, and the pixels that it wants."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.backbones import Backbone, Pixels
from recognition.data import PairSet
from recognition.data.views import ChosenImages
from recognition.errors import InputError
from recognition.evaluation.protocols.pair_verification import (
    check_not_swapped,
    pair_cosines,
    people_in,
    score_pairs,
)
from recognition.inference.embedder import Embedder
from recognition.inference.thresholds import (
    check_tells_apart,
    thresholds_of_all_pairs,
    thresholds_of_pairs,
)
from recognition.models import Threshold
from recognition.models.pixels import CONVENTIONS

_NOISE = 0.02  # Cosines that differ by less cannot be parted by a threshold.
_TRIED_PAIRS = 200  # of each kind


def thresholds_of(embeddings: Tensor, pairs: PairSet, name: str, mirror: bool) -> list[Threshold]:
    """From all pairs of the set's images if it says who is who, and else from those it lists."""
    people = people_in(pairs)
    if people.resampled == "people":
        return thresholds_of_all_pairs(embeddings, people.of_item, name, mirror)
    cosines, sides = pair_cosines(embeddings, pairs), people.of(np.arange(len(pairs)))
    if people.resampled == "pairs":  # Nobody comes twice.
        sides = np.arange(sides.size).reshape(2, -1)
    return thresholds_of_pairs(cosines, np.asarray(pairs.same, bool), sides, name, mirror)


def calibrate(name: str, pairs: PairSet, model: Backbone, if_larger: str | None) -> list[Threshold]:
    """With and without the mirror image, as a file's user may do either."""
    both = Embedder(
        _BothWays(model), torch.device("cpu"), 64, False, show_progress=True, if_larger=if_larger
    )
    plain, mirrored = both.unit_embeddings(pairs.images, "Calibrating").chunk(2, dim=1)
    check_tells_apart(functional.normalize(plain), name)
    check_not_swapped(pair_cosines(functional.normalize(plain), pairs), pairs)
    thresholds = [
        *thresholds_of(functional.normalize(plain + mirrored), pairs, name, mirror=True),
        *thresholds_of(functional.normalize(plain), pairs, name, mirror=False),
    ]
    if not thresholds:
        raise InputError(
            f"--calibrate: {name} has too few people to show any false accept rate. Give a set of "
            "12 or more, and of hundreds for the usual rates."
        )
    return thresholds


def best_pixels(model: Backbone, pairs: PairSet, if_larger: str | None) -> Pixels:
    """The convention under which genuine and impostor cosines lie the most deviations apart."""
    kinds = [np.flatnonzero(pairs.same), np.flatnonzero(~pairs.same)]
    chosen = np.concatenate([kind[:: -(-len(kind) // _TRIED_PAIRS)] for kind in kinds])
    used, places = np.unique(pairs.pairs[chosen], return_inverse=True)
    images, same = ChosenImages(pairs.images, used.tolist()), pairs.same[chosen]
    sample = PairSet(images, places.reshape(-1, 2), same)
    embedder = Embedder(model, torch.device("cpu"), 64, flip=False, if_larger=if_larger)
    guess, gaps = model.pixels, {}
    for pixels in CONVENTIONS:
        model.pixels = pixels
        with suppress(InputError):  # Pixels of a wrong range can overflow.
            cosines = score_pairs(embedder, sample)
            spread = np.sqrt(cosines[same].var() + cosines[~same].var())
            gaps[pixels] = (cosines[same].mean() - cosines[~same].mean()) / (spread + _NOISE)
    model.pixels = guess
    return max(gaps, key=gaps.__getitem__, default=guess)


class _BothWays(Backbone):
    """An image's embedding beside its mirror image's."""

    def __init__(self, model: Backbone) -> None:
        super().__init__(2 * model.embedding_dim, model.image_size)
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self.model(images), self.model(images.flip(3))], dim=1)
