"""A record of each spike of the loss and each skipped step, with the images that are to blame.

All ranks see the same loss, so they agree that a step is odd without asking each other. Only then
is anything read from the device. The names go to incidents.jsonl, and never to W&B.
"""

import logging
import math
from collections import deque
from collections.abc import Mapping, Sequence
from heapq import nlargest
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple

import torch

from recognition.distributed import gather_json
from recognition.runs.logs import LinesFile
from recognition.training.callback import Callback, Run
from recognition.training.step.results import Evidence, StepResult

logger = logging.getLogger(__name__)
_FEWEST_STEPS, _REMEMBERED_STEPS = 10, 30
# A spike lies above the recent steps by so many of their usual changes, and by this share.
_CHANGES, _SHARE = 5.0, 0.1
_SMALLEST_HEAD_SPIKE = 1.0
# A healthy batch may hold faces that are simply hard: a quarter of a rank's, within these limits.
_FEWEST_HARD, _MOST_HARD = 2, 8
_NAMED_IMAGES = 8
_MOST_ANNOUNCED = 20


class _Findings(NamedTuple):
    """One rank's. Infinity stands for anything that is not finite."""

    indices: list[int]
    losses: list[float]  # the head's, or 0 without a head
    broken: list[bool]  # whether each embedding is not finite
    terms: dict[str, float]


class Incidents(Callback):
    def __init__(self) -> None:
        self._recent: deque[dict[str, float]] = deque(maxlen=_REMEMBERED_STEPS)  # losses by term
        self._announced = 0

    def on_start(self, run: Run) -> None:
        if run.rank == 0:
            self._file = LinesFile(run.logs.folder.incidents, first_step=run.step + 1)

    def on_step(self, run: Run) -> None:
        for result in run.results:
            if result.has_failed:
                self._record_failure(run, result)
            elif result.values:
                losses = _terms_of(result.values)
                if term := self._spiking_term(losses):
                    self._record_spike(run, result, term, losses[term])
                self._recent.append(losses)

    def state_dict(self) -> dict[str, Any]:
        return {"recent": list(self._recent)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._recent = deque(state["recent"], _REMEMBERED_STEPS)

    def _history(self, term: str) -> list[float]:
        return [losses[term] for losses in self._recent if term in losses]

    def _limit(self, term: str) -> float:
        history = self._history(term)
        if len(history) < _FEWEST_STEPS:
            return math.inf
        change = median(abs(after - before) for before, after in pairwise(history))
        level = median(history[-_FEWEST_STEPS:])
        rise = max(_CHANGES * change, _SHARE * abs(level))
        highest, second = nlargest(2, history[-_FEWEST_STEPS:])
        if term == "head":  # One corrupt batch must not hide the next.
            return second + max(rise, _SMALLEST_HEAD_SPIKE)
        return highest + rise

    def _spiking_term(self, losses: Mapping[str, float]) -> str | None:
        if len(self._recent) < _FEWEST_STEPS:
            return None
        # The quick test comes first, as this runs at every step.
        risen = (term for term, loss in losses.items() if loss > self._recent[-1].get(term, loss))
        return next((term for term in risen if losses[term] > self._limit(term)), None)

    def _record_spike(self, run: Run, result: StepResult, term: str, loss: float) -> None:
        findings, usual = _gather(result.evidence), median(self._history(term)[-_FEWEST_STEPS:])
        if term == "head":
            samples = sorted(loss for own in findings for loss in own.losses)
            hard = min(max(len(findings[0].losses) // 4, _FEWEST_HARD), _MOST_HARD)
            if fmean(samples[:-hard] or samples) < (usual + self._limit(term)) / 2:
                return
            blame = [fmean(own.losses) for own in findings]
        else:
            blame = [own.terms[term] for own in findings]
        words = f"the {term} loss spiked to {loss:.3g}, from about {usual:.3g}"
        facts = {"kind": "spike", "term": term, "loss": loss, "usual_loss": usual}
        self._record(run, result.step, findings, blame.index(max(blame)), facts, words)

    def _record_failure(self, run: Run, result: StepResult) -> None:
        findings = _gather(result.evidence)
        culprit, term = _first_not_finite(findings)
        words = f"the step was skipped, as a number in the {term} is not finite"
        self._record(run, result.step, findings, culprit, {"kind": "skipped", "term": term}, words)

    def _record(
        self,
        run: Run,
        step: int,
        findings: Sequence[_Findings],
        culprit: int,
        facts: Mapping[str, Any],
        words: str,
    ) -> None:
        if run.rank > 0:
            return
        own = findings[culprit]
        worst_first = sorted(zip(own.broken, own.losses, own.indices, strict=True), reverse=True)
        indices = list(dict.fromkeys(index for *_, index in worst_first))[:_NAMED_IMAGES]
        images = list(map(run.dataset.origin, indices))
        self._file.append({"step": step, **facts, "rank": culprit, "images": images})
        self._announced += 1
        if self._announced <= _MOST_ANNOUNCED:
            later = (
                " Later ones are only written there." if self._announced == _MOST_ANNOUNCED else ""
            )
            logger.warning(
                f"Step {step}: {words}, on rank {culprit}. Its worst images, such as "
                f"{images[0]!r}, are in {run.logs.folder.incidents}.{later}"
            )


def _terms_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """With the head alone, the loss has no parts."""
    parts = {key[len("loss_") :]: value for key, value in values.items() if key.startswith("loss_")}
    return parts or {"head": values["loss"]}


def _gather(evidence: Sequence[Evidence]) -> list[_Findings]:
    own = _Findings([], [], [], {})
    for part in evidence:
        count = len(part.indices)
        losses = torch.zeros(count) if part.losses is None else part.losses.cpu()
        own.indices.extend(part.indices.tolist())
        own.losses.extend(losses.nan_to_num(math.inf, math.inf, math.inf).tolist())
        own.broken.extend((~part.embeddings[:count].isfinite().all(dim=1)).tolist())
        for term, value in _terms_of(part.terms).items():
            own.terms[term] = own.terms.get(term, 0) + float(value.detach())
    return [_Findings(*found) for found in gather_json(own)]


def _first_not_finite(findings: Sequence[_Findings]) -> tuple[int, str]:
    """The rank and the part where it began. From there it spreads to every rank."""
    for number, own in enumerate(findings):
        if any(own.broken):
            return number, "backbone"
    for number, own in enumerate(findings):
        for term, value in own.terms.items():
            if not math.isfinite(value) and (term != "head" or math.inf in own.losses):
                return number, term
    worst = [max(own.losses) for own in findings]
    return worst.index(max(worst)), "gradient"
