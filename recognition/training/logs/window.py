"""Averages over the steps between two log lines."""

from dataclasses import dataclass, field

from recognition.training.step.trainer import StepResult


@dataclass
class Window:
    """The steps since the last line. Checkpoints hold it, so a resume logs the same means."""

    steps: int = 0
    skipped: int = 0
    unreadable: int = 0
    lr: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)

    def add(self, result: StepResult) -> None:
        self.steps += 1
        self.skipped += not result.values
        self.unreadable += result.unreadable
        self.lr = result.lr
        for totals, values in ((self.sums, result.values), (self.seconds, result.seconds)):
            for name, value in values.items():
                totals[name] = totals.get(name, 0.0) + value

    def summary(self, batch_size: int) -> dict[str, float]:
        values = {name: total / (self.steps - self.skipped) for name, total in self.sums.items()}
        values |= {"lr": self.lr, "skipped_steps": self.skipped}
        values |= {"unreadable_images": self.unreadable}
        if seconds := sum(self.seconds.values()):
            values["samples_per_second"] = self.steps * batch_size / seconds
            values |= {f"time_share_{part}": own / seconds for part, own in self.seconds.items()}
        return {f"train/{name}": value for name, value in values.items()}
