"""How the starting model saw the verification sets, and what a later model shows against that."""

from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from recognition.data import PairSet
from recognition.evaluation import verification_metrics
from recognition.evaluation.metrics.bootstrap import bootstrap
from recognition.evaluation.metrics.outcome import Outcome
from recognition.evaluation.protocols.all_pairs import all_pairs_outcome
from recognition.evaluation.protocols.pair_verification import pair_cosines, people_in
from recognition.inference.thresholds import evenly_by_person
from recognition.runs.results import ALL_PAIRS_KEY

# In deviations. n people can show at most √n of them, so a gain takes seven people or more.
PROVEN_GAIN, LIKELY_LOSS = 2.5, -2.0
_SMALL_LOSS, _MORE_REJECTS = 0.0025, 0.01
_USUAL_FAR, _HIGHEST_FAR = 0.01, 0.015
_NEAR_COSINE = 0.9
_CROWD, _MOST_FACES = 50, 12_000
TRAINING_FACES = "(training faces)"
_CASES = (
    "the starting model",
    "the new model, with an old gallery",
    "the new model, with a new gallery",
)


class Baseline:
    """It is empty unless the run began with a trained model. Checkpoints hold it."""

    def __init__(self, sets: Mapping[str, PairSet]) -> None:
        self._sets, self._rows = sets, dict[str, Tensor]()

    def state_dict(self) -> dict[str, Tensor]:
        return self._rows

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """From unit embeddings by set."""
        self._rows = {name: rows.half() for name, rows in state.items()}

    def add_missing(self, embeddings: Mapping[str, Tensor]) -> None:
        """For sets that the starting model has not seen."""
        known = {name for name, *_ in self._comparable(embeddings)}
        self._rows |= {name: rows.half() for name, rows in embeddings.items() if name not in known}

    def gains(self, embeddings: Mapping[str, Tensor]) -> dict[str, float]:
        """By set: the gain in accuracy, in deviations that it would have by luck.

        People are the evidence, as one person's pairs are right or wrong together.
        """
        gains = {}
        for name, pairs, old, new in self._comparable(embeddings):
            before, after = (
                verification_metrics(pair_cosines(rows, pairs), pairs.same).correct.astype(int)
                for rows in (old, new)
            )
            people = people_in(pairs)
            by_person = np.bincount(people.of_item[people.first], after - before)
            gains[name] = float(by_person.sum() / max(1, np.linalg.norm(by_person)))
        return gains

    def is_beaten(self, embeddings: Mapping[str, Tensor], metric: str) -> bool:
        """Whether they gain beyond luck on the set that `metric` names, and lose on no other."""
        gains = self.gains(embeddings)
        for name, pairs, old, new in self._comparable(embeddings):
            if metric.startswith(f"eval/{name}/") and gains[name] < PROVEN_GAIN:
                if not metric.endswith(ALL_PAIRS_KEY):
                    return False
                (before, after), _ = bootstrap([over_all_pairs(rows, pairs) for rows in (old, new)])
                if (after["tar_at_far_1e-3"] - before["tar_at_far_1e-3"]).interval()[0] <= 0:
                    return False
        return self.is_matched(embeddings)

    def is_matched(self, embeddings: Mapping[str, Tensor]) -> bool:
        """Whether they lose beyond luck on no set."""
        return all(gain > LIKELY_LOSS for gain in self.gains(embeddings).values())

    def verdicts(self, embeddings: Mapping[str, Tensor]) -> Iterator[tuple[bool, str]]:
        """Whether the starting model's galleries and thresholds still hold, and that in words."""
        for name, pairs, old, new in self._comparable(embeddings):
            before, across, after = (
                verification_metrics(pair_cosines(rows, pairs, enrolled), pairs.same)
                for enrolled, rows in ((old, old), (old, new), (new, new))
            )
            holds = across.accuracy >= before.accuracy - _SMALL_LOSS
            evidence = (
                "Against a gallery that the starting model embedded, the new model's accuracy is "
                f"{across.accuracy:.2%}. The starting model's was {before.accuracy:.2%}."
            )
            advice = "Embed your galleries again with the new model."
            yield _verdict(f"On {name}, old galleries", holds, evidence, advice)
            threshold, same = before.roc.threshold_at(_USUAL_FAR), np.asarray(pairs.same, bool)
            accepted = np.array([found.scores > threshold for found in (before, across, after)])
            fars, tars = accepted[:, ~same].mean(axis=1), accepted[:, same].mean(axis=1)
            holds = fars.max() <= _HIGHEST_FAR and tars.min() >= tars[0] - _MORE_REJECTS
            evidence = f"At the starting model's threshold of {threshold:.3f}:" + "".join(
                f"\n  FAR {far:.2%} and TAR {tar:.2%} for {case}"
                for far, tar, case in zip(fars, tars, _CASES, strict=True)
            )
            advice = (
                "Measure new thresholds with `recognition export RUN --out FILE --calibrate SET`."
            )
            yield _verdict(f"On {name}, old thresholds", holds, evidence, advice)
        first, last = self._rows.get(TRAINING_FACES), embeddings.get(TRAINING_FACES)
        if first is not None and last is not None and first.shape == last.shape:
            cosine = float(torch.cosine_similarity(first.float(), last).mean())
            words = (
                f"Old galleries {'probably hold' if cosine >= _NEAR_COSINE else 'may not hold'}: "
                f"on training faces, the mean cosine to the starting model is {cosine:.3f}. Old "
                "thresholds are unchecked, as there are no eval.sets. `recognition evaluate "
                "--gallery-model` measures both."
            )
            yield cosine >= _NEAR_COSINE, words

    def _comparable(
        self, embeddings: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, PairSet, Tensor, Tensor]]:
        """A resumed run may have other sets than it began with."""
        for name, pairs in self._sets.items():
            if (old := self._rows.get(name)) is not None and old.shape == embeddings[name].shape:
                yield name, pairs, old.float(), embeddings[name]


def is_crowd(pairs: PairSet) -> bool:
    """Whether it says who is who, of enough people for their pairs to show a FAR of 1e-3."""
    people = people_in(pairs)
    return people.resampled == "people" and bool(people.of_item.max() + 1 >= _CROWD)


def over_all_pairs(embeddings: Tensor, pairs: PairSet) -> Outcome:
    """All ranks call it."""
    labels = people_in(pairs).of_item
    chosen = evenly_by_person(labels, _MOST_FACES)
    return all_pairs_outcome(embeddings[torch.from_numpy(chosen)], labels[chosen])


def _verdict(subject: str, holds: bool, evidence: str, advice: str) -> tuple[bool, str]:
    ending = "still hold." if holds else f"do not hold. {advice}"
    return holds, f"{subject} {ending} {evidence}"
