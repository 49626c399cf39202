"""Where everything lies in a run's folder. No other module spells these names."""

import re
from pathlib import Path


class RunLayout:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.class_names = path / "classes.jsonl"
        self.unreadable = path / "unreadable.txt"
        self.checkpoints = path / "checkpoints"
        self.best = path / "best"
        self.model = path / "model"
        self.lock = path / ".recognition.lock"
        self.saved_step = path / ".saved-step"  # that of the newest checkpoint, wherever that is

    @staticmethod
    def around(folder: Path) -> "RunLayout":
        """The run whose final model or checkpoint `folder` is, or else `folder` as a run."""
        run, outer = RunLayout(folder.parent), RunLayout(folder.parent.parent)
        if folder.parent == outer.checkpoints:
            return outer
        return run if folder == run.model else RunLayout(folder)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def earlier_metrics(self, attempt: int) -> Path:
        return self.path / f"metrics-attempt-{attempt}.jsonl"

    def saved_checkpoints(self) -> dict[int, Path]:
        """By step, the newest first."""
        steps = {
            int(match[1]): path
            for path in self.checkpoints.glob("step-*")
            if (match := re.fullmatch(r"step-([0-9]+)", path.name))
        }
        return dict(sorted(steps.items(), reverse=True))
