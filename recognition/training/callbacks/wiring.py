"""Which callbacks a run has. They are told in this order, and saved under these names."""

from recognition.config import Config
from recognition.runs.best import BestSoFar
from recognition.training.callback import Callback
from recognition.training.callbacks.average import Average
from recognition.training.callbacks.best_model import BestModel
from recognition.training.callbacks.collapse import CollapseCheck
from recognition.training.callbacks.final_model import FinalModel
from recognition.training.callbacks.fine_tuning import FineTuningReport
from recognition.training.callbacks.incidents import Incidents
from recognition.training.callbacks.profiler import Profiler
from recognition.training.callbacks.progress import Progress
from recognition.training.callbacks.ranks import RankWatch
from recognition.training.callbacks.regression import RegressionCheck
from recognition.training.callbacks.slow_loaders import LoaderWatch
from recognition.training.callbacks.stalls import StallWatch
from recognition.training.callbacks.verifying import Verifying
from recognition.training.start.baseline import Baseline
from recognition.training.verification import Verification


def all_callbacks(
    config: Config,
    verification: Verification,
    baseline: Baseline,
    best: BestSoFar,
    users: Callback,
) -> dict[str, Callback]:
    return {
        "profiler": Profiler(config.log.profile_steps),
        "window": Progress(config.log.every_steps),
        "rank watch": RankWatch(config.log.every_steps),
        "loader watch": LoaderWatch(config.train.batch_size),
        "incidents": Incidents(),
        "stalls": StallWatch(config),
        "regression": RegressionCheck(config, verification, baseline, best),
        "collapse": CollapseCheck(config),
        "average": Average(config.train.average, verification),
        "final model": FinalModel(config, verification),
        "fine-tuning": FineTuningReport(config, verification, baseline, best),
        "users": users,
        "verification": Verifying(config, verification),
        "best model": BestModel(config, verification, best),
    }
