"""What only some ranks know: that they are slow, or have a warning. Rank 0 says it for them."""

import logging
import socket
from collections import defaultdict, deque

import numpy as np

from recognition.distributed import gather_json
from recognition.runs.console import take_warnings
from recognition.training.callback import Callback, Run
from recognition.training.step.stopwatch import CALLBACKS, WAITING

logger = logging.getLogger(__name__)
_FEWEST_STEPS, _MOST_STEPS = 20, 100
# A slow rank exceeds most others in one part by all of these, in nearly every step.
_SHARE_OF_STEP, _SHARE_OF_PART, _SECONDS = 0.1, 0.2, 0.005
_STEADY_SHARE = 0.9
_NAMES = {"data": "data loader", CALLBACKS: "callback code"}
_ADVICE = {
    "data": "Check its storage and its cores, or raise data.workers.",
    CALLBACKS: "Let your callbacks do their slow work less often.",
}
_USUAL_ADVICE = "Check that host's load, and its device's clocks and temperature."
_Seconds = dict[str, float]  # by part


class RankWatch(Callback):
    def __init__(self, every_steps: int) -> None:
        self._every_steps = every_steps
        self._unsent: deque[_Seconds] = deque(maxlen=_MOST_STEPS)
        self._recent: deque[tuple[_Seconds, ...]] = deque(maxlen=_MOST_STEPS)  # by step and rank
        self._named: set[int] = set()
        self._said: set[str] = set()

    def on_start(self, run: Run) -> None:
        self._hear_all_ranks(run)

    def on_step(self, run: Run) -> None:
        self._unsent += [result.seconds for result in run.results]
        if run.is_due(self._every_steps):
            self._hear_all_ranks(run)

    def _hear_all_ranks(self, run: Run) -> None:
        if run.world_size == 1:
            return
        reports = gather_json([socket.gethostname(), take_warnings(), list(self._unsent)])
        self._unsent.clear()
        if run.rank == 0:
            hosts, warnings, seconds = zip(*reports, strict=True)
            self._pass_on(warnings, hosts)
            self._recent += zip(*seconds, strict=True)
            self._name_slow_ranks(hosts)

    def _pass_on(self, warnings: tuple[list[str], ...], hosts: tuple[str, ...]) -> None:
        self._said.update(warnings[0])
        ranks_of = defaultdict(list)
        for number, own in enumerate(warnings):
            for warning in dict.fromkeys(own):
                if warning not in self._said:
                    ranks_of[warning].append(number)
        for warning, (first, *others) in ranks_of.items():
            self._said.add(warning)
            more = f" and {len(others)} other rank(s)" if others else ""
            logger.warning(f"On rank {first} ({hosts[first]}){more}: {warning}")

    def _name_slow_ranks(self, hosts: tuple[str, ...]) -> None:
        if len(self._recent) < _FEWEST_STEPS:
            return
        steps = list(self._recent)[-max(_FEWEST_STEPS, self._every_steps) :]
        step_seconds = np.median([sum(ranks[0].values()) for ranks in steps])
        for part in sorted({part for ranks in steps for part in ranks[0]} - {WAITING}):
            seconds = np.array([[own.get(part, 0) for own in ranks] for ranks in steps])
            slowest = int(np.median(seconds, axis=0).argmax())
            others = np.quantile(np.delete(seconds, slowest, axis=1), 0.75, axis=1)
            least = np.maximum(
                _SHARE_OF_PART * others, max(_SHARE_OF_STEP * step_seconds, _SECONDS)
            )
            is_steady = np.mean(seconds[:, slowest] - others > least) >= _STEADY_SHARE
            if is_steady and slowest not in self._named:
                self._named.add(slowest)
                name = _NAMES.get(part, part)
                logger.warning(
                    f"Rank {slowest} on {hosts[slowest]} is steadily slower than the others, which "
                    f"wait for it. Its {name} takes {1000 * np.median(seconds[:, slowest]):,.0f} "
                    f"ms a step, and theirs {1000 * np.median(others):,.0f} ms. "
                    + _ADVICE.get(part, _USUAL_ADVICE)
                )
