"""Writes model/, which also marks the run as finished."""

import logging

from recognition.config import Config
from recognition.distributed import failing_together
from recognition.models.recommended import find_model_folder
from recognition.training.callback import Callback, Run
from recognition.training.verification import Verification

logger = logging.getLogger(__name__)


class FinalModel(Callback):
    def __init__(self, config: Config, verification: Verification) -> None:
        self._is_sent_to_wandb, self._verification = config.wandb.log_model, verification

    def on_end(self, run: Run) -> None:
        if not run.is_finished:
            return
        folder = run.logs.folder
        with failing_together():
            if run.rank == 0:
                folder.check_held()
                run.state.save_model(run.backbone, self._verification.thresholds(), folder.model)
                folder.publish()
                logger.info(f"Finished. The model is {find_model_folder(folder.path)}")
        if self._is_sent_to_wandb:
            run.logs.send_model()
