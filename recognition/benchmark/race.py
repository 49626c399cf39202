"""Time to a good model: several settings train on one set, one after the other."""

import shlex
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure

from recognition.benchmark.measure import Row
from recognition.distributed import gather_json, rank
from recognition.errors import InputError, check_range
from recognition.evaluation.protocols.all_pairs import AllPairs, open_all_pairs
from recognition.inference.embedder import Embedder
from recognition.jobs.composition import compose_config
from recognition.jobs.fit import fit
from recognition.training.callback import Callback, Run

FAR = 1e-2
_PACES = ("pace=plain", "pace=fast")


class _Timekeeper(Callback):
    """Its clock starts before the run does, so compiling counts. It stands still for scoring."""

    def __init__(self, sets: Mapping[str, AllPairs], points: int) -> None:
        self.rows: list[Row] = []
        self._sets, self._points = sets, points
        self._start = time.perf_counter()

    def on_step(self, run: Run) -> None:
        if not run.is_due(-(-run.total_steps // self._points)):
            return
        if run.device.type == "cuda":
            torch.cuda.synchronize()
        paused = time.perf_counter()
        row = {"step": run.step, "seconds": max(gather_json(paused - self._start))}
        for name, faces in self._sets.items():
            roc = faces.run(Embedder(run.backbone, run.device), name).roc
            row[name] = 100 * (1 - roc.tar_at(FAR))
        self.rows.append(row)
        self._start += time.perf_counter() - paused


def measure_race(
    overrides: Sequence[str],
    settings: Sequence[str] | None,
    sets: Sequence[str],
    points: int,
    plot: Path | None,
    device: torch.device,
) -> Iterator[list[Row]]:
    """Each set's column is the percentage of genuine pairs that are rejected at a FAR of 1e-2."""
    check_range("--points", points, at_least=1)
    common = ["eval.sets=[]", "wandb.mode=disabled", f"train.device={device.type}", *overrides]
    commands = {setting: [*common, *shlex.split(setting)] for setting in settings or _PACES}
    for command in commands.values():  # So that a slip in the last does not wait for the first.
        if compose_config(command).output_dir:
            raise InputError("A race keeps no run, as one that resumed would win. Omit output_dir.")
    opened = {source: open_all_pairs(source) for source in sets}
    curves = {}
    for setting, command in commands.items():
        with tempfile.TemporaryDirectory(prefix="race-") as own:
            keeper = _Timekeeper(opened, points)
            fit(*command, f"output_dir='{gather_json(own)[0]}'", callbacks=[keeper])
        curves[setting] = keeper.rows
        first_seconds = next(iter(curves.values()))[-1]["seconds"]
        yield [
            {"setting": setting, **row, "time_ratio": row["seconds"] / first_seconds}
            for row in keeper.rows
        ]
    if plot and rank() == 0:
        _plot(curves, list(opened), plot)


def _plot(curves: Mapping[str, list[Row]], sets: Sequence[str], path: Path) -> None:
    figure = Figure(figsize=(5 * len(sets), 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(sets), squeeze=False)[0], sets, strict=True):
        for setting, rows in curves.items():
            seconds, rejects = ([row[key] for row in rows] for key in ("seconds", name))
            axes.plot(seconds, rejects, marker="o", label=setting)
        axes.set_title(name, parse_math=False)
        axes.set(xlabel="seconds", ylabel=f"rejects at a FAR of {FAR:g} (%)", xlim=(0, None))
        for text in axes.legend().get_texts():
            text.set_parse_math(False)
    figure.savefig(path)
