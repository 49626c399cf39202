"""Scores the verification sets when they are due, and tells the callbacks."""

from functools import partial

from recognition.config import Config
from recognition.errors import InputError
from recognition.training.callback import Callback, Run
from recognition.training.verification import Verification


class Verifying(Callback):
    def __init__(self, config: Config, verification: Verification) -> None:
        self._config, self._verification = config, verification

    def on_start(self, run: Run) -> None:
        if run.line.verified is None:  # The checkpoint was saved before its step was verified.
            self.on_step(run)

    def on_step(self, run: Run) -> None:
        settings, verification = self._config.eval, self._verification
        with_large = run.step > 0 and run.is_due(settings.large_every_steps)
        is_due = run.step == 0 or with_large or run.is_due(settings.every_steps)
        if not is_due or not (verification.sets or (with_large and verification.large)):
            return
        if run.will_save:  # Verifying can take long, and can fail.
            run.checkpoints.save(run.state, background=not run.is_finished)
        figures = verification.run(run.backbone, run.device, with_large)
        self._stop_if_labels_are_swapped(run)
        run.line.verified = figures
        pictures = partial(verification.pictures, self._config.wandb.log_faces)
        run.logs.attach(pictures, verification.rocs)
        run.tell("on_verified")

    def _stop_if_labels_are_swapped(self, run: Run) -> None:
        """Only a model that has learnt something can show that, so there may be work to save."""
        try:
            self._verification.check_labels()
        except InputError as error:  # All ranks have the same scores.
            if run.step == 0:
                raise
            run.checkpoints.save(run.state)
            raise InputError(
                f"{error}\nStep {run.step:,} is saved. Mend the list, and the same command resumes "
                "the run."
            ) from None
