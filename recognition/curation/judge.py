"""Deciding who is who in labelled sets, from their embeddings alone.

1. Each label's faces fall into parts that are unlike each other. The largest is its home.
2. Parts join across all labels, where they are more alike than the sets' own people are.
3. Any other part moves to the person that it joined, or stays unless it is plainly someone else.

Limits are multiples of the spread of these faces' impostor scores, so they suit any model.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from torch import Tensor
from torch.nn import functional

from recognition.curation.cluster import Groups
from recognition.curation.store import FOUND, UNREADABLE
from recognition.inference.copies import is_near_copy
from recognition.inference.neighbours import members_of, neighbours

# In deviations of an impostor's cosine.
_UNLIKE, _PLAINLY_UNLIKE, _CLEARLY_NEARER, _ALIKE = 3.5, 1.5, 3.0, 4.5
_APART_IN_A_SET = 2.0  # what two labels must make up for, in each set that has both
# In a set with no sign of dirt: the shares of hard faces from which no single image moves, and from
# which the model is no judge at all.
_SOME_HARD, _MANY_HARD = 0.035, 0.15
_SHARE_OF_USUAL = 0.45  # of the usual cosine within a person, which two parts must reach
_SURELY_ONE, _LIKE_NOBODY, _MAY_BE_COPY = 0.7, 0.45, 0.9  # cosines
_MANY_STRAYS = 5
_SAMPLE, _ROWS_AT_ONCE, _RECENT_ORIGINALS = 1000, 16384, 2000


class Reason(IntEnum):
    FITS = 0
    JOINED = 1
    TWO_PEOPLE = 2
    WRONG_LABEL = 3
    STRANGER = 4
    COPY = 5
    NO_FACE = 6
    UNREADABLE = 7
    TEST_PERSON = 8
    EDITED = 9

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass
class Judgement:
    person: np.ndarray  # per image; -1 if it is dropped
    reason: np.ndarray
    score: np.ndarray  # how far the deciding cosine lies from its limit
    rival: np.ndarray  # per image: one of the original, or of the person that it nearly joined


def judge(
    faces: np.ndarray, labels: np.ndarray, sets: np.ndarray, nobody: Tensor, tested: list[Tensor]
) -> Judgement:
    """`faces` are `face_records`, whose embeddings get centred. `sets` has each label's set.

    `nobody` is the embedding of what is no face. `tested` has each test set's people, as means.
    """
    rows, count = torch.from_numpy(faces["embedding"]), len(labels)
    result = Judgement(*(np.full(count, -1, kind) for kind in ("i8", "i1", "f4", "i8")))
    result.reason[:] = np.where(faces["state"] == UNREADABLE, Reason.UNREADABLE, Reason.NO_FACE)
    result.score[:] = 1
    is_shown = (faces["state"] == FOUND) & (np.ptp(faces["thumbnail"], axis=1) > 0)
    obscurity = _obscurity(rows, is_shown, sets[labels], nobody)
    (clear,) = np.nonzero(is_shown & (obscurity <= 0))
    if not len(clear):
        return result
    test_people = _centre(rows, clear, labels, sets, tested)
    scale = _Scale(rows, clear, labels)
    parts = _Parts(rows, clear, labels, sets, scale)
    people = _People(parts, scale)
    owner, reason, score, rival = _settle(parts, people, scale, test_people)
    firsts = clear[np.unique(people.of_part[parts.of_image], return_index=True)[1]]
    result.person[clear], result.reason[clear] = owner[parts.of_image], reason[parts.of_image]
    result.rival[clear] = np.where(rival < 0, -1, firsts[rival])[parts.of_image]
    result.score[clear] = score[parts.of_image]

    # What the model cannot tell from a picture of nothing stays only where its label is borne out.
    homes = dict(zip(parts.label[parts.home].tolist(), parts.home.tolist(), strict=True))
    for index in np.flatnonzero(is_shown & (obscurity > 0)).tolist():
        result.score[index] = obscurity[index]
        if (home := homes.get(int(labels[index]))) is not None:
            fit = float(parts.means[home] @ rows[index].float()) - scale.at(_PLAINLY_UNLIKE)
            result.score[index] = abs(fit)
            if fit > 0 or not parts.is_judged[parts.set[home]]:
                result.person[index], result.reason[index] = owner[home], reason[home]
    _drop_copies(faces, result)
    return result


def sums_by(labels: np.ndarray, count: int, rows: Tensor, chosen: np.ndarray) -> Tensor:
    """Of the `chosen` rows, each of which has one of `labels`."""
    sums, places = torch.zeros(count, rows.shape[1]), torch.from_numpy(labels.astype(np.int64))
    for start in range(0, len(chosen), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        sums.index_add_(0, places[part], rows[chosen[part]].float())
    return sums


def _above_usual(values: np.ndarray, deviations: float) -> float:
    """Faults score high, so the spread is that of the lower three quarters."""
    median, upper = np.quantile(values, [0.5, 0.75])
    return float(median + deviations * (upper - median) / 0.6745)


def _obscurity(rows: Tensor, is_shown: np.ndarray, sets: np.ndarray, nobody: Tensor) -> np.ndarray:
    """Above 0 where an image is far more like `nobody` than its set's faces are."""
    cosines = torch.cat([part.float() @ nobody for part in rows.split(_ROWS_AT_ONCE)]).numpy()
    for number in np.unique(sets[is_shown]):
        usual = _above_usual(cosines[is_shown & (sets == number)], _ALIKE)
        cosines[sets == number] -= max(_LIKE_NOBODY, usual)
    return cosines


