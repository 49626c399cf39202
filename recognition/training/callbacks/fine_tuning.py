"""Sets a fine-tuned model against the one that it began with."""

import logging
from collections.abc import Mapping

from torch import Tensor

from recognition.config import Config
from recognition.data.views import readable_sample
from recognition.distributed import failing_together
from recognition.inference.embedder import Embedder
from recognition.models.recommended import UNPROVEN_KEY, better_than_last
from recognition.runs.best import BestSoFar
from recognition.training.callback import Callback, Run
from recognition.training.start.baseline import TRAINING_FACES, Baseline
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)
_FACES_WITHOUT_SETS = 64


class FineTuningReport(Callback):
    """It marks the steps that are not proven better, and says at the end what still holds."""

    def __init__(
        self, config: Config, verification: Verification, baseline: Baseline, best: BestSoFar
    ) -> None:
        self._config, self._verification = config, verification
        self._baseline, self._best = baseline, best

    def on_start(self, run: Run) -> None:
        if run.step == 0 and self._config.init_from and not self._verification.sets:
            self._baseline.load_state_dict(self._witnesses(run))

    def on_verified(self, run: Run) -> None:
        if not self._verification.sets:
            return
        if run.step == 0 and self._config.init_from:
            self._baseline.load_state_dict(self._witnesses(run))
        if run.step > 0 and not self._is_proven():
            run.log({UNPROVEN_KEY: 1})

    def on_end(self, run: Run) -> None:
        if not (run.is_finished and self._baseline.state_dict()):
            return
        folder = run.logs.folder
        if self._best.step == 0 and better_than_last(folder.path):
            logger.info(
                f"Fine-tuning gave no proven gain, so {folder.best} is still the starting model. "
                "Your galleries and thresholds need no change. A gain is easier to prove with more "
                "people in your validation set."
            )
            return
        for holds, words in self._baseline.verdicts(self._witnesses(run)):
            logger.log(logging.INFO if holds else logging.WARNING, words)

    def _is_proven(self) -> bool:
        embeddings = self._verification.embeddings
        # Hardening gains on spoiled faces, which the sets may lack. It only must not lose.
        if self._config.teacher.sees_originals and not self._config.head.weight:
            return self._baseline.is_matched(embeddings)
        return self._baseline.is_beaten(embeddings, self._verification.best_metric or "")

    def _witnesses(self, run: Run) -> Mapping[str, Tensor]:
        """The latest verification's embeddings, or without sets those of some training faces."""
        if self._verification.sets:
            return self._verification.embeddings
        with failing_together():
            faces = readable_sample(run.dataset, _FACES_WITHOUT_SETS)
        embedder = Embedder(run.backbone, run.device, self._config.eval.batch_size)
        return {TRAINING_FACES: embedder.unit_embeddings(faces)}
