"""Says early that a run has stopped learning, and which setting is likely to blame."""

import logging
from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

from recognition.config import Config
from recognition.training.callback import Callback, Run

logger = logging.getLogger(__name__)
_STEPS_A_STRETCH = 50  # The figures of fewer steps are too noisy to compare.
_STRETCHES_KEPT = 8
_FLAT_STRETCHES, _FLAT_SHARE = 6, 0.01
_LOST_SHARE, _LEAST_LOST_ACCURACY = 0.25, 0.05
_CLOSER_COSINE = 0.05
_LEARNT_ACCURACY = 0.2


class _Stretch(NamedTuple):
    step: int
    loss: float
    accuracy: float
    cosine: float  # to the sample's own centre


class StallWatch(Callback):
    def __init__(self, config: Config) -> None:
        self._config = config
        self._steps: list[tuple[float, float, float]] = []  # those of the unfinished stretch
        self._stretches: list[_Stretch] = []
        self._peak: _Stretch | None = None  # that with the highest accuracy
        self._has_spoken = False

    def on_step(self, run: Run) -> None:
        for result in run.results:
            if "accuracy" not in (values := result.values) or self._has_spoken:
                continue
            loss = values.get("loss_head", values["loss"])
            self._steps.append((loss, values["accuracy"], values["target_cosine"]))
            if len(self._steps) == _STEPS_A_STRETCH:
                means = map(fmean, zip(*self._steps, strict=True))
                self._judge(_Stretch(result.step, *means), run)
                self._steps = []

    def state_dict(self) -> dict[str, Any]:
        stretches = list(map(list, self._stretches))
        peak = list(self._peak) if self._peak else None
        return {"steps": self._steps, "stretches": stretches, "peak": peak}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._steps = state["steps"]
        self._stretches = [_Stretch(*stretch) for stretch in state["stretches"]]
        self._peak = _Stretch(*state["peak"]) if state["peak"] else None

    def _judge(self, latest: _Stretch, run: Run) -> None:
        self._stretches = [*self._stretches, latest][-_STRETCHES_KEPT:]
        if self._peak is None or latest.accuracy > self._peak.accuracy:
            self._peak = latest
        if words := self._falling(latest, self._peak, run) or self._flat(latest, run):
            self._has_spoken = True
            logger.warning(f"At step {latest.step:,} the run has stopped learning. {words}")

    def _falling(self, latest: _Stretch, peak: _Stretch, run: Run) -> str | None:
        lost = peak.accuracy - latest.accuracy
        # A fine-tune starts from its peak, and a margin that is still growing costs accuracy.
        is_settled = (
            peak.step > self._config.head.margin_warmup_steps and not self._config.init_from
        )
        if not is_settled or lost < max(_LOST_SHARE * peak.accuracy, _LEAST_LOST_ACCURACY):
            return None
        fall = f"The training accuracy fell from {peak.accuracy:.0%} to {latest.accuracy:.0%}"
        if latest.loss < peak.loss and latest.cosine > peak.cosine + _CLOSER_COSINE:
            is_exact = self._config.margin.get("straight_through") is False
            remedy = "Set margin.straight_through=true" if is_exact else "Lower margin.m"
            return (
                f"{fall} while the loss fell too, so all faces are being drawn together. "
                f"{remedy}, or set head.margin_warmup_steps."
            )
        if latest.loss > peak.loss:
            return f"{fall} and the loss rose. Lower optimizer.lr or optimizer.weight_decay."
        return None

    def _flat(self, latest: _Stretch, run: Run) -> str | None:
        warmed_up = max(
            run.state.trainer.schedule.warmup_steps, self._config.head.margin_warmup_steps
        )
        recent = [own for own in self._stretches[-_FLAT_STRETCHES:] if own.step > warmed_up]
        # On a large set, nothing need improve until people have been seen a few times each.
        has_seen_all = latest.step * self._config.train.batch_size > 4 * run.dataset.num_classes
        assert self._peak is not None
        if (
            len(recent) < _FLAT_STRETCHES
            or not has_seen_all
            or self._peak.accuracy > _LEARNT_ACCURACY
        ):
            return None
        first = recent[0]
        has_gained = latest.accuracy > 1.5 * first.accuracy + 0.001
        has_ever_learnt = run.step > run.total_steps / 2 and latest.accuracy > 0.05
        if has_gained or has_ever_learnt or latest.loss < (1 - _FLAT_SHARE) * first.loss:
            return None
        is_drawn_together = (
            latest.cosine > 0.7 and self._config.margin.get("straight_through") is False
        )
        advice = (
            "All faces are being drawn together. Set margin.straight_through=true."
            if is_drawn_together
            else f"Try an optimizer.lr ten times above or below {self._config.optimizer.lr:g}. "
            "If that does not help, check the labels with `recognition data audit MODEL SET`."
        )
        return (
            f"Since step {first.step:,} the loss has stayed near {latest.loss:.3g}, and the "
            f"training accuracy near {latest.accuracy:.1%}. {advice}"
        )