def _centre(
    rows: Tensor, clear: np.ndarray, labels: np.ndarray, sets: np.ndarray, tested: list[Tensor]
) -> Tensor:
    """Remove what a set's people share, such as its camera. Returns the test people, centred."""
    sizes = torch.from_numpy(np.bincount(labels[clear], minlength=len(sets)))
    means = sums_by(labels[clear], len(sets), rows, clear).div_(sizes.clamp(min=1)[:, None])
    # Few people are no measure of what all share, so their mean is drawn toward a wider one.
    common = means.sum(0) / (sizes.count_nonzero() + 5)

    def shared(people: Tensor) -> Tensor:
        return (people.sum(0) + 20 * common) / (people.any(dim=1).sum() + 20)

    offsets = torch.stack([shared(means[sets == number]) for number in range(sets.max() + 1)])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        rows[part] = functional.normalize(rows[part] - offsets[sets[labels[part]]])
    return torch.cat([means[:0], *(people - shared(people) for people in tested)])


class _Scale:
    """Where the cosines of two people's faces lie."""

    def __init__(self, rows: Tensor, clear: np.ndarray, labels: np.ndarray) -> None:
        sample = clear[:: 1 + len(clear) // _SAMPLE]
        cosines = (rows[sample].float() @ rows[sample].float().T).numpy()
        impostors = cosines[labels[sample, None] != labels[sample]]
        low, median = np.quantile(impostors, [0.1587, 0.5]).tolist() if len(impostors) else (0, 0)
        # Few labels understate it. Chance alone gives this much in the embedding's dimensions.
        self.median, self.deviation = median, max(median - low, rows.shape[1] ** -0.5)

    def at(self, deviations: float) -> float:
        return max(0.0, self.median) + deviations * self.deviation


class _Parts:
    """Each has a `label`, a `size`, a row of `means`, and a `home`: its label's largest part."""

    def __init__(
        self, rows: Tensor, clear: np.ndarray, labels: np.ndarray, sets: np.ndarray, scale: _Scale
    ) -> None:
        levels = np.full(sets.max() + 1, scale.at(_UNLIKE))
        self._divide(rows, clear, labels[clear], levels[sets])
        is_home = self.home == np.arange(len(self.home))
        fits = np.where(is_home, self.cohesion, self.products(self.means, self.home))
        self.stranger_limits = np.zeros(len(levels))
        for number in range(len(levels)):
            known = (sets[self.label] == number) & ~(is_home & (self.size == 1))
            of_images = fits[known].repeat(self.size[known])
            self.stranger_limits[number] = limit = _stranger_limit(of_images, scale)
            hard = _hard_faces(of_images, scale) / max(1, len(of_images)) if limit == -1 else 0
            if hard > _MANY_HARD or self.usual(known) < scale.at(_ALIKE):
                levels[number] = -1
            elif hard > _SOME_HARD:
                levels[number] = scale.at(_PLAINLY_UNLIKE)
        self.is_judged = levels > -1
        self.may_move = levels == scale.at(_UNLIKE)
        if not self.may_move.all():
            self._divide(rows, clear, labels[clear], levels[sets])
        self.set = sets[self.label]

    def _divide(
        self, rows: Tensor, clear: np.ndarray, labels: np.ndarray, levels: np.ndarray
    ) -> None:
        codes = labels.astype(np.int64) << 32
        for members, level in zip(members_of(labels), levels, strict=False):
            for start in range(0, len(members) if level > -1 else 0, _SAMPLE):
                some = members[start : start + _SAMPLE]
                codes[some] += start + _divided(rows[clear[some]].float().numpy(), level)
        codes, self.of_image, self.size = np.unique(codes, return_inverse=True, return_counts=True)
        self.label = codes >> 32
        self.means = sums_by(self.of_image, len(codes), rows, clear)
        self.means /= torch.from_numpy(self.size)[:, None]
        self.home = self.first_by(-self.size)
        # The mean cosine between a part's own faces.
        squares = self.means.norm(dim=1).square().numpy()
        self.cohesion = (squares * self.size - 1) / (self.size - 1).clip(min=1)

    def first_by(self, *keys: np.ndarray) -> np.ndarray:
        """For each part, that of its label with the lowest keys."""
        order = np.lexsort((*keys[::-1], self.label))
        return order[self.label[order].searchsorted(self.label)]

    def usual(self, chosen: np.ndarray) -> float:
        """The cosine within a person. If no label has two faces, nothing speaks against one."""
        homes = chosen & (self.size > 1) & (self.home == np.arange(len(self.home)))
        return float(np.median(self.cohesion[homes])) if homes.any() else _SURELY_ONE

    def products(self, others: Tensor, places: np.ndarray) -> np.ndarray:
        """Of each part's mean with the row of `others` in its place."""
        some = zip(self.means.split(4096), torch.from_numpy(places).split(4096), strict=True)
        return torch.cat([(means * others[rows]).sum(1) for means, rows in some]).numpy()


def _divided(faces: np.ndarray, lowest: float) -> np.ndarray:
    cosines = faces @ faces.T
    if len(faces) < 2 or cosines.min() > lowest:
        return np.zeros(len(faces), np.int64)
    distances = (1 - cosines[~np.tri(len(faces), dtype=bool)]).clip(min=0)
    return fcluster(linkage(distances, "average"), 1 - lowest, "distance") - 1


class _People(Groups):
    """The joined parts. The tallies are the size, size × `bar`, and the labels in each set.

    A set's labels are mostly different people, so they show how alike two people can be: in
    general, which gives the `limit`, and for one label, whose look-alike sets its `bar`.
    """

    def __init__(self, parts: _Parts, scale: _Scale) -> None:
        is_main = 2 * parts.size > np.bincount(parts.label, parts.size)[parts.label]
        in_sets = (parts.set[:, None] == np.arange(len(parts.is_judged))) & is_main[:, None]
        self.limit, in_one_set = scale.at(_ALIKE), np.where(parts.is_judged, 0, _MAY_BE_COPY)
        cosines = np.zeros((len(is_main), 8), np.float32)
        for number, is_in in enumerate(in_sets.T):
            cosines[is_in] = neighbours(parts.means[is_in], parts.means[is_in], 9)[0][:, 1:]
            if is_in.sum() >= 20:
                nearest = np.where(cosines < _SURELY_ONE, cosines, 0)[is_in].max(axis=1)
                usual, (median, high) = _above_usual(nearest, 3), np.quantile(nearest, [0.5, 0.9])
                self.limit = max(self.limit, min(usual, _SURELY_ONE))
                in_one_set[number] = max(in_one_set[number], median + 4 * (high - median))
        apart = (in_one_set.clip(max=_MAY_BE_COPY) - self.limit).clip(
            min=_APART_IN_A_SET * scale.deviation
        )
        is_another = cosines < self.limit + apart[parts.set, None]
        bars = np.where(is_another, cosines, 0).max(axis=1) + scale.deviation
        self._apart = torch.from_numpy(apart).float()
        tallies = np.column_stack([parts.size, parts.size * bars, in_sets])
        super().__init__(parts.means.clone(), torch.from_numpy(tallies).float())
        self._lowest_product = _SHARE_OF_USUAL * parts.usual(is_main)
        self.of_part = self.join(0)

    def cosines_to_rest(self, parts: _Parts) -> np.ndarray:
        """Of each part to the other faces of its person."""
        sizes, lengths = (of.numpy()[self.of_part] for of in (self.tallies[:, 0], self.lengths))
        squares = parts.means.norm(dim=1).square().numpy()
        to_all, to_itself = sizes * parts.products(self.means, self.of_part), parts.size * squares
        rest = (sizes * lengths) ** 2 - parts.size * (2 * to_all - to_itself)
        return (to_all - to_itself) / np.sqrt(squares * rest.clip(min=1e-6))

    def likeness(self, links: Tensor, products: Tensor) -> Tensor:
        lengths, tallies = self.lengths[links].prod(dim=1), self.tallies[links]
        apart = tallies[..., 2:].bool().all(dim=1).float() @ self._apart
        bar = (tallies[..., 1] / tallies[..., 0]).amax(dim=1)
        needed = (self._lowest_product / lengths).maximum(bar)
        return products / lengths - needed.maximum(self.limit + apart)


def _stranger_limit(fits: np.ndarray, scale: _Scale) -> float:
    """The cosine to a label's home below which an image is taken for someone else's.

    Hard faces thin out toward the impostors' cosines, and other people's pile up there. The more
    those outnumber these, the higher it is. In a clean set, or for a weak model, it is -1.
    """
    hard = _hard_faces(fits, scale) + 1
    ratio = np.sum(fits < scale.at(2)) / hard - 0.5
    return scale.at(min(2.25, 1 + 0.75 * np.log2(ratio))) if ratio > 1.25 else -1.0


def _hard_faces(fits: np.ndarray, scale: _Scale) -> int:
    return int(np.sum((fits > scale.at(2)) & (fits < scale.at(4))))


def _settle(
    parts: _Parts, people: _People, scale: _Scale, test_people: Tensor
) -> tuple[np.ndarray, ...]:
    """For each part: its person or -1, the reason, the score, and whom it nearly joined."""
    joined, sizes = people.of_part, people.tallies[:, 0].numpy()[people.of_part]
    # Of equal parts, the one that belongs nowhere else is the label's.
    parts.home = home = parts.first_by(-parts.size, sizes)
    lengths, fit = parts.means.norm(dim=1).numpy(), parts.products(parts.means, home)
    to_rest, limit = people.cosines_to_rest(parts), parts.stranger_limits[parts.set]
    # Several faces that agree with each other need no evidence of other dirt.
    limit = np.where(parts.size > 2, limit.clip(min=scale.at(_PLAINLY_UNLIKE)), limit)
    is_away, homes = joined != joined[home], np.unique(home)

    # A person has a label, or a large part. Many strays that resemble each other are no person, but
    # faces that the model cannot make out, such as blurred ones. Their labels stand.
    has_label = 3 * np.bincount(joined[homes], parts.size[homes], len(fit))[joined] >= sizes
    is_tied = parts.size == parts.size[home]
    is_large = ((2 + is_tied) * parts.size >= sizes) & (is_tied | (sizes > 1))
    is_person = has_label | np.isin(joined, joined[is_large])
    is_foreign = is_away & (fit < limit) & (is_person | (sizes < _MANY_STRAYS))
    lead = (to_rest - fit / lengths / lengths[home]) / scale.deviation
    is_nearer = is_away & parts.may_move[parts.set] & (lead > _CLEARLY_NEARER)
    is_misfiled, is_stranger = has_label & (is_foreign | is_nearer), is_foreign & ~is_person
    owner = np.where(is_misfiled | is_foreign, joined, joined[home])
    is_shared = np.bincount(joined[homes], minlength=len(fit))[joined] > 1
    leak = neighbours(people.means, test_people, 1)[0][:, 0].numpy() - people.limit
    leak = np.maximum(leak[joined], leak[owner])
    cases = {
        Reason.TEST_PERSON: (leak > 0, leak),
        Reason.STRANGER: (is_stranger, limit - fit),
        Reason.WRONG_LABEL: (is_misfiled, to_rest - people.limit),
        Reason.TWO_PEOPLE: (is_foreign, limit - fit),
        Reason.FITS: (is_away, fit - limit.clip(min=scale.at(_PLAINLY_UNLIKE))),
        Reason.JOINED: (is_shared, to_rest - people.limit),
    }
    applies, scores = map(list, zip(*cases.values(), strict=True))
    rival, likeness = (found[joined].numpy() for found in people.nearest_refused)
    rival[np.any(applies, axis=0) | np.isinf(likeness)] = owner[(leak > 0) | is_stranger] = -1
    score = np.select(applies, scores, -likeness).clip(0, 1)
    return owner, np.select(applies, list(cases), Reason.FITS), score, rival


def _drop_copies(faces: np.ndarray, result: Judgement) -> None:
    """Of a person's copies, the largest file stays."""
    embeddings, thumbnails, sizes = faces["embedding"], faces["thumbnail"], faces["bytes"]
    for members in members_of(result.person + 1)[1:]:
        members = members[np.argsort(-sizes[members], kind="stable")]
        originals, count = torch.from_numpy(embeddings[members]).float().numpy(), 1
        for place in range(1, len(members)):
            index, first = members[place], max(0, count - _RECENT_ORIGINALS)
            cosines = originals[first:count] @ originals[place]
            for near in sorted(np.flatnonzero(cosines > _MAY_BE_COPY), key=cosines.item)[:-4:-1]:
                if is_near_copy(thumbnails[index], thumbnails[original := members[first + near]]):
                    result.person[index], result.reason[index] = -1, Reason.COPY
                    result.score[index], result.rival[index] = (
                        cosines[near] - _MAY_BE_COPY,
                        original,
                    )
                    break
            else:
                originals[count], members[count] = originals[place], index
                count += 1
