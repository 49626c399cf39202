"""Starting a run from Python or a notebook."""

import os
import signal
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from hydra.core.utils import env_override

from recognition.backbones import allowing_code
from recognition.errors import InputError
from recognition.jobs.composition import Composer
from recognition.jobs.endings import Ending, catching_stop_signals, tell_launcher
from recognition.training.callback import Callback
from recognition.training.run import train
from recognition.training.step.trainer import StopRequest


def fit(
    *overrides: str,
    callbacks: Sequence[Callback] = (),
    config_name: str | os.PathLike[str] | None = None,
    config_dir: str | os.PathLike[str] | None = None,
) -> Path | str:
    """Start or resume the run that `train.py` would with these overrides.

    Returns the run's folder, or its URL. Under torchrun, every process calls it. Bad input raises
    `InputError`. After Ctrl-C or another signal the run is saved, and then `KeyboardInterrupt` or
    `SystemExit` is raised.
    """
    if not all(isinstance(override, str) for override in overrides):
        raise InputError(
            'Give each override as a text of its own: fit("seed=1", "data.root=faces")'
        )
    name = None if config_name is None else os.fspath(config_name)
    composer = Composer.find(name, None if config_dir is None else Path(config_dir))
    config, hydra = composer.single_run(overrides)
    # Only the main thread can catch signals.
    is_main = threading.current_thread() is threading.main_thread()
    listener = catching_stop_signals if is_main else lambda: nullcontext(StopRequest())
    with env_override(hydra.job.env_set), allowing_code(config.allowed_classes):
        ended = train(config, listener, list(callbacks))
    if ended.stop_signal == signal.SIGINT:
        tell_launcher(Ending.INTERRUPTED)
        raise KeyboardInterrupt
    if ended.stop_signal:
        tell_launcher(Ending.SAVED)
        raise SystemExit(128 + ended.stop_signal)
    return ended.place
